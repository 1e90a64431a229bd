#include "compute/exported/tensor_meta.h"

#include <algorithm>
#include <map>

#include <fulmen/core/error.h>

namespace fulmen::detail {
namespace {

template <class Enum>
using Numbering = std::map<std::int64_t, Enum>;

const Numbering<at::ScalarType>& element_types() {
  static const Numbering<at::ScalarType> all = {{1, at::kByte},
                                                {2, at::kChar},
                                                {3, at::kShort},
                                                {4, at::kInt},
                                                {5, at::kLong},
                                                {6, at::kHalf},
                                                {7, at::kFloat},
                                                {8, at::kDouble},
                                                {9, at::kComplexHalf},
                                                {10, at::kComplexFloat},
                                                {11, at::kComplexDouble},
                                                {12, at::kBool},
                                                {13, at::kBFloat16},
                                                {28, at::kUInt16},
                                                {29, at::kFloat8_e4m3fn},
                                                {30, at::kFloat8_e5m2},
                                                {31, at::kFloat8_e4m3fnuz},
                                                {32, at::kFloat8_e5m2fnuz},
                                                {33, at::kFloat8_e8m0fnu},
                                                {34, at::kUInt32},
                                                {35, at::kUInt64}};
  return all;
}

Numbering<at::Layout> layouts() {
  using enum at::Layout;
  return {{1, Sparse},    {2, SparseCsr}, {3, SparseCsc}, {4, SparseBsr},
          {5, SparseBsc}, {6, Mkldnn},    {7, Strided}};
}

Numbering<at::MemoryFormat> memory_formats() {
  using enum at::MemoryFormat;
  return {{1, Contiguous}, {2, ChannelsLast}, {3, ChannelsLast3d}, {4, Preserve}};
}

template <class Enum>
Enum numbered(const nlohmann::json& number, const Numbering<Enum>& all, const char* what) {
  const auto found = all.find(number.get<std::int64_t>());
  if (found == all.end()) throw Error("it has the unknown ", what, ' ', number.dump());
  return found->second;
}

template <class Enum>
std::int64_t number_in(const Numbering<Enum>& all, Enum value) {
  const auto found = std::ranges::find(all, value, &Numbering<Enum>::value_type::second);
  if (found == all.end())
    throw Error("a tensor of the kind ", value, ", which a .pt2 file cannot hold; convert it");
  return found->first;
}

}  // namespace

at::ScalarType element_type_of(const nlohmann::json& number) {
  return numbered(number, element_types(), "element type");
}

at::Layout layout_of(const nlohmann::json& number) {
  return numbered(number, layouts(), "layout");
}

at::MemoryFormat memory_format_of(const nlohmann::json& number) {
  return numbered(number, memory_formats(), "memory format");
}

std::int64_t number_of(at::ScalarType type) {
  return number_in(element_types(), type);
}

std::int64_t number_of(at::Layout layout) {
  return number_in(layouts(), layout);
}

std::int64_t number_of(at::MemoryFormat format) {
  return number_in(memory_formats(), format);
}

nlohmann::json cpu_device() {
  return {{"type", "cpu"}, {"index", nullptr}};
}

nlohmann::json tensor_meta(at::ScalarType type, const nlohmann::json& sizes, const nlohmann::json& strides) {
  return {{"dtype", number_of(type)},         {"sizes", sizes},     {"requires_grad", false},
          {"device", cpu_device()},           {"strides", strides}, {"storage_offset", {{"as_int", 0}}},
          {"layout", number_of(at::kStrided)}};
}

}  // namespace fulmen::detail
