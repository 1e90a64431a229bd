#include "base/formats/safetensors.h"

#include <algorithm>
#include <iomanip>
#include <set>

#include <torch/types.h>

#include "base/core/text.h"
#include "base/formats/dtypes.h"
#include "base/formats/json.h"
#include "base/formats/limits.h"

// The format: the header's length in 8 bytes, the header in JSON, and the tensors' bytes without gaps.
namespace fulmen::detail {
namespace {

struct Entry {
  std::string name;
  std::optional<std::string> type = {};
  std::optional<std::vector<std::int64_t>> shape = {};
  std::optional<std::vector<std::int64_t>> offsets = {};
};

/// Takes a value from within the entry's object.
void read_field(Entry& entry, const JsonPath& path, const nlohmann::json& value) {
  if (path[1] == "dtype") {
    if (!value.is_string()) throw Error("it is damaged: its JSON has a type that is not text");
    entry.type = value.get<std::string>();
  } else if (path[1] == "shape" || path[1] == "data_offsets") {
    auto& sizes = path[1] == "shape" ? entry.shape : entry.offsets;
    if (path.size() == 2 && value.is_array()) {
      sizes.emplace();
    } else if (path.size() == 3 && value.is_number_unsigned() && value.get<std::int64_t>() >= 0) {
      sizes->push_back(value.get<std::int64_t>());
    } else {
      throw Error("it is damaged: its JSON has a size that is not a whole number in a list");
    }
  }
}

std::vector<Entry> parse_header(std::string text) {
  std::vector<Entry> entries;
  const auto check_last = [&] {
    if (entries.empty()) return;
    if (const Entry& last = entries.back();
        !last.type || !last.shape || !last.offsets || last.offsets->size() != 2) {
      throw Error("it is damaged: its tensor ", std::quoted(last.name),
                  " lacks a type, a shape or two offsets");
    }
  };
  std::set<std::string> names;
  visit_json(std::move(text), [&](const JsonPath& path, const nlohmann::json& value) {
    if (path.size() == 1) {
      check_last();
      if (!names.insert(path[0]).second) {
        throw Error("it is damaged: it has ", std::quoted(path[0]), " twice");
      }
      if (path[0] != "__metadata__") entries.push_back({path[0]});
    } else if (path.size() > 1 && path[0] != "__metadata__") {
      read_field(entries.back(), path, value);
    }
  });
  check_last();
  std::ranges::stable_sort(entries, {}, &Entry::offsets);
  return entries;
}

/// Turns a shape into LibTorch's, and gives the type. Null if LibTorch has no such tensor.
const DtypeNames* convert_type(const std::string& type, std::vector<std::int64_t>& shape) {
  const DtypeNames* dtype = find_dtype(&DtypeNames::safetensors, type);
  if (dtype == nullptr || dtype->type != at::kFloat4_e2m1fn_x2) return dtype;
  // The file counts 4-bit numbers, and LibTorch counts pairs of them.
  if (shape.empty() || shape.back() % 2 != 0) return nullptr;
  shape.back() /= 2;
  return dtype;
}

std::string header_entry(const std::string& name, const at::Tensor& tensor, std::uint64_t begin,
                         std::uint64_t end) {
  const DtypeNames* dtype = find_dtype(&DtypeNames::type, tensor.scalar_type());
  const bool pairs = tensor.scalar_type() == at::kFloat4_e2m1fn_x2;
  if (dtype == nullptr || dtype->safetensors.empty() || (pairs && tensor.dim() == 0)) {
    throw Error("safetensors cannot hold ", std::quoted(name), ", which is ", tensor_text(tensor),
                "; save to a .pt file");
  }
  std::vector<std::int64_t> shape = tensor.sizes().vec();
  if (pairs) shape.back() *= 2;
  return concat(json_text(name), R"(:{"dtype":")", dtype->safetensors, R"(","shape":)",
                at::IntArrayRef(shape), R"(,"data_offsets":[)", begin, ',', end, "]}");
}

}  // namespace

bool is_safetensors(const InputFile& file) {
  return file.size() > 8 && file.read(8, 1) == "{";
}

Value read_safetensors(const InputFile& file, const OnUnread& on_unread) {
  const auto header_size = Cursor(file, 0, 8).number<std::uint64_t>();
  if (header_size > limits::safetensors_header) {
    throw Error("its header of ", header_size, " bytes is past the limit of ", limits::safetensors_header);
  }
  Value::Dict tensors;
  std::uint64_t reached = 0;
  for (auto& [name, type, shape, offsets] : parse_header(file.read(8, header_size))) {
    const DtypeNames* dtype = convert_type(*type, *shape);
    const auto size = static_cast<std::uint64_t>(offsets->back() - offsets->front());
    if (std::cmp_not_equal(offsets->front(), reached) || offsets->back() < offsets->front() ||
        (dtype != nullptr && size != byte_size(*shape, dtype->type))) {
      throw Error("it is damaged: the offsets of ", std::quoted(name),
                  " do not fit its shape and its neighbours");
    }
    const std::uint64_t offset = 8 + header_size + std::exchange(reached, reached + size);
    file.expect(offset, size);
    if (dtype == nullptr) {
      tensors.emplace_back(name, on_unread({.name = name, .kind = *type, .holds_tensors = true}));
    } else {
      tensors.emplace_back(name, size == 0 ? torch::empty(*shape, dtype->type)
                                           : read_memory(file, offset, size).view(dtype->type).view(*shape));
    }
  }
  if (const std::uint64_t rest = file.size() - (8 + header_size + reached); rest > 0) {
    throw Error("it is damaged: its last ", rest, " bytes belong to no tensor");
  }
  return tensors;
}

void write_safetensors(const StateDict& tensors, const ByteSink& sink) {
  // The metadata maps each name that is left out to the one that is kept, as Python's save_model does.
  std::string text = R"({"__metadata__":{"format":"pt")";
  std::vector<std::string> kept;
  for (const std::vector<std::string>& names : tied_names(tensors)) {
    for (const std::string& name : names) {
      if (name == names.front() || tensors[name].numel() == 0) {  // Python sees no tie without memory.
        kept.push_back(name);
      } else if (name != "format") {
        text += concat(',', json_text(name), ':', json_text(names.front()));
      }
    }
  }
  text += '}';

  // Wide elements first, so that a reader that maps the file finds every tensor aligned.
  std::ranges::stable_sort(kept, std::greater(),
                           [&](const auto& name) { return tensors[name].element_size(); });
  std::uint64_t reached = 0;
  for (const std::string& name : kept) {
    const std::uint64_t begin = reached;
    reached += byte_size(tensors[name].sizes().vec(), tensors[name].scalar_type());
    text += ',' + header_entry(name, tensors[name], begin, reached);
  }
  text += '}';
  text.append((8 - (text.size() % 8)) % 8, ' ');
  std::string start;
  append_number(start, std::uint64_t{text.size()});
  sink(start + text);
  for (const std::string& name : kept) sink(bytes_of(plain_tensor(tensors[name]).cpu().contiguous()));
}

}  // namespace fulmen::detail
