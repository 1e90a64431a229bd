#include "compute/exported/archive.h"

#include <iomanip>

#include "base/core/binary.h"
#include "base/core/text.h"
#include "base/formats/json.h"
#include "base/formats/limits.h"
#include "base/formats/tensors.h"
#include "base/formats/torch_file.h"
#include "base/formats/zip.h"
#include "compute/exported/schema_version.h"

namespace fulmen::detail {
namespace {

using Json = nlohmann::json;

/// Only a file of `fulmen_export` has it.
constexpr const char* checked_note = "fulmen/export.json";

ModelFormat format_of(const ZipReader& zip) {
  if (zip.contains("archive_format")) return ModelFormat::exported;
  return zip.contains("constants.pkl") ? ModelFormat::torchscript : ModelFormat::none;
}

at::Tensor read_record(ZipReader& zip, const std::string& name) {
  if (!zip.contains(name)) throw Error("it lacks the record ", std::quoted(printable(name)), export_again);
  return zip.read(name);
}

Json read_json_record(ZipReader& zip, const std::string& name) {
  if (zip.contains(name) && zip.size_of(name) > limits::exported_graph) {
    throw Error("its ", printable(name), " of ", zip.size_of(name), " bytes is past the limit of ",
                limits::exported_graph);
  }
  return parse_json(bytes_of(read_record(zip, name)));
}

std::string model_name(const ZipReader& zip) {
  std::vector<std::string> names;
  for (const std::filesystem::path record : zip.names()) {
    if (record.parent_path() == "models" && record.extension() == ".json") names.push_back(record.stem());
  }
  if (names.size() == 1) return names.front();
  if (names.empty()) {
    throw Error("it holds no graph, as AOTInductor's packages do not; save it with torch.export.save");
  }
  throw Error("it holds several models (", printable(join(names)), "); save one with torch.export.save");
}

std::vector<std::int64_t> fixed_sizes(const Json& sizes) {
  std::vector<std::int64_t> fixed;
  for (const Json& size : sizes) fixed.push_back(size.at("as_int"));
  return fixed;
}

std::map<std::string, at::Tensor> read_tensors(ZipReader& zip, const std::string& folder,
                                               const std::string& list, const Json& program) {
  std::map<std::string, at::Tensor> storages;
  std::map<std::string, at::Tensor> views;
  std::map<std::string, at::Tensor> tensors;
  const Json config = read_json_record(zip, folder + list);
  for (const auto& [name, entry] : config.at("config").items()) {
    if (entry.at("use_pickle").get<bool>()) {
      throw Error("its tensor ", std::quoted(printable(name)),
                  " is a pickled Python object, such as a quantized or sharded tensor, and loading it would "
                  "run code; export the model with plain tensors");
    }
    if (has_newer_schema(program)) expect_known_payload(entry);
    const std::string record = entry.at("path_name");
    const Json& meta = entry.at("tensor_meta");
    if (!storages.contains(record)) storages[record] = read_record(zip, folder + record);
    const TensorView view{.offset = meta.at("storage_offset").at("as_int"),
                          .sizes = fixed_sizes(meta.at("sizes")),
                          .strides = fixed_sizes(meta.at("strides")),
                          .type = element_type_of(meta.at("dtype"))};
    const bool is_empty = byte_size(view.sizes, view.type) == 0;
    if (storages[record].numel() == 0 && !is_empty) {
      throw Error("its tensor ", std::quoted(printable(name)),
                  " has no values, as on the meta device; export the model with real weights");
    }
    at::Tensor& tensor = views[concat(record, ' ', meta.dump(), is_empty ? name : "")];
    if (!tensor.defined()) {
      tensor = view_of(storages[record], view);
      const bool can_learn = is_fractional(tensor);
      tensor.set_requires_grad(can_learn && entry.at("is_param").get<bool>() &&
                               meta.at("requires_grad").get<bool>());
    }
    tensors[name] = tensor;
  }
  return tensors;
}

ArchivedGraph read_archived_graph(ZipReader& zip, const std::string& folder, const std::string& name) {
  Json program = read_json_record(zip, folder + "models/" + name + ".json");
  if (has_newer_schema(program)) expect_known_fields(program);
  auto constants = read_tensors(zip, folder + "data/constants/", name + "_constants_config.json", program);
  return {.program = std::move(program), .constants = std::move(constants)};
}

}  // namespace

ModelFormat model_format(const std::filesystem::path& path) {
  const InputFile file(path);
  return file.start().starts_with("PK") ? format_of(ZipReader(file)) : ModelFormat::none;
}

bool is_written_by_fulmen(const std::filesystem::path& path) try {
  const InputFile file(path);
  return ZipReader(file).contains(description_record);
} catch (const Error&) {
  return false;
}

Archive read_archive(const std::filesystem::path& path) {
  const InputFile file(path);
  if (!file.start().starts_with("PK")) throw Error("it was not written by torch.export.save");
  ZipReader zip(file);
  if (format_of(zip) == ModelFormat::torchscript) throw Error("it is TorchScript; use load_torchscript");
  if (zip.contains("serialized_exported_program.json")) throw Error("it has an old format", export_again);
  if (format_of(zip) != ModelFormat::exported) {
    throw Error(
        "it holds no graph; in Python, call torch.export.save(torch.export.export(model, example), path)");
  }
  if (zip.contains("byteorder") && bytes_of(zip.read("byteorder")) != "little") {
    throw Error("it was saved on a big-endian machine; export it here");
  }
  const std::string name = model_name(zip);
  Archive archive{.main = read_archived_graph(zip, "", name), .weights = {}};
  archive.weights = read_tensors(zip, "data/weights/", name + "_weights_config.json", archive.main.program);
  if (zip.contains(description_record))
    archive.description = from_json(read_json_record(zip, description_record));
  if (!zip.contains(checked_note)) return archive;
  const Json note = read_json_record(zip, checked_note);
  if (note.at("version") != 1) {
    throw Error("a newer fulmen_export has written it, in version ", note.at("version").dump(),
                "; upgrade Fulmen");
  }
  archive.evaluation = read_archived_graph(zip, "fulmen/evaluation/", name);
  archive.always_evaluating = note.at("always_evaluating");
  return archive;
}

std::vector<at::Tensor> read_examples(const std::filesystem::path& path) {
  const InputFile file(path);
  ZipReader zip(file);
  const std::string record = "data/sample_inputs/" + model_name(zip) + ".pt";
  if (!zip.contains(record) || zip.size_of(record) == 0) return {};
  std::vector<at::Tensor> examples;
  read_torch_file(InputFile(file_in_memory("examples", bytes_of(zip.read(record)))), [](const Unread&) {
    return Value();
  }).for_each_tensor([&](const at::Tensor& example) { examples.push_back(example); });
  return examples;
}

}  // namespace fulmen::detail
