#include "frontends/solver/solver_array.h"

#include <array>
#include <cstring>
#include <span>

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <c10/core/alignment.h>
#include <c10/util/safe_numerics.h>
#include <c10/util/strides.h>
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

/// For one column, LibTorch's `copy_` would take as long as a layer of the network.
void copy_values(const at::Tensor& to, const at::Tensor& from) {
  const auto is_plain = [](const at::Tensor& tensor) {
    return tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_neg() && tensor.numel() > 0;
  };
  if (is_plain(to) && is_plain(from) && to.scalar_type() == from.scalar_type()) {
    std::memmove(to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes());
  } else {
    to.copy_(from);
  }
}

}  // namespace

SolverArray::SolverArray(const fulmen_array& array, const char* role, std::size_t number,
                         const ArrayDevice& device)
    : role_(role), number_(number) {
  const bool is_on_device = array.type > FULMEN_ON_DEVICE;
  const std::int32_t element = is_on_device ? array.type - FULMEN_ON_DEVICE : array.type;
  if (element < 1 || element > std::ssize(element_types)) {
    throw Error(name(), " has the type ", array.type, "; set it to FULMEN_FLOAT32 or one of its kin");
  }
  if (is_on_device && !device)
    throw Error(name(), " is on the device; first name the stream that it belongs to, with set_stream");
  if (array.dimensions < 0 || array.dimensions > most_dimensions) {
    throw Error(name(), " has ", array.dimensions, " dimensions; it must have from 0 to ", most_dimensions);
  }
  if (array.dimensions > 0 && array.shape == nullptr) throw Error(name(), " has a null shape");
  const at::ScalarType type = element_types.at(static_cast<std::size_t>(element) - 1);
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

  at::DimVector strides = array.strides != nullptr
                              ? at::DimVector(array.strides, array.strides + array.dimensions)
                              : c10::contiguous_strides(shape);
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
  const at::Device place = is_on_device ? *device : at::kCPU;
  // For CUDA, LibTorch asks the driver whether the memory is there.
  view_ = at::for_blob(lowest, shape)
              .strides(at::IntArrayRef(strides))
              .options(at::TensorOptions(type).device(place))
              .target_device(place.is_cuda() ? std::nullopt : std::optional(place))
              .make_tensor();
}

at::Tensor SolverArray::read() const {
  at::Tensor dense = (backwards_.empty() ? view_ : view_.flip(backwards_)).contiguous();
  if (reinterpret_cast<std::uintptr_t>(dense.const_data_ptr()) % c10::gAlignment == 0) return dense;
  if (!dense.is_cpu()) return dense.clone();
  at::Tensor copy = at::detail::empty_cpu(dense.sizes(), dense.scalar_type());
  copy_values(copy, dense);
  return copy;
}

void SolverArray::expect_writable() const {
  if (at::has_internal_overlap(view_) != at::MemOverlap::Yes) return;
  throw Error(name(), " has a stride of 0, so it cannot be written to; give each element memory of its own");
}

void SolverArray::write(const at::Tensor& values) const {
  const at::Tensor shaped = values.sizes() == view_.sizes() ? values : values.reshape(view_.sizes());
  copy_values(view_, backwards_.empty() ? shaped : shaped.flip(backwards_));
}

std::string SolverArray::name() const {
  return number_ == 0 ? role_ : concat(role_, " number ", number_ + 1);
}

}  // namespace fulmen::detail
