#include "frontends/solver/solver_array.h"

#include <array>
#include <span>

#include <ATen/MemoryOverlap.h>
#include <c10/core/alignment.h>
#include <c10/util/safe_numerics.h>
#include <torch/types.h>

#include <fulmen/core/error.h>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

/// From FULMEN_FLOAT32 on.
constexpr std::array element_types = {at::kFloat, at::kDouble, at::kChar, at::kShort,
                                      at::kInt,   at::kLong,   at::kByte};
constexpr std::int32_t most_dimensions = 64;
/// More than any machine has, and little enough to add up.
constexpr std::uint64_t most_elements = std::uint64_t{1} << 48U;

}  // namespace

SolverArray::SolverArray(const fulmen_array& array, const char* role, std::size_t number)
    : role_(role), number_(number) {
  if (array.type < 1 || array.type > std::ssize(element_types)) {
    throw Error(name(), " has the type ", array.type, "; set it to FULMEN_FLOAT32 or one of its kin");
  }
  if (array.dimensions < 0 || array.dimensions > most_dimensions) {
    throw Error(name(), " has ", array.dimensions, " dimensions; it must have from 0 to ", most_dimensions);
  }
  if (array.dimensions > 0 && array.shape == nullptr) throw Error(name(), " has a null shape");
  const at::ScalarType type = element_types.at(static_cast<std::size_t>(array.type) - 1);
  const at::IntArrayRef shape(array.shape, static_cast<std::size_t>(array.dimensions));
  std::uint64_t elements = 0;
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; }) ||
      c10::safe_multiplies_u64(shape, &elements) || elements > most_elements) {
    throw Error(name(), " has the shape ", shape, ", which no array has; give its sizes as int64_t");
  }
  if (elements == 0) {
    view_ = torch::empty(shape, type);
    return;
  }
  if (array.data == nullptr) throw Error(name(), " has the shape ", shape, ", but its data is null");
  if (array.strides == nullptr) {
    view_ = at::from_blob(array.data, shape, at::TensorOptions(type));
    return;
  }

  std::vector<std::int64_t> strides(array.strides, array.strides + array.dimensions);
  auto* lowest = static_cast<char*>(array.data);
  for (std::size_t i = 0; i < strides.size(); ++i) {
    if (std::abs(static_cast<double>(strides[i])) * static_cast<double>(shape[i]) > most_elements) {
      throw Error(name(), " has the stride ", strides[i], ", which no array has; count it in elements");
    }
    if (strides[i] >= 0) continue;
    lowest += strides[i] * (shape[i] - 1) * static_cast<std::int64_t>(c10::elementSize(type));
    strides[i] = -strides[i];
    backwards_.push_back(static_cast<std::int64_t>(i));
  }
  view_ = at::from_blob(lowest, shape, strides, at::TensorOptions(type));
}

at::Tensor SolverArray::read() const {
  at::Tensor dense = (backwards_.empty() ? view_ : view_.flip(backwards_)).contiguous();
  if (reinterpret_cast<std::uintptr_t>(dense.const_data_ptr()) % c10::gAlignment != 0) return dense.clone();
  return dense;
}

void SolverArray::expect_writable() const {
  if (at::has_internal_overlap(view_) != at::MemOverlap::Yes) return;
  throw Error(name(), " has a stride of 0, so it cannot be written to; give each element memory of its own");
}

void SolverArray::write(const at::Tensor& values) const {
  const at::Tensor shaped = values.reshape(view_.sizes());
  view_.copy_(backwards_.empty() ? shaped : shaped.flip(backwards_));
}

std::string SolverArray::name() const {
  return number_ == 0 ? role_ : concat(role_, " number ", number_ + 1);
}

}  // namespace fulmen::detail
