#include <cmath>

#include <torch/types.h>

#include <fulmen/metrics/metric.h>

#include "base/core/text.h"
#include "train/metrics/totals.h"

namespace fulmen {
namespace {

using Tensors = Metric::Tensors;
using detail::tensor_text;

/// Returns the number of classes.
std::int64_t check_classes(const char* name, const at::Tensor& scores, const at::Tensor& target) {
  if (!scores.defined() || !target.defined() || !scores.is_floating_point() || target.is_complex() ||
      target.dim() != 1 || scores.dim() < 1 || scores.dim() > 2 || scores.size(0) != target.size(0) ||
      (scores.dim() == 2 && scores.size(1) < 2)) {
    throw Error(name, ": the scores are ", tensor_text(scores), " and the target is ", tensor_text(target),
                "; they must be floating-point [samples, classes] or [samples], and [samples]");
  }
  return scores.dim() == 1 ? 2 : scores.size(1);
}

struct Labels {
  /// Each is a class, so that it is safe as an index.
  at::Tensor classes;
  /// Where the target named no class.
  at::Tensor invalid;
};

Labels labels_of(const char* name, const at::Tensor& target, std::int64_t classes) {
  const at::Tensor exact = target.detach().to(target.is_floating_point() ? at::kDouble : at::kLong);
  const at::Tensor nearest = exact.to(at::kLong).clamp(0, classes - 1);
  const at::Tensor invalid = nearest.ne(exact);
  // On a device, looking would make the step wait, so there the result becomes NaN.
  if (target.is_cpu() && invalid.any().item<bool>()) {
    throw Error(name, ": the target holds ", exact.masked_select(invalid)[0].item<double>(),
                "; it must be from 0 to ", classes - 1, ", in whole numbers");
  }
  return {nearest, invalid};
}

at::Tensor is_no_probability(const at::Tensor& scores) {
  return scores.lt(0).logical_or(scores.gt(1));
}

/// True for each score that is said to be a logit, or that can be no probability.
at::Tensor signs_of_logits(const char* name, const at::Tensor& scores, std::optional<bool> logits) {
  if (logits == true) return torch::ones_like(scores, at::kBool);
  const at::Tensor outside = is_no_probability(scores);
  if (logits == false && scores.is_cpu() && outside.any().item<bool>()) {
    throw Error(name, ": logits is false, and the scores hold ",
                scores.masked_select(outside)[0].item<double>(),
                "; give it probabilities, or set logits to true");
  }
  return logits == false ? torch::zeros_like(outside) : outside;
}

/// A metric of the predicted classes. `count` turns the `top_k` guesses of each sample, and the true classes,
/// into sums; `result` gets their totals.
template <class CountGuesses, class Result>
Metric classify(const char* name, const at::Tensor& scores, const at::Tensor& target, std::int64_t top_k,
                std::optional<bool> logits, const CountGuesses& count, const Result& result) {
  const Labels labels = labels_of(name, target, check_classes(name, scores, target));
  const bool binary = scores.dim() == 1;
  const auto above = [&](double threshold) { return scores.gt(threshold).to(at::kLong).unsqueeze(1); };
  const at::Tensor guesses = binary       ? above(0.5)
                             : top_k == 1 ? scores.argmax(1, /*keepdim=*/true)
                                          : std::get<1>(scores.topk(top_k, 1));
  Tensors sums = count(guesses, labels.classes);
  const std::size_t size = sums.size();
  if (binary) {
    // One batch cannot tell logits from probabilities, so the changes that logits would make are summed too.
    const Tensors as_logits = count(above(0), labels.classes);
    for (std::size_t i = 0; i < size; ++i) sums.push_back(as_logits[i] - sums[i]);
    sums.push_back(signs_of_logits(name, scores, logits).sum());
  }
  const at::Tensor nans = scores.isnan().sum();
  sums.push_back(target.is_cpu() ? nans : nans + labels.invalid.sum());

  const auto compute = [binary, size, result](const Tensors& totals, const Tensors&) {
    Tensors counts;
    for (std::size_t i = 0; i < size; ++i) {
      counts.push_back(binary ? totals[i] + (totals[size + i] * totals[2 * size].gt(0)) : totals[i]);
    }
    at::Tensor value = result(counts);
    const at::Tensor has_invalid = totals.back().gt(0);
    if (!value.is_floating_point() && !has_invalid.item<bool>()) return value;  // Counts stay integers.
    return value.to(at::kDouble).masked_fill(has_invalid, NAN);
  };
  return {.compute = compute, .sums = sums};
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
Metric class_score(const char* name, const at::Tensor& scores, const at::Tensor& target,
                   const ClassOptions& options, double predicted_share) {
  const std::int64_t classes = check_classes(name, scores, target);
  const auto count = [classes](const at::Tensor& guesses, const at::Tensor& truth) {
    const at::Tensor guess = guesses.squeeze(1);
    const at::Tensor ones = torch::ones_like(truth);
    return Tensors{count_each(truth, classes, guess.eq(truth)), count_each(guess, classes, ones),
                   count_each(truth, classes, ones)};
  };
  const auto result = [binary = scores.dim() == 1, average = options.average,
                       predicted_share](const Tensors& sums) {
    const at::Tensor actual = sums[2].to(at::kDouble);
    const at::Tensor blend = (sums[1].to(at::kDouble) * predicted_share) + (actual * (1 - predicted_share));
    const at::Tensor each = ratio(sums[0], blend);
    if (binary) return each[1];
    if (average == Average::micro) return ratio(sums[0].sum(), blend.sum());
    const at::Tensor weights =
        average == Average::weighted ? actual : (sums[1] + sums[2]).gt(0).to(at::kDouble);
    return ratio((each * weights).sum(), weights.sum());
  };
  return classify(name, scores, target, 1, options.logits, count, result);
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

at::Tensor mean_area(const Tensors& /*sums*/, const Tensors& samples) {
  at::Tensor scores = samples[0].to(at::kDouble);
  const at::Tensor& truth = samples[1];
  // A logit's size depends on the others in its row, so only probabilities can be compared across samples.
  if (scores.dim() == 2) {
    scores = torch::where(is_no_probability(scores).any(), scores.log_softmax(1), scores);
  }
  Tensors each;
  if (scores.dim() == 1) each.push_back(area_under_curve(scores, truth.eq(1)));
  for (std::int64_t k = 0; scores.dim() == 2 && k < scores.size(1); ++k) {
    each.push_back(area_under_curve(scores.select(1, k), truth.eq(k)));
  }
  // A class without samples has no curve.
  return torch::stack(each).nanmean().masked_fill(scores.isnan().any().logical_or(truth.lt(0).any()), NAN);
}

at::Tensor errors(const char* name, const at::Tensor& prediction, const at::Tensor& target) {
  if (!prediction.defined() || !target.defined() || prediction.sizes() != target.sizes() ||
      prediction.dim() == 0 || prediction.is_complex() || target.is_complex()) {
    throw Error(name, ": the prediction is ", tensor_text(prediction), " and the target is ",
                tensor_text(target), "; they must be real and have one shape, with a row for each sample");
  }
  return prediction.detach().to(at::kDouble) - target.detach().to(at::kDouble);
}

at::Tensor mean_of(const Tensors& sums, const Tensors& /*samples*/) {
  return sums[0].to(at::kDouble) / sums[1];
}

/// Merges groups of targets into one. A group's row holds its count, one of its targets as an origin, its
/// mean distance from that origin, and its sum of squares about its mean; none of these cancels at a large
/// offset.
at::Tensor merge_moments(const at::Tensor& groups) {
  if (groups.size(0) <= 1) return groups;
  const Tensors parts = groups.unbind(1);
  const at::Tensor count = parts[0].sum(0);
  const at::Tensor origin = parts[1][0];
  const at::Tensor means = (parts[1] - origin) + parts[2];
  const at::Tensor mean = (parts[0] * means).sum(0) / count;
  const at::Tensor squares = (parts[3] + (parts[0] * (means - mean).square())).sum(0);
  return torch::stack({count, origin, mean, squares}).unsqueeze(0);
}

/// One such group, or none for no targets.
at::Tensor moments_of(const at::Tensor& truth) {
  const at::Tensor origin = truth.slice(0, 0, 1);
  if (truth.size(0) == 0) return torch::stack({origin, origin, origin, origin}, 1);
  const at::Tensor distance = truth - origin;
  const at::Tensor mean = distance.mean(0, /*keepdim=*/true);
  return torch::stack({torch::full_like(origin, truth.size(0)), origin, mean,
                       (distance - mean).square().sum(0, /*keepdim=*/true)},
                      1);
}

at::Tensor r2_of(const Tensors& sums, const Tensors& samples) {
  const Tensors moments = merge_moments(samples[0]).sum(0).unbind();
  // Older checkpoints kept only raw sums, and the moments then miss some targets. Where those sums have
  // cancelled, the spread is unknown unless the targets are constant.
  const at::Tensor raw = sums[2] - (sums[1].square() / sums[3]);
  const at::Tensor rough =
      torch::where(raw.gt(1e-12 * sums[2]), raw, torch::where(moments[3].eq(0), moments[3], NAN));
  const at::Tensor spread = torch::where(moments[0].eq(sums[3]), moments[3], rough);
  // A constant target scores 1 if it is met, and 0 if not.
  const at::Tensor each = torch::where(spread.eq(0), sums[0].eq(0).to(at::kDouble), 1 - (sums[0] / spread));
  return each.masked_fill(sums[0].isnan().logical_or(sums[3].eq(0)), NAN).mean();
}

}  // namespace

Metric accuracy(const at::Tensor& scores, const at::Tensor& target, const AccuracyOptions& options) {
  const std::int64_t classes = check_classes("accuracy", scores, target);
  const std::int64_t most = scores.dim() == 1 ? 1 : classes;
  detail::OptionCheck("accuracy")
      .that(options.top_k >= 1 && options.top_k <= most, "top_k", options.top_k,
            detail::concat("from 1 to ", most));
  const auto count = [](const at::Tensor& guesses, const at::Tensor& truth) {
    return Tensors{guesses.eq(truth.unsqueeze(1)).sum(), count_of(truth, truth.numel())};
  };
  return classify("accuracy", scores, target, options.top_k, options.logits, count,
                  [](const Tensors& sums) { return mean_of(sums, {}); });
}

Metric precision(const at::Tensor& scores, const at::Tensor& target, const ClassOptions& options) {
  return class_score("precision", scores, target, options, 1);
}

Metric recall(const at::Tensor& scores, const at::Tensor& target, const ClassOptions& options) {
  return class_score("recall", scores, target, options, 0);
}

Metric f1_score(const at::Tensor& scores, const at::Tensor& target, const ClassOptions& options) {
  return class_score("f1_score", scores, target, options, 0.5);
}

Metric confusion_matrix(const at::Tensor& scores, const at::Tensor& target, const ScoreOptions& options) {
  const std::int64_t classes = check_classes("confusion_matrix", scores, target);
  const auto count = [classes](const at::Tensor& guesses, const at::Tensor& truth) {
    const at::Tensor cells = (truth * classes) + guesses.squeeze(1);
    return Tensors{count_each(cells, classes * classes, torch::ones_like(cells)).view({classes, classes})};
  };
  return classify("confusion_matrix", scores, target, 1, options.logits, count,
                  [](const Tensors& sums) { return sums[0]; });
}

Metric auroc(const at::Tensor& scores, const at::Tensor& target, const ScoreOptions& options) {
  const Labels labels = labels_of("auroc", target, check_classes("auroc", scores, target));
  if (options.logits == false) signs_of_logits("auroc", scores, false);
  const at::Tensor comparable = options.logits == true && scores.dim() == 2
                                    ? scores.detach().log_softmax(1, at::kDouble)
                                    : scores.detach();
  return {.compute = mean_area, .samples = {comparable, labels.classes.masked_fill(labels.invalid, -1)}};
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
  return {
      .compute = detail::MergingCompute{r2_of, merge_moments},
      .samples = {moments_of(truth)},
      .sums = {error.square().sum(0), truth.sum(0), truth.square().sum(0), count_of(error, error.size(0))}};
}

}  // namespace fulmen
