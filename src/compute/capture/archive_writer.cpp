#include "compute/capture/archive_writer.h"

#include <torch/types.h>

#include "base/core/binary.h"
#include "base/formats/json.h"
#include "base/formats/tensors.h"
#include "base/formats/torch_file.h"
#include "base/formats/zip.h"
#include "compute/capture/graph_writer.h"
#include "compute/capture/program_json.h"

namespace fulmen::detail {
namespace {

using Json = nlohmann::json;

class RecordWriter {
 public:
  explicit RecordWriter(AtomicFile& file) : zip_([&file](std::string_view bytes) { file.write(bytes); }) {}

  void add(const std::string& name, std::string_view contents) { zip_.add("model/" + name, {contents}); }
  void add_json(const std::string& name, const Json& json) {
    add(name, json.dump(-1, ' ', false, Json::error_handler_t::replace));
  }
  void finish() { zip_.finish(); }

  /// Writes each distinct tensor once, as `folder + stem + number`. Returns the list of them.
  Json add_tensors(const std::map<std::string, at::Tensor>& tensors, const std::string& folder,
                   const char* stem, const std::set<std::string>& parameters) {
    StateDict all;
    for (const auto& [name, tensor] : tensors) all.insert(name, tensor);
    Json config = Json::object();
    for (std::size_t number = 0; const std::vector<std::string>& names : tied_names(all)) {
      const at::Tensor& live = all[names.front()];
      const at::Tensor dense = at::empty_like(live, live.options().device(at::kCPU)).copy_(live.detach());
      const std::string record = concat(stem, number++);
      add(folder + record, bytes_of(dense));
      Json meta = tensor_meta(dense.scalar_type(), fixed(dense.sizes()), fixed(dense.strides()));
      for (const std::string& name : names) {
        meta["requires_grad"] = parameters.contains(name) && all[name].requires_grad();
        config[name] = {{"path_name", record},
                        {"is_param", parameters.contains(name)},
                        {"use_pickle", false},
                        {"tensor_meta", meta}};
      }
    }
    return {{"config", config}};
  }

 private:
  static Json fixed(at::IntArrayRef numbers) {
    Json list = Json::array();
    for (const std::int64_t number : numbers) list.push_back({{"as_int", number}});
    return list;
  }

  ZipWriter zip_;
};

/// One for each leaf of the tree of inputs.
Value::List example_leaves(const Json& module) {
  const Json& graph = module.at("graph");
  Value::List leaves;
  for (const Json& spec : module.at("signature").at("input_specs")) {
    if (!is_argument(spec)) continue;
    const Json& leaf = spec.front().at(spec.contains("user_input") ? "arg" : "value");
    if (leaf.contains("as_tensor")) {
      const std::string name = leaf.front().at("name");
      leaves.emplace_back(zeros_of(form_in(graph.at("tensor_values").at(name))));
    } else if (leaf.contains("as_sym_int")) {
      const std::string name = leaf.front().at("as_name");
      leaves.push_back(from_json(graph.at("sym_int_values").at(name).front().at("hint").front()));
    } else {
      leaves.push_back(leaf.contains("as_none") ? Value() : from_json(leaf.front()));
    }
  }
  return leaves;
}

/// Empty if the tree has a class of the user's.
std::optional<Value> filled_tree(const Json& tree, Value::List::const_iterator& leaf) {
  if (tree.at("type").is_null()) return *leaf++;
  Value::List items;
  for (const Json& child : tree.at("children_spec")) {
    const std::optional<Value> item = filled_tree(child, leaf);
    if (!item) return std::nullopt;
    items.push_back(*item);
  }
  if (tree.at("type") == "builtins.list") return items;
  if (tree.at("type") == "builtins.tuple") return Value::Tuple{items};
  if (tree.at("type") != "builtins.dict") return std::nullopt;
  Value::Dict entries;
  for (const Json& key : child_keys(tree)) entries.emplace_back(from_json(key), items.at(entries.size()));
  return entries;
}

std::string examples_of(const Json& module) {
  const Value::List leaves = example_leaves(module);
  const std::string tree = module.at("module_call_graph").at(0).at("signature").at("in_spec");
  auto leaf = leaves.cbegin();
  std::string bytes;
  if (const std::optional<Value> arguments = filled_tree(parse_json(tree).at(1), leaf))
    write_torch_file(*arguments, [&](std::string_view part) { bytes += part; });
  return bytes;
}

}  // namespace

void write_archive(const Archive& archive, const std::filesystem::path& path) {
  const Json& module = archive.main.program.at("graph_module");
  std::set<std::string> parameters;
  for (const Json& spec : module.at("signature").at("input_specs")) {
    if (spec.contains("parameter")) parameters.insert(spec.front().at("parameter_name").get<std::string>());
  }
  create_folder(normal_path(path).parent_path());
  AtomicFile file = AtomicFile::create(path);
  RecordWriter records(file);
  records.add("archive_format", "pt2");
  records.add("archive_version", "0");
  records.add(".data/version", "6\n");
  records.add("byteorder", "little");
  records.add_json("models/model.json", archive.main.program);
  records.add_json("data/weights/model_weights_config.json",
                   records.add_tensors(archive.weights, "data/weights/", "weight_", parameters));
  records.add_json("data/constants/model_constants_config.json",
                   records.add_tensors(archive.main.constants, "data/constants/", "tensor_", {}));
  records.add("data/sample_inputs/model.pt", examples_of(module));
  records.add(description_record, dump_json(to_json(archive.description), 2));
  records.finish();
  file.commit();
}

}  // namespace fulmen::detail
