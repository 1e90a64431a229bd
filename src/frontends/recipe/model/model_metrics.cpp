#include "frontends/recipe/model/model_metrics.h"

#include "base/core/files.h"
#include "base/core/text.h"
#include "base/formats/json.h"

namespace fulmen::detail {
namespace {

bool is_of_classes(MetricName name) {
  return name != MetricName::mae && name != MetricName::r2 && name != MetricName::rmse;
}

Metric measured(MetricName name, const at::Tensor& scores, const at::Tensor& target) {
  switch (name) {
    case MetricName::auroc: return auroc(scores, target, {.logits = true});
    case MetricName::confusion_matrix: return confusion_matrix(scores, target, {.logits = true});
    case MetricName::f1: return f1_score(scores, target, {.logits = true});
    case MetricName::mae: return mean_absolute_error(scores, target);
    case MetricName::precision: return precision(scores, target, {.logits = true});
    case MetricName::r2: return r2_score(scores, target);
    case MetricName::recall: return recall(scores, target, {.logits = true});
    case MetricName::rmse: return root_mean_squared_error(scores, target);
    case MetricName::accuracy: break;
  }
  return accuracy(scores, target, {.logits = true});
}

}  // namespace

void expect_metrics_for(Loss loss, const std::vector<MetricName>& metrics) {
  for (const MetricName name : metrics) {
    if (loss != Loss::output && is_of_classes(name) == is_of_classes(loss)) continue;
    throw Error("model.metrics has ", option_names(name).at(static_cast<std::size_t>(name)),
                ", which needs model.loss to be ",
                is_of_classes(name) ? "cross_entropy or bce_with_logits" : "mse or l1", "; leave it out");
  }
}

void log_metrics(const std::vector<MetricName>& metrics, const std::string& stage, const Score& score,
                 Context& ctx) {
  if (metrics.empty()) return;
  at::Tensor scores = score.predictions;
  at::Tensor target = score.targets;
  if (is_of_classes(metrics.front())) {
    const at::Tensor counted = target.ne(ignored_class);
    scores = scores.index_select(0, counted.nonzero().flatten().to(scores.device()));
    target = target.index({counted});
  } else if (score.weight.defined() &&
             target.isnan().any().item<bool>()) {  // The loss has left those out too.
    const at::Tensor counted = target.isnan().logical_not();
    scores = scores.flatten().index_select(0, counted.flatten().nonzero().flatten().to(scores.device()));
    target = target.index({counted});
  }
  if (target.numel() == 0) return;
  ctx.to_device(target, {.keep_type = true});
  for (const MetricName name : std::set(metrics.begin(), metrics.end()))
    ctx.log(concat(stage, '_', option_names(name).at(static_cast<std::size_t>(name))),
            measured(name, scores, target));
}

void record_confusion_matrix(const std::string& stage, const std::vector<std::string>& classes,
                             const Context& ctx) {
  const std::string name = stage + "_confusion_matrix";
  const bool has_folder = ctx.log_dir() != normal_path(ctx.options().default_root_dir);
  if (!ctx.is_global_zero() || ctx.sanity_checking() || !has_folder || !ctx.outputs().contains(name)) return;
  const at::Tensor matrix = ctx.outputs().at(name).to(at::kCPU, at::kLong).contiguous();
  nlohmann::ordered_json record;
  for (std::int64_t row = 0; row < matrix.size(0); ++row) {
    record["classes"].push_back(row < std::ssize(classes) ? classes[row] : concat(row));
    const std::int64_t* counts = matrix.const_data_ptr<std::int64_t>() + (row * matrix.size(1));
    record["counts"].push_back(std::vector(counts, counts + matrix.size(1)));
  }
  write_file(ctx.log_dir() / (name + ".json"), dump_json(record) + '\n');
}

}  // namespace fulmen::detail
