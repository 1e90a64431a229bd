#pragma once

#include <functional>
#include <unordered_map>

#include "base/core/dispatch.h"

namespace fulmen::detail {

/// Answers a step's `item()` from the CPU where the number follows from the batch alone, as a count of labels
/// does. Reading it from a lazy device would cut the step's program in two, and wait for the first half.
///
/// It notes how each such tensor was made, and does the same on the CPU when one is read. That also lets it
/// check the batch's labels and token ids.
class HostReads final : private OperatorObserver {
 public:
  /// Tells whether a tensor on the device is still as its clone is, without reading either.
  using Comparison = bool (*)(const at::Tensor& tensor, const at::Tensor& clone);

  explicit HostReads(Comparison is_unchanged) : is_unchanged_(is_unchanged) {}

  /// `moved` is a copy on the device of a batch's tensor.
  void note_transfer(const at::Tensor& original, const at::Tensor& moved);
  /// Runs a step, and answers its reads.
  void serve(const std::function<void()>& step);

  /// The tensor's values on the CPU, or an undefined tensor if only the device has them.
  at::Tensor on_host(const at::Tensor& tensor) const;

 private:
  /// How to make a tensor's values on the CPU.
  struct Recipe {
    /// Gives an undefined tensor if the batch's original has been written to.
    std::function<at::Tensor()> make = nullptr;
    /// The operators that this takes.
    int cost = 0;

    explicit operator bool() const { return make != nullptr; }
  };

  struct Known {
    /// It keeps the address from being used again, and holds no memory of the device.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    const void* storage;
    std::int64_t version;
    Recipe recipe;
  };

  struct Transfer {
    at::Tensor moved;
    at::Tensor clone;
    Recipe recipe;
  };

  void before(const c10::FunctionSchema& schema, Values arguments) override;
  void after(Values results) override;

  void note(const at::Tensor& tensor, Recipe recipe);
  /// Empty unless the tensor is known, and is still as it was then.
  Recipe recipe_of(const at::Tensor& tensor) const;
  /// Empty unless that holds for all of the operator's tensors.
  Recipe recipe_of(const c10::FunctionSchema& schema, Values arguments) const;

  Comparison is_unchanged_;
  /// Those since the last step. Hooks may write to them unobserved, until the next one begins.
  std::vector<Transfer> transfers_;
  std::unordered_map<const c10::TensorImpl*, Known> known_;
  /// That of the operator which is running.
  Recipe running_;
};

}  // namespace fulmen::detail
