#pragma once

#include <fulmen/cli/binding.h>

#include "frontends/recipe/model/mlp.h"
#include "frontends/recipe/model/model_metrics.h"
#include "frontends/recipe/model/own_loss.h"
#include "frontends/recipe/model/standardization.h"

namespace fulmen::detail {

/// The `model` section. docs/python-models.md describes it.
struct ModelOptions {
  std::optional<Activation> activation;
  std::optional<std::int64_t> class_dim;
  std::vector<double> class_weights;
  bool derive_evaluation = false;
  std::filesystem::path evaluation_file;
  std::filesystem::path file;
  /// Patterns of names.
  std::optional<NameList> freeze;
  std::optional<double> label_smoothing;
  std::optional<Loss> loss;
  /// These two are for `Loss::output`, where the model does not show them.
  std::string loss_output;
  std::optional<LossWeight> loss_weight;
  std::vector<MetricName> metrics;
  /// The hidden widths of a model that takes the place of a file.
  std::optional<std::vector<std::int64_t>> mlp;
  std::vector<std::string> recompute;
  /// For a model of tokens under `Loss::output`, where it does not show that.
  std::optional<bool> shifts_labels;
  std::optional<bool> standardize;
  /// Whether it trains in evaluation mode: without dropout, and with fixed statistics.
  bool stay_in_eval = false;
  bool strict_loading = true;
  /// A TorchScript file holds code, so it is loaded only with this.
  bool torchscript = false;
  /// A file with the weights that a new fit starts from.
  std::filesystem::path weights;
  FULMEN_FIELDS(activation, class_dim, class_weights, derive_evaluation, evaluation_file, file, freeze,
                label_smoothing, loss, loss_output, loss_weight, metrics, mlp, recompute, shifts_labels,
                standardize, stay_in_eval, strict_loading, torchscript, weights)
};

/// What the training data has settled about the model. Every checkpoint has it.
struct ModelSchema {
  std::optional<Loss> loss;
  std::optional<Mlp::Shape> mlp;
  std::optional<Standardization> scales;
  /// Whether the model was a file of `fulmen export` that has preprocessing in its graph.
  bool file_preprocesses = false;
  /// A later call may set others in place of these.
  std::vector<double> class_weights;
  std::vector<std::string> freeze;
  std::optional<double> label_smoothing;
  std::vector<MetricName> metrics;
  FULMEN_FIELDS(loss, mlp, scales, file_preprocesses, class_weights, freeze, label_smoothing, metrics)
};

}  // namespace fulmen::detail
