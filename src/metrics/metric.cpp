#include <torch/types.h>

#include <fulmen/metrics/metric.h>

#include "core/text.h"

namespace fulmen {
namespace {

using Tensors = Metric::Tensors;
using detail::tensor_text;

/// Returns the number of classes.
std::int64_t check_classes(const char* name, const at::Tensor& scores, const at::Tensor& target) {
  if (!scores.defined() || !target.defined() || !scores.is_floating_point() || target.dim() != 1 ||
      scores.dim() < 1 || scores.dim() > 2 || scores.size(0) != target.size(0) ||
      (scores.dim() == 2 && scores.size(1) < 2)) {
    throw Error(name, ": the scores are ", tensor_text(scores), " and the target is ", tensor_text(target),
                "; they must be floating-point [samples, classes] or [samples], and [samples]");
  }
  const std::int64_t classes = scores.dim() == 1 ? 2 : scores.size(1);
  // On a device, looking would make the step wait.
  if (target.is_cpu() && target.numel() > 0 &&
      (target.min().item<double>() < 0 || target.max().item<std::int64_t>() >= classes)) {
    throw Error(name, ": the target runs from ", target.min().item<double>(), " to ",
                target.max().item<double>(), "; it must be from 0 to ", classes - 1);
  }
  return classes;
}

at::Tensor predicted_class(const at::Tensor& scores) {
  return scores.dim() == 1 ? scores.gt(0.5).to(at::kLong) : scores.argmax(1);
}

at::Tensor count_each(const at::Tensor& places, std::int64_t size, const at::Tensor& amounts) {
  return torch::zeros({size}, places.options()).index_add_(0, places, amounts.to(at::kLong));
}

at::Tensor count_of(const at::Tensor& like, std::int64_t count) {
  return torch::full({}, count, like.options().dtype(at::kLong).requires_grad(false));
}

at::Tensor ratio(const at::Tensor& part, const at::Tensor& whole) {
  return torch::where(whole.eq(0), 0.0, part.to(at::kDouble) / whole);
}

/// Hits over a blend of the samples predicted as a class and those truly of it.
Metric class_score(const char* name, const at::Tensor& scores, const at::Tensor& target, Average average,
                   double predicted_share) {
  const std::int64_t classes = check_classes(name, scores, target);
  const at::Tensor guess = predicted_class(scores);
  const at::Tensor truth = target.to(at::kLong);
  const at::Tensor ones = torch::ones_like(truth);
  const auto compute = [binary = scores.dim() == 1, average, predicted_share](const Tensors& sums,
                                                                              const Tensors&) {
    const at::Tensor actual = sums[2].to(at::kDouble);
    const at::Tensor blend = (sums[1].to(at::kDouble) * predicted_share) + (actual * (1 - predicted_share));
    const at::Tensor each = ratio(sums[0], blend);
    if (binary) return each[1];
    if (average == Average::micro) return ratio(sums[0].sum(), blend.sum());
    const at::Tensor weights =
        average == Average::weighted ? actual : (sums[1] + sums[2]).gt(0).to(at::kDouble);
    return ratio((each * weights).sum(), weights.sum());
  };
  return {.compute = compute,
          .sums = {count_each(truth, classes, guess.eq(truth)), count_each(guess, classes, ones),
                   count_each(truth, classes, ones)}};
}

/// The chance that a positive sample outscores a negative one, with ties as halves.
at::Tensor area_under_curve(const at::Tensor& scores, const at::Tensor& positive) {
  const at::Tensor negatives = std::get<0>(scores.masked_select(positive.logical_not()).sort());
  const at::Tensor positives = scores.masked_select(positive);
  const at::Tensor doubled =
      at::searchsorted(negatives, positives) + at::searchsorted(negatives, positives, false, /*right=*/true);
  return doubled.sum().to(at::kDouble) /
         (2.0 * static_cast<double>(positives.numel()) * static_cast<double>(negatives.numel()));
}

at::Tensor errors(const char* name, const at::Tensor& prediction, const at::Tensor& target) {
  if (!prediction.defined() || !target.defined() || prediction.sizes() != target.sizes() ||
      prediction.dim() == 0) {
    throw Error(name, ": the prediction is ", tensor_text(prediction), " and the target is ",
                tensor_text(target), "; they must have one shape, with a row for each sample");
  }
  return prediction.detach().to(at::kDouble) - target.detach().to(at::kDouble);
}

at::Tensor mean_of(const Tensors& sums, const Tensors& /*samples*/) {
  return sums[0].to(at::kDouble) / sums[1];
}

}  // namespace

Metric accuracy(const at::Tensor& scores, const at::Tensor& target, const AccuracyOptions& options) {
  const std::int64_t classes = check_classes("accuracy", scores, target);
  const std::int64_t most = scores.dim() == 1 ? 1 : classes;
  detail::OptionCheck("accuracy")
      .that(options.top_k >= 1 && options.top_k <= most, "top_k", options.top_k,
            detail::concat("from 1 to ", most));
  const at::Tensor guesses =
      options.top_k == 1 ? predicted_class(scores).unsqueeze(1) : std::get<1>(scores.topk(options.top_k, 1));
  return {.compute = mean_of,
          .sums = {guesses.eq(target.unsqueeze(1)).sum(), count_of(target, target.numel())}};
}

Metric precision(const at::Tensor& scores, const at::Tensor& target, const ClassOptions& options) {
  return class_score("precision", scores, target, options.average, 1);
}

Metric recall(const at::Tensor& scores, const at::Tensor& target, const ClassOptions& options) {
  return class_score("recall", scores, target, options.average, 0);
}

Metric f1_score(const at::Tensor& scores, const at::Tensor& target, const ClassOptions& options) {
  return class_score("f1_score", scores, target, options.average, 0.5);
}

Metric confusion_matrix(const at::Tensor& scores, const at::Tensor& target) {
  const std::int64_t classes = check_classes("confusion_matrix", scores, target);
  const at::Tensor cells = (target.to(at::kLong) * classes) + predicted_class(scores);
  return {.compute = [](const Tensors& sums, const Tensors&) { return sums[0]; },
          .sums = {count_each(cells, classes * classes, torch::ones_like(cells)).view({classes, classes})}};
}

Metric auroc(const at::Tensor& scores, const at::Tensor& target) {
  check_classes("auroc", scores, target);
  const auto compute = [](const Tensors&, const Tensors& samples) {
    if (samples[0].dim() == 1) return area_under_curve(samples[0], samples[1].eq(1));
    Tensors each;
    for (std::int64_t k = 0; k < samples[0].size(1); ++k) {
      each.push_back(area_under_curve(samples[0].select(1, k), samples[1].eq(k)));
    }
    return torch::stack(each).nanmean();  // A class without samples has no curve.
  };
  return {.compute = compute, .samples = {scores.detach(), target}};
}

Metric mean_absolute_error(const at::Tensor& prediction, const at::Tensor& target) {
  const at::Tensor error = errors("mean_absolute_error", prediction, target);
  return {.compute = mean_of, .sums = {error.abs().sum(), count_of(error, error.numel())}};
}

Metric root_mean_squared_error(const at::Tensor& prediction, const at::Tensor& target) {
  const at::Tensor error = errors("root_mean_squared_error", prediction, target);
  return {.compute = [](const Tensors& sums, const Tensors&) { return mean_of(sums, {}).sqrt(); },
          .sums = {error.square().sum(), count_of(error, error.numel())}};
}

Metric r2_score(const at::Tensor& prediction, const at::Tensor& target) {
  const at::Tensor error = errors("r2_score", prediction, target);
  const at::Tensor truth = target.detach().to(at::kDouble);
  const auto compute = [](const Tensors& sums, const Tensors&) {
    const at::Tensor spread = sums[2] - (sums[1].square() / sums[3]);
    // A constant target scores 1 if it is met, and 0 if not. Its spread is rounding error.
    return torch::where(spread.gt(1e-12 * sums[2]), 1 - (sums[0] / spread), sums[0].eq(0).to(at::kDouble))
        .mean();
  };
  return {
      .compute = compute,
      .sums = {error.square().sum(0), truth.sum(0), truth.square().sum(0), count_of(error, error.size(0))}};
}

}  // namespace fulmen
