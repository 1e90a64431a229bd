#include "base/core/conversion.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <span>
#include <unordered_set>

#include <ATen/Dispatch.h>
#include <torch/types.h>
#include <torch/utils.h>

#include <fulmen/core/error.h>

#include "base/core/binary.h"

namespace fulmen::detail {
namespace {

/// The offset that follows the tensor's last element.
std::int64_t end_offset(const at::Tensor& tensor) {
  std::int64_t end = tensor.storage_offset() + 1;
  for (std::int64_t i = 0; i < tensor.dim(); ++i) end += (tensor.size(i) - 1) * tensor.stride(i);
  return end;
}

void replace_data(const at::Tensor& tensor, const at::Tensor& data) {
  if (!at::_has_compatible_shallow_copy_type(tensor, data)) {
    throw Error("Trainer: LibTorch cannot move a model from ", tensor.device(), " to ", data.device(),
                "; create its parameters and buffers there");
  }
  tensor.mutable_grad().reset();
  tensor.set_data(data);
}

}  // namespace

double largest_of(at::ScalarType type) {
  return AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, type, "largest_of", [] {
    return static_cast<double>(std::numeric_limits<scalar_t>::max());
  });
}

at::ScalarType type_following(at::ScalarType own, at::ScalarType real) {
  if (at::isFloatingType(own)) return real;
  if (!at::isComplexType(own)) return own;
  return real == at::kDouble ? at::kComplexDouble : at::kComplexFloat;
}

at::Tensor keeping_extremes(const at::Tensor& tensor, at::ScalarType type) {
  const at::ScalarType own = tensor.scalar_type();
  if (!is_computable_float(own) || !is_computable_float(type) || largest_of(own) <= largest_of(type)) {
    return tensor.to(type);
  }
  const at::Tensor extreme = tensor.abs() == largest_of(own);
  return torch::where(extreme, tensor.sign() * largest_of(type), tensor).to(type);
}

at::Tensor first_spoilt_value(const at::Tensor& tensor, at::ScalarType type) {
  const at::ScalarType real = c10::toRealValueType(type);
  const bool holds_all = real == at::kDouble ||
                         (real == at::kFloat && c10::toRealValueType(tensor.scalar_type()) != at::kDouble);
  if (tensor.scalar_type() == type || holds_all || tensor.numel() == 0 ||
      (tensor.is_complex() && real == type)) {
    return {};
  }
  // A solver's float64 comes here at every call, and the operators below would take longer than its network.
  if (tensor.scalar_type() == at::kDouble && type == at::kFloat && tensor.is_cpu() &&
      tensor.layout() == at::kStrided && tensor.is_contiguous()) {
    const std::span values(tensor.const_data_ptr<double>(), static_cast<std::size_t>(tensor.numel()));
    const auto overflows = [](double value) { return std::abs(value) > std::numeric_limits<float>::max(); };
    if (std::ranges::none_of(values, overflows)) return {};
  }
  const at::Tensor given = tensor.detach().to_dense().resolve_conj();
  const at::Tensor converted = keeping_extremes(given, type);
  // LibTorch has no comparisons for its smallest floating-point types, nor for its wider unsigned ones.
  const auto comparable = [](const at::Tensor& any) {
    if (any.is_floating_point()) return any.element_size() > 1 ? any : any.to(at::kFloat);
    return any.is_complex() ? any : any.to(at::kLong);
  };
  const at::Tensor before = comparable(given);
  const at::Tensor after = comparable(converted);
  at::Tensor spoilt = before.isfinite() & ~after.isfinite();
  if (!is_fractional(converted)) {
    spoilt = after.to(before.scalar_type()) != before;
  } else if (!is_fractional(given) && converted.element_size() <= 2) {
    spoilt = after.to(at::kDouble) != before;
  }
  return spoilt.any().item<bool>() ? before.masked_select(spoilt)[0] : at::Tensor();
}

bool same_but_for_ones(at::IntArrayRef a, at::IntArrayRef b) {
  const auto others = std::views::filter([](std::int64_t size) { return size != 1; });
  return std::ranges::equal(a | others, b | others);
}

std::vector<std::vector<at::Tensor>> overlapping_sets(const std::vector<at::Tensor>& tensors) {
  std::vector<std::vector<at::Tensor>> sets;
  std::map<std::pair<const void*, at::ScalarType>, std::vector<at::Tensor>> by_storage;
  std::unordered_set<const void*> seen;
  for (const at::Tensor& tensor : tensors) {
    if (!seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
    if (tensor.layout() == at::kStrided && tensor.has_storage() && tensor.numel() > 0) {
      by_storage[{tensor.storage().unsafeGetStorageImpl(), tensor.scalar_type()}].push_back(tensor);
    } else {
      sets.push_back({tensor});
    }
  }
  for (auto& [storage, views] : by_storage) {
    std::ranges::stable_sort(views, {}, &at::Tensor::storage_offset);
    for (std::int64_t end = -1; const at::Tensor& view : views) {
      if (view.storage_offset() >= end) sets.emplace_back();
      sets.back().push_back(view);
      end = std::max(end, end_offset(view));
    }
  }
  return sets;
}

void convert_in_place(const std::vector<at::Tensor>& tensors,
                      const std::function<at::Tensor(const at::Tensor&)>& convert) {
  const torch::NoGradGuard no_grad;
  for (const std::vector<at::Tensor>& set : overlapping_sets(tensors)) {
    const at::Tensor& first = set.front();
    if (set.size() == 1) {
      if (const at::Tensor data = convert(first); !data.is_same(first)) replace_data(first, data);
      continue;
    }
    const std::int64_t start = first.storage_offset();
    const std::int64_t end = end_offset(std::ranges::max(set, {}, end_offset));
    const at::Tensor span = first.detach().as_strided({end - start}, {1}, start);
    const at::Tensor data = convert(span);
    if (data.is_same(span)) continue;
    for (const at::Tensor& tensor : set) {
      replace_data(tensor,
                   data.as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset() - start));
    }
  }
}

}  // namespace fulmen::detail
