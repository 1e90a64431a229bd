#pragma once

#include <fulmen/fulmen.h>

namespace fulmen::detail {

enum class Loss : std::uint8_t { mse, l1, cross_entropy, bce_with_logits, output };
inline std::vector<std::string> option_names(Loss /*unused*/) {
  return {"mse", "l1", "cross_entropy", "bce_with_logits", "output"};
}

inline bool is_of_classes(Loss loss) {
  return loss == Loss::cross_entropy || loss == Loss::bce_with_logits;
}

/// A label that counts for nothing, as in PyTorch.
inline constexpr std::int64_t ignored_class = -100;

struct Score {
  at::Tensor loss;
  /// For a classifier.
  at::Tensor accuracy = {};
  /// What both are a mean of, if that is not the batch's samples.
  at::Tensor weight = {};
  /// For metrics: a row of logits and a class for each label, or else two tensors of one shape. The targets
  /// are where they were given.
  at::Tensor predictions = {}, targets = {};
};

struct LossOptions {
  /// The dimension of the logits that has the classes, where the shapes do not tell.
  std::optional<std::int64_t> class_dim;
  std::vector<double> class_weights;
  double label_smoothing = 0;
  /// For `mse` and `l1`: whether a NaN in the target is a missing value, and counts for nothing.
  bool masks_missing = false;
};

using ToDevice = std::function<at::Tensor(at::Tensor)>;

/// Compares a model's output with the target, by any loss but `output`. Shapes that would only broadcast are
/// refused. The target is checked and counted where it is, and only then brought to the output. So with a
/// target on the CPU, nothing waits for a device.
Score score(Loss loss, const at::Tensor& output, const at::Tensor& target, const LossOptions& options,
            const ToDevice& to_device);

/// `tensor` in another type, unless that would overflow, change whole numbers or drop fractions. `name` is
/// for an error.
at::Tensor with_type(const at::Tensor& tensor, at::ScalarType type, std::string_view name);

}  // namespace fulmen::detail
