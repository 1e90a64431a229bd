#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include <fulmen/core/options.h>

// Metrics that a mean of batches would get wrong. Each function measures one batch; `log` adds the batches of
// all ranks up, and computes the result once, at the end of the epoch:
//
//     ctx.log("val_f1", fulmen::f1_score(logits, batch.target));
namespace fulmen {

/// What a batch adds to a metric, and how to get the result from the total. Fill one in to make your own.
struct Metric {
  using Tensors = std::vector<at::Tensor>;

  /// Gets the totals. A result of one element is logged; any other goes to the outputs.
  std::function<at::Tensor(const Tensors& sums, const Tensors& samples)> compute = {};
  /// These are concatenated along their first dimension, in no particular order.
  Tensors samples = {};
  /// These are added up in 64 bits. `log` gives `compute` integers as `int64`, and halves as `float32`.
  Tensors sums = {};

  /// The result for this batch alone.
  at::Tensor value() const { return compute(sums, samples); }
};

struct ScoreOptions {
  /// Whether the scores are logits, or probabilities. By default, they are logits if any in the epoch lies
  /// outside [0, 1], which is wrong for logits that all lie within.
  std::optional<bool> logits = std::nullopt;
};

struct AccuracyOptions {
  /// As in `ScoreOptions`.
  std::optional<bool> logits = std::nullopt;
  /// A sample counts if its class is among this many highest scores.
  Count top_k = 1;
};

enum class Average : std::uint8_t {
  /// The mean over the classes that occur.
  macro,
  /// Over all samples together.
  micro,
  /// The mean over classes, weighted by their samples.
  weighted,
};

struct ClassOptions {
  /// How the classes are combined: `macro`, `micro` or `weighted`.
  Average average = Average::macro;
  /// As in `ScoreOptions`.
  std::optional<bool> logits = std::nullopt;
};

/// `scores` has a row for each sample and a column for each class, and `target` holds class numbers. With one
/// dimension, `scores` is that of class 1 in a binary task, and the result is that class's. Set `logits`
/// to say which kind of score it is. A NaN makes the result NaN.
Metric accuracy(const at::Tensor& scores, const at::Tensor& target, const AccuracyOptions& options = {});
/// The share of a class's predictions that are right. The arguments are those of `accuracy`.
Metric precision(const at::Tensor& scores, const at::Tensor& target, const ClassOptions& options = {});
/// The share of a class's samples that are found.
Metric recall(const at::Tensor& scores, const at::Tensor& target, const ClassOptions& options = {});
/// The harmonic mean of precision and recall.
Metric f1_score(const at::Tensor& scores, const at::Tensor& target, const ClassOptions& options = {});
/// A row for each true class and a column for each predicted one.
Metric confusion_matrix(const at::Tensor& scores, const at::Tensor& target, const ScoreOptions& options = {});
/// For several classes, the mean of each against the rest. It keeps every score.
Metric auroc(const at::Tensor& scores, const at::Tensor& target, const ScoreOptions& options = {});

/// `prediction` and `target` have one shape.
Metric mean_absolute_error(const at::Tensor& prediction, const at::Tensor& target);
/// The root of the mean squared error, over all samples of the epoch.
Metric root_mean_squared_error(const at::Tensor& prediction, const at::Tensor& target);
/// For several columns, the mean of theirs.
Metric r2_score(const at::Tensor& prediction, const at::Tensor& target);

}  // namespace fulmen
