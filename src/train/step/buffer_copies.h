#pragma once

#include <algorithm>
#include <cmath>

#include <torch/nn/module.h>

namespace fulmen::detail {

/// Copies a model's buffers before a batch. A large one is taken for constant until it has been seen to
/// change.
class BufferCopies {
 public:
  explicit BufferCopies(const torch::nn::Module& model) {
    for (const at::Tensor& buffer : model.buffers()) {
      if (buffer.defined() && !buffer.is_inference()) buffers_.emplace_back(buffer, buffer._version());
      if (buffer.defined() && buffer.numel() <= most_copied && is_finite(buffer)) finite_.push_back(buffer);
    }
  }

  /// Returns a function that puts them back as they now are.
  std::function<void()> undo_point() const {
    std::vector<std::pair<at::Tensor, at::Tensor>> copies;
    for (const auto& [buffer, first_version] : buffers_) {
      if (buffer.numel() <= most_copied || buffer._version() != first_version)
        copies.emplace_back(buffer, buffer.detach().clone());
    }
    return [kept = std::move(copies)] {
      for (const auto& [buffer, copy] : kept) {
        buffer.sizes() == copy.sizes() ? void(buffer.detach().copy_(copy)) : buffer.set_data(copy.clone());
      }
    };
  }

  /// Whether a small one on the CPU, such as batch norm's variance, has overflowed.
  bool has_spoilt_one() const { return !std::ranges::all_of(finite_, is_finite); }

 private:
  static constexpr std::int64_t most_copied = 1 << 16;

  /// It is true for all that it cannot read at once.
  static bool is_finite(const at::Tensor& buffer) {
    if (!buffer.is_cpu() || buffer.scalar_type() != at::kFloat || buffer.layout() != at::kStrided ||
        !buffer.is_contiguous())
      return true;
    const auto* values = buffer.const_data_ptr<float>();
    return std::all_of(values, values + buffer.numel(), [](float value) { return std::isfinite(value); });
  }

  std::vector<at::Tensor> finite_;
  std::vector<std::pair<at::Tensor, std::int64_t>> buffers_;
};

}  // namespace fulmen::detail
