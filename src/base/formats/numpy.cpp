#include "base/formats/numpy.h"

#include <algorithm>
#include <numeric>

#include <torch/types.h>

#include "base/formats/dtypes.h"

namespace fulmen::detail {
namespace {

/// The functions have moved between the modules of NumPy.
bool is_numpy(std::string_view name, std::string_view function) {
  return name.starts_with("numpy.") && name.substr(name.rfind('.') + 1) == function;
}

void set_shape(NumpyArray& array, std::vector<std::int64_t> shape, bool fortran) {
  array.sizes = std::move(shape);
  array.axes.resize(array.sizes.size());
  std::iota(array.axes.begin(), array.axes.end(), 0);  // NOLINT(modernize-use-ranges): that is C++23.
  if (!fortran) return;
  std::ranges::reverse(array.sizes);
  std::ranges::reverse(array.axes);
}

std::string little_endian(std::string bytes, std::size_t width, bool big_endian) {
  for (std::size_t at = 0; big_endian && at + width <= bytes.size(); at += width) {
    std::ranges::reverse(std::span(bytes).subspan(at, width));
  }
  return bytes;
}

/// Bytes, or UTF-32 if `wide`, padded with zeros.
std::string numpy_text(std::string_view bytes, bool wide) {
  std::string text(wide ? "" : bytes);
  for (Cursor points{std::string(bytes)}; wide && points.left() >= 4;) {
    append_utf8(text, points.number<std::uint32_t>());
  }
  return text.erase(text.find_last_not_of('\0') + 1);
}

std::optional<Value> numpy_texts(const NumpyArray& array, const std::string& stored) {
  const bool wide = array.type.starts_with('U');
  const std::string bytes = little_endian(stored, wide ? 4 : 1, array.big_endian);
  if (array.sizes.empty()) return numpy_text(bytes, wide);
  if (array.sizes.size() > 1 || array.sizes[0] > std::ssize(bytes)) return std::nullopt;
  Value::List texts(byte_size(array.sizes, at::kByte));
  for (std::size_t i = 0; i < texts.size(); ++i) {
    const std::size_t width = bytes.size() / texts.size();
    texts[i] = numpy_text(std::string_view(bytes).substr(i * width, width), wide);
  }
  return texts;
}

std::optional<Value> numpy_number(const at::Tensor& number) {
  if (number.is_complex()) return number;
  if (number.is_floating_point()) return number.item<double>();
  if (number.scalar_type() == at::kBool) return number.view(at::kByte).item<bool>();
  const auto whole = number.to(at::kLong).item<std::int64_t>();
  if (number.scalar_type() == at::kUInt64 && whole < 0) return std::nullopt;
  return whole;
}

}  // namespace

bool makes_numpy_array(std::string_view name) {
  return is_numpy(name, "_reconstruct") || is_numpy(name, "_frombuffer") || is_numpy(name, "_mareconstruct");
}

std::optional<NumpyArray> describe_numpy(const PickleGraph& graph, const PickleGraph::Node& call) {
  using Kind = PickleGraph::Kind;
  const std::string_view name = graph.callee(call);
  const PickleGraph::Ids arguments = graph.arguments(call);
  const PickleGraph::Ids state = graph.tuple(call.state);
  NumpyArray array;
  PickleGraph::Id dtype = 0;
  if (is_numpy(name, "scalar") && arguments.size() == 2) {
    dtype = arguments[0];
    array = {.data = arguments.last(1), .is_scalar = true};
  } else if (is_numpy(name, "_reconstruct") && state.size() == 5) {  // Version, shape, type, order, data.
    dtype = state[2];
    array.data = state.last(1);
    set_shape(array, graph.integers(state, 1), graph[state[3]].number != 0);
  } else if (is_numpy(name, "_frombuffer") && arguments.size() >= 4) {  // Data, type, shape, order, axes.
    dtype = arguments[1];
    array.data = arguments.first(1);
    set_shape(array, graph.integers(arguments, 2), graph[arguments[3]].text == "F");
    if (graph.is(Kind::tuple, arguments, 4)) {
      const std::vector<std::int64_t> axes = graph.integers(arguments, 4);
      if (!std::ranges::is_permutation(axes, array.axes)) PickleGraph::damaged();
      array.axes = axes;
    }
  }
  const PickleGraph::Node& type = graph[dtype];
  if (type.kind != Kind::call || !is_numpy(graph.callee(type), "dtype") ||
      !graph.is(Kind::text, graph.arguments(type), 0)) {
    return std::nullopt;
  }
  array.type = graph[graph.arguments(type)[0]].text;
  array.big_endian = graph.as(Kind::text, graph.tuple(type.state), 1).text == ">";
  return array;
}

std::optional<Value> numpy_value(const NumpyArray& array, const Value& data) {
  if (array.type.starts_with('O') && array.sizes.size() == 1 && data.is<Value::List>()) return data;
  if (!data.is<std::string>()) return std::nullopt;
  if (array.type.starts_with('U') || array.type.starts_with('S')) return numpy_texts(array, data.as_string());
  const DtypeNames* dtype = find_dtype(&DtypeNames::numpy, array.type);
  if (dtype == nullptr) return std::nullopt;
  if (byte_size(array.sizes, dtype->type) != data.as_string().size()) PickleGraph::damaged();

  const at::Tensor tensor = torch::empty(array.sizes, dtype->type);
  const std::string bytes =
      little_endian(data.as_string(), c10::elementSize(c10::toRealValueType(dtype->type)), array.big_endian);
  std::ranges::copy(bytes, static_cast<char*>(tensor.data_ptr()));
  return array.is_scalar ? numpy_number(tensor) : Value(tensor.permute(array.axes));
}

}  // namespace fulmen::detail
