#include "checkpoint/safetensors.h"

#include <algorithm>
#include <iomanip>

#include <nlohmann/json.hpp>
#include <torch/types.h>

#include <fulmen/core/error.h>

#include "checkpoint/dtypes.h"
#include "checkpoint/limits.h"
#include "checkpoint/pickler.h"
#include "checkpoint/tensor_view.h"

// The format: the header's length in 8 bytes, the header in JSON, and the tensors' bytes without gaps.
namespace fulmen::detail {
namespace {

using Json = nlohmann::json;

struct Entry {
  std::uint64_t begin;
  std::uint64_t end;
  std::string name;
  std::vector<std::int64_t> shape;
  at::ScalarType type;
};

void expect_shallow(std::string_view json) {
  int depth = 0;
  bool in_text = false;
  for (std::size_t i = 0; i < json.size(); ++i) {
    if (json[i] == '\\') {
      ++i;
    } else if (json[i] == '"') {
      in_text = !in_text;
    } else if (!in_text && (json[i] == '{' || json[i] == '[') && ++depth > limits::nesting) {
      throw Error("it is nested past the limit of ", limits::nesting, " levels");
    } else if (!in_text && (json[i] == '}' || json[i] == ']')) {
      --depth;
    }
  }
}

std::int64_t whole_number(const Json& number) {
  if (!number.is_number_unsigned()) {
    throw Error("it is damaged: its header has a size that is not a whole number");
  }
  return number.get<std::int64_t>();
}

std::vector<Entry> parse_header(const std::string& text) {
  expect_shallow(text);
  std::vector<Entry> entries;
  try {
    const Json header = Json::parse(text);
    for (const auto& [name, fields] : header.items()) {
      if (name == "__metadata__") continue;
      const auto type = fields.at("dtype").get<std::string>();
      const DtypeNames* dtype = find_dtype(&DtypeNames::safetensors, type);
      if (dtype == nullptr) {
        throw Error("its tensor ", std::quoted(name), " has the unknown type ", std::quoted(type));
      }
      std::vector<std::int64_t> shape;
      for (const Json& size : fields.at("shape")) shape.push_back(whole_number(size));
      const auto offset = [&at = fields.at("data_offsets")](int i) {
        return static_cast<std::uint64_t>(whole_number(at.at(i)));
      };
      entries.push_back(
          {.begin = offset(0), .end = offset(1), .name = name, .shape = shape, .type = dtype->type});
    }
  } catch (const Json::exception& error) {
    throw Error("it is damaged: its header is not what safetensors has (",
                std::string_view(error.what()).substr(0, 200), ")");
  }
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

  Json header = {{"__metadata__", {{"format", "pt"}}}};
  std::uint64_t reached = 0;
  for (const auto& [name, value] : ordered) {
    const at::Tensor& tensor = value.as_tensor();
    const DtypeNames* dtype = find_dtype(&DtypeNames::type, tensor.scalar_type());
    if (dtype == nullptr || dtype->safetensors.empty()) {
      throw Error("safetensors cannot hold ", name, ", which is ", value, "; save to a .pt file");
    }
    header[name.as_string()] = {{"dtype", dtype->safetensors},
                                {"shape", tensor.sizes().vec()},
                                {"data_offsets", {reached, reached + tensor.nbytes()}}};
    reached += tensor.nbytes();
  }
  std::string text = header.dump();
  text.append((8 - (text.size() % 8)) % 8, ' ');
  std::string start;
  append_number(start, std::uint64_t{text.size()});
  sink(start + text);
  for (const auto& entry : ordered) sink(bytes_of(entry.second.as_tensor().cpu().contiguous()));
}

}  // namespace fulmen::detail
