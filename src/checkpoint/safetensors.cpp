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
#include "checkpoint/ties.h"
#include "core/text.h"

// The format: the header's length in 8 bytes, the header in JSON, and the tensors' bytes without gaps.
namespace fulmen::detail {
namespace {

struct Entry {
  std::uint64_t begin;
  std::uint64_t end;
  std::string name;
  std::vector<std::int64_t> shape;
  std::string type;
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
  return {.begin = static_cast<std::uint64_t>(offsets[0]),
          .end = static_cast<std::uint64_t>(offsets[1]),
          .name = name,
          .shape = *shape,
          .type = *type};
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

/// Turns the entry's shape into LibTorch's, and gives the type. Null if LibTorch has no such tensor.
const DtypeNames* adopt_type(Entry& entry) {
  const DtypeNames* dtype = find_dtype(&DtypeNames::safetensors, entry.type);
  if (dtype == nullptr || dtype->type != at::kFloat4_e2m1fn_x2) return dtype;
  // The file counts 4-bit numbers, and LibTorch counts pairs of them.
  if (entry.shape.empty() || entry.shape.back() % 2 != 0) return nullptr;
  entry.shape.back() /= 2;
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
  for (Entry& entry : parse_header(file.read(8, header_size))) {
    const DtypeNames* dtype = adopt_type(entry);
    const std::uint64_t size = entry.end - entry.begin;
    if (entry.begin != reached || entry.end < entry.begin ||
        (dtype != nullptr && size != byte_size(entry.shape, dtype->type))) {
      throw Error("it is damaged: the offsets of ", std::quoted(entry.name),
                  " do not fit its shape and its neighbours");
    }
    const std::uint64_t offset = 8 + header_size + std::exchange(reached, entry.end);
    file.expect(offset, size);
    Value& tensor = tensors.emplace_back(entry.name, Value()).second;
    if (dtype == nullptr) {
      tensor = on_unread({.name = entry.name, .kind = entry.type, .holds_tensors = true});
    } else {
      tensor = size == 0 ? torch::empty(entry.shape, dtype->type)
                         : read_memory(file, offset, size).view(dtype->type).view(entry.shape);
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
