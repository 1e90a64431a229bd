#pragma once

#include "frontends/recipe/model/losses.h"

// `model.metrics`.
namespace fulmen::detail {

enum class MetricName : std::uint8_t {
  accuracy,
  auroc,
  confusion_matrix,
  f1,
  mae,
  precision,
  r2,
  recall,
  rmse
};
inline std::vector<std::string> option_names(MetricName /*unused*/) {
  return {"accuracy", "auroc", "confusion_matrix", "f1", "mae", "precision", "r2", "recall", "rmse"};
}

/// Throws unless the loss has predictions of the kind that each metric takes.
void expect_metrics_for(Loss loss, const std::vector<MetricName>& metrics);

/// Logs each, with a name such as "val_f1".
void log_metrics(const std::vector<MetricName>& metrics, const std::string& stage, const Score& score,
                 Context& ctx);

/// At the end of an evaluation, puts its confusion matrix into the run's folder, if it has one.
void record_confusion_matrix(const std::string& stage, const std::vector<std::string>& classes,
                             const Context& ctx);

}  // namespace fulmen::detail
