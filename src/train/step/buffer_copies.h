#pragma once

#include <torch/nn/module.h>

namespace fulmen::detail {

/// Copies a model's buffers before a batch. A large one is taken for constant until it has been seen to
/// change.
class BufferCopies {
 public:
  explicit BufferCopies(const torch::nn::Module& model) {
    for (const at::Tensor& buffer : model.buffers()) {
      if (buffer.defined() && !buffer.is_inference()) buffers_.emplace_back(buffer, buffer._version());
    }
  }

  /// Returns a function that puts them back as they now are.
  std::function<void()> undo_point() const {
    std::vector<std::pair<at::Tensor, at::Tensor>> copies;
    for (const auto& [buffer, first_version] : buffers_) {
      if (buffer.numel() <= 1 << 16 || buffer._version() != first_version)
        copies.emplace_back(buffer, buffer.detach().clone());
    }
    return [kept = std::move(copies)] {
      for (const auto& [buffer, copy] : kept) {
        buffer.sizes() == copy.sizes() ? void(buffer.detach().copy_(copy)) : buffer.set_data(copy.clone());
      }
    };
  }

 private:
  std::vector<std::pair<at::Tensor, std::int64_t>> buffers_;
};

}  // namespace fulmen::detail
