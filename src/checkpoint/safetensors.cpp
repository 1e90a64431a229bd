#include "checkpoint/safetensors.h"

#include <algorithm>
#include <iomanip>
#include <set>

#include <torch/types.h>

#include <fulmen/core/error.h>

#include "checkpoint/dtypes.h"
#include "checkpoint/json.h"
#include "checkpoint/limits.h"
#include "checkpoint/pickler.h"
#include "checkpoint/tensor_view.h"

// The format: the header's length in 8 bytes, the header in JSON, and the tensors' bytes without gaps.
namespace fulmen::detail {
namespace {

struct Entry {
  std::uint64_t begin;
  std::uint64_t end;
  std::string name;
  std::vector<std::int64_t> shape;
  at::ScalarType type;
};

Entry read_entry(JsonReader& json, const std::string& name) {
  std::optional<std::string> type;
  std::optional<std::vector<std::int64_t>> shape;
  std::vector<std::int64_t> offsets;
  json.object([&](const std::string& field) {
    if (field == "dtype") {
      type = json.text();
    } else if (field == "shape") {
      shape = json.sizes();
    } else if (field == "data_offsets") {
      offsets = json.sizes();
    } else {
      json.skip();
    }
  });
  if (!type || !shape || offsets.size() != 2) {
    throw Error("it is damaged: its tensor ", std::quoted(name), " lacks a type, a shape or two offsets");
  }
  const DtypeNames* dtype = find_dtype(&DtypeNames::safetensors, *type);
  if (dtype == nullptr) {
    throw Error("its tensor ", std::quoted(name), " has the unknown type ", std::quoted(*type));
  }
  return {.begin = static_cast<std::uint64_t>(offsets[0]),
          .end = static_cast<std::uint64_t>(offsets[1]),
          .name = name,
          .shape = *shape,
          .type = dtype->type};
}

std::vector<Entry> parse_header(const std::string& text) {
  std::vector<Entry> entries;
  std::set<std::string> names;
  JsonReader json(text);
  json.object([&](const std::string& name) {
    if (!names.insert(name).second) throw Error("it is damaged: it has ", std::quoted(name), " twice");
    if (name == "__metadata__") {
      json.skip();
    } else {
      entries.push_back(read_entry(json, name));
    }
  });
  json.finish();
  std::ranges::stable_sort(entries, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  return entries;
}

}  // namespace

bool is_safetensors(const InputFile& file) {
  return file.size() > 8 && file.read(8, 1) == "{";
}

Value read_safetensors(const InputFile& file) {
  const auto header_size = Cursor(file, 0, 8).number<std::uint64_t>();
  if (header_size > limits::safetensors_header) {
    throw Error("its header of ", header_size, " bytes is past the limit of ", limits::safetensors_header);
  }
  Value::Dict tensors;
  std::uint64_t reached = 0;
  for (const Entry& entry : parse_header(file.read(8, header_size))) {
    const std::uint64_t size = byte_size(entry.shape, entry.type);
    if (entry.begin != reached || entry.end - entry.begin != size) {
      throw Error("it is damaged: the offsets of ", std::quoted(entry.name),
                  " do not fit its shape and its neighbours");
    }
    const at::Tensor memory = read_memory(file, 8 + header_size + reached, size);
    tensors.emplace_back(entry.name, size == 0 ? torch::empty(entry.shape, entry.type)
                                               : memory.view(entry.type).view(entry.shape));
    reached = entry.end;
  }
  return tensors;
}

void write_safetensors(const Value& tensors, const ByteSink& sink) {
  // Wide elements first, so that a reader that maps the file finds every tensor aligned.
  Value::Dict ordered = tensors.as_dict();
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const auto& entry) { return entry.second.as_tensor().element_size(); });

  std::string text = R"({"__metadata__":{"format":"pt"})";
  std::uint64_t reached = 0;
  for (const auto& [name, value] : ordered) {
    const at::Tensor& tensor = value.as_tensor();
    const DtypeNames* dtype = find_dtype(&DtypeNames::type, tensor.scalar_type());
    if (dtype == nullptr || dtype->safetensors.empty()) {
      throw Error("safetensors cannot hold ", name, ", which is ", value, "; save to a .pt file");
    }
    text += concat(',', json_text(name.as_string()), R"(:{"dtype":")", dtype->safetensors, R"(","shape":)",
                   tensor.sizes(), R"(,"data_offsets":[)", reached, ',', reached + tensor.nbytes(), "]}");
    reached += tensor.nbytes();
  }
  text += '}';
  text.append((8 - (text.size() % 8)) % 8, ' ');
  std::string start;
  append_number(start, std::uint64_t{text.size()});
  sink(start + text);
  for (const auto& entry : ordered) sink(bytes_of(entry.second.as_tensor().cpu().contiguous()));
}

}  // namespace fulmen::detail
