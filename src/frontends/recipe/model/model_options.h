#pragma once

#include <fulmen/cli/binding.h>

#include "frontends/recipe/model/mlp.h"
#include "frontends/recipe/model/model_metrics.h"
#include "frontends/recipe/model/own_loss.h"
#include "frontends/recipe/model/standardization.h"

namespace fulmen::detail {

/// The `model` section. These comments are its reference.
struct ModelOptions {
  /// What follows each hidden layer of `mlp`. By default it is `relu`.
  std::optional<Activation> activation;
  /// The output's dimension that has the classes, where the shapes do not show it.
  std::optional<std::int64_t> class_dim;
  /// A weight for each class, in their order, under `cross_entropy` or `bce_with_logits`.
  std::vector<double> class_weights;
  /// Says that only dropout and norms depend on the mode, so that a plain file of training can evaluate.
  bool derive_evaluation = false;
  /// For a plain file of training: the same model, exported after `model.eval()`.
  std::filesystem::path evaluation_file;
  /// The model, as a `.pt2` file or as TorchScript.
  std::filesystem::path file;
  /// The parameters or modules that are not trained. A `*` stands for any text.
  std::optional<NameList> freeze;
  /// As in PyTorch's `cross_entropy`. `bce_with_logits` takes it too.
  std::optional<double> label_smoothing;
  /// What training minimizes. `output` means that the model returns its loss.
  std::optional<Loss> loss;
  /// Under `loss: output`: the key or the number of that output, where the model does not show it.
  std::string loss_output;
  /// Under `loss: output`: what the loss is a mean of, where the model does not show it.
  std::optional<LossWeight> loss_weight;
  /// A list of further scores for validations and tests. The report draws the confusion matrix.
  std::vector<MetricName> metrics;
  /// The hidden widths of a network that takes the place of `file`.
  std::optional<std::vector<std::int64_t>> mlp;
  /// The submodules that run again in the backward pass, to save memory. A `*` stands for one part of a name.
  std::vector<std::string> recompute;
  /// Whether a model of tokens that returns its loss shifts its labels, where it does not show that.
  std::optional<bool> shifts_labels;
  /// Scales the inputs, and the targets of `mse` and `l1`, to a mean of 0 and a deviation of 1.
  std::optional<bool> standardize;
  /// Whether it trains in evaluation mode: without dropout, and with fixed statistics.
  bool stay_in_eval = false;
  /// Whether loaded weights must fit the model exactly. Turn it off for a new head.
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
