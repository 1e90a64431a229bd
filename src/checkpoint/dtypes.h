#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include <c10/core/ScalarType.h>

namespace fulmen::detail {

/// An element type, as each file format names it. A name is empty where the format has none.
struct DtypeNames {
  at::ScalarType type;
  std::string_view torch;
  std::string_view storage;
  std::string_view safetensors;
};

inline constexpr auto dtypes = std::to_array<DtypeNames>({
    {at::kFloat, "torch.float32", "torch.FloatStorage", "F32"},
    {at::kDouble, "torch.float64", "torch.DoubleStorage", "F64"},
    {at::kHalf, "torch.float16", "torch.HalfStorage", "F16"},
    {at::kBFloat16, "torch.bfloat16", "torch.BFloat16Storage", "BF16"},
    {at::kLong, "torch.int64", "torch.LongStorage", "I64"},
    {at::kInt, "torch.int32", "torch.IntStorage", "I32"},
    {at::kShort, "torch.int16", "torch.ShortStorage", "I16"},
    {at::kChar, "torch.int8", "torch.CharStorage", "I8"},
    {at::kByte, "torch.uint8", "torch.ByteStorage", "U8"},
    {at::kBool, "torch.bool", "torch.BoolStorage", "BOOL"},
    {at::kComplexFloat, "torch.complex64", "torch.ComplexFloatStorage", "C64"},
    {at::kComplexDouble, "torch.complex128", "torch.ComplexDoubleStorage", ""},
    {at::kUInt16, "torch.uint16", "", "U16"},
    {at::kUInt32, "torch.uint32", "", "U32"},
    {at::kUInt64, "torch.uint64", "", "U64"},
    {at::kFloat8_e4m3fn, "torch.float8_e4m3fn", "", "F8_E4M3"},
    {at::kFloat8_e5m2, "torch.float8_e5m2", "", "F8_E5M2"},
});

/// The entry whose `member` is `wanted`, or null.
template <class Member, class Wanted>
const DtypeNames* find_dtype(Member DtypeNames::* member, const Wanted& wanted) {
  if constexpr (std::same_as<Member, std::string_view>) {
    if (wanted.empty()) return nullptr;
  }
  const auto found = std::ranges::find(dtypes, wanted, member);
  return found == dtypes.end() ? nullptr : &*found;
}

}  // namespace fulmen::detail
