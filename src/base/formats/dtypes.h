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
  std::string_view numpy;
};

inline constexpr auto dtypes = std::to_array<DtypeNames>({
    {at::kFloat, "torch.float32", "torch.FloatStorage", "F32", "f4"},
    {at::kDouble, "torch.float64", "torch.DoubleStorage", "F64", "f8"},
    {at::kHalf, "torch.float16", "torch.HalfStorage", "F16", "f2"},
    {at::kBFloat16, "torch.bfloat16", "torch.BFloat16Storage", "BF16", ""},
    {at::kLong, "torch.int64", "torch.LongStorage", "I64", "i8"},
    {at::kInt, "torch.int32", "torch.IntStorage", "I32", "i4"},
    {at::kShort, "torch.int16", "torch.ShortStorage", "I16", "i2"},
    {at::kChar, "torch.int8", "torch.CharStorage", "I8", "i1"},
    {at::kByte, "torch.uint8", "torch.ByteStorage", "U8", "u1"},
    {at::kBool, "torch.bool", "torch.BoolStorage", "BOOL", "b1"},
    {at::kComplexFloat, "torch.complex64", "torch.ComplexFloatStorage", "C64", "c8"},
    {at::kComplexDouble, "torch.complex128", "torch.ComplexDoubleStorage", "", "c16"},
    {at::kUInt16, "torch.uint16", "", "U16", "u2"},
    {at::kUInt32, "torch.uint32", "", "U32", "u4"},
    {at::kUInt64, "torch.uint64", "", "U64", "u8"},
    {at::kFloat8_e4m3fn, "torch.float8_e4m3fn", "", "F8_E4M3", ""},
    {at::kFloat8_e5m2, "torch.float8_e5m2", "", "F8_E5M2", ""},
    {at::kFloat8_e4m3fnuz, "torch.float8_e4m3fnuz", "", "F8_E4M3FNUZ", ""},
    {at::kFloat8_e5m2fnuz, "torch.float8_e5m2fnuz", "", "F8_E5M2FNUZ", ""},
    {at::kFloat8_e8m0fnu, "torch.float8_e8m0fnu", "", "F8_E8M0", ""},
    {at::kFloat4_e2m1fn_x2, "torch.float4_e2m1fn_x2", "", "F4", ""},
    {at::kComplexHalf, "torch.complex32", "", "", ""},
    {at::kBits1x8, "torch.bits1x8", "", "", ""},
    {at::kBits2x4, "torch.bits2x4", "", "", ""},
    {at::kBits4x2, "torch.bits4x2", "", "", ""},
    {at::kBits8, "torch.bits8", "", "", ""},
    {at::kBits16, "torch.bits16", "", "", ""},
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
