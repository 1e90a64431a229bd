#include <c10/util/ScopeExit.h>

#include "base/core/conversion.h"
#include "base/core/scope.h"
#include "base/core/text.h"
#include "compute/recompute/side_effects.h"
#include "frontends/recipe/model/file_model.h"

namespace fulmen::detail {
namespace {

/// Runs `work` without gradients, and takes back what it has done to the model and the generators.
void without_trace(const std::function<void()>& work) {
  const torch::NoGradGuard no_grad;
  SideEffects effects;
  const auto leave = c10::make_scope_exit([&] { effects.undo(); });
  effects.record(work);
}

/// Whether an optimizer step has the gradients of several batches or ranks.
bool splits_steps(const Context& ctx) {
  return ctx.world_size() > 1 || ctx.accumulate_grad_batches() > 1;
}

}  // namespace

FileModel::Batch FileModel::prepared(const Batch& batch,
                                     const std::vector<ExportedModule::Input>& wanted) const {
  // NumPy's usual types are float64 and, on some systems, int32. The model's follow the Trainer's precision.
  std::vector<at::Tensor> inputs =
      schema_.scales ? standardized(batch.inputs, schema_.scales->inputs) : batch.inputs;
  if (options_.loss == Loss::output) std::ranges::copy(batch.targets, std::back_inserter(inputs));
  for (std::size_t i = 0; i < std::min(inputs.size(), wanted.size()); ++i) {
    // TorchScript records no types. Under bf16_true, the Trainer will choose one.
    const bool follows = leader_.defined() && (leader_.scalar_type() != at::kBFloat16 || schema_.scales);
    const at::ScalarType own = inputs[i].scalar_type();
    const at::ScalarType type = wanted[i].type.value_or(
        follows ? type_following(own, c10::toRealValueType(leader_.scalar_type())) : own);
    if (own != type) inputs[i] = with_type(inputs[i], type, "the array for the input " + wanted[i].name);
  }
  return {.inputs = std::move(inputs), .targets = batch.targets};
}

// All that reads the batch's values does so on the CPU, as a device would make it wait. A narrower precision
// must not round an input that the model reads as an id or a position.
void FileModel::transfer_batch_to_device(Batch& batch, Context& ctx) {
  batch = prepared(batch);
  ctx.to_device(batch.inputs, {.keep_type = program_ != nullptr || schema_.mlp || schema_.scales});
}

void FileModel::expect_no_pitfalls(bool trains) {
  if (program_ == nullptr) return;
  const auto& [lost_backward, lost_input] = program_->pitfalls();
  const std::string& fault = trains && lost_input.empty() ? lost_backward : lost_input;
  if (fault.empty()) return;
  if (!has_older_defaults_) throw Error("cannot use ", options_.file, ": ", fault);
  if (!std::exchange(has_told_of_pitfall_, true))
    rank_zero_warn(concat("the run goes on with ", options_.file, ", but ", fault));
}

ProgramRunner::Results FileModel::results_for(const Batch& batch) {
  const auto run = [this](const std::vector<at::Tensor>& inputs) {
    ProgramRunner::Results results = program_ != nullptr
                                         ? program_->results(inputs)
                                         : ProgramRunner::Results{.outputs = net_->run(inputs)};
    if (results.outputs.empty()) throw Error("the model has no output");
    return results;
  };
  if (!rollout_) return run(batch.inputs);
  if (options_.loss == Loss::output) {
    std::vector<at::Tensor> inputs = batch.inputs;
    inputs.front() = rollout_->for_model(inputs.front());
    return run(inputs);
  }
  return {.outputs = {rollout_->run(batch.inputs, [&](const at::Tensor& window) {
            return mode().roles.rows(run({window}), window.size(0)).front();
          })}};
}

bool FileModel::try_out(const Batch& batch) {
  at::Tensor loss;
  without_trace([&] {
    if (batch.targets.empty() && options_.loss != Loss::output) {
      results_for(prepared(batch));
    } else {
      loss = trial_loss(prepared(batch), nullptr);
    }
  });
  return loss.defined() && loss.isnan().item<bool>();
}

at::Tensor FileModel::trial_loss(const Batch& batch, Context* ctx) {
  ProgramRunner::Results results;
  if (program_ == nullptr) return score_of(batch, results, ctx).loss;
  const auto leave = set_for_scope(program_->derives_evaluation, true);
  return score_of(batch, results, ctx).loss;
}

bool FileModel::shifts_labels(std::int64_t batch_size, std::int64_t length) {
  if (options_.shifts_labels) return *options_.shifts_labels;
  const auto loss = [this](const at::Tensor& tokens, const at::Tensor& labels) {
    at::Tensor value;
    without_trace([&] {
      // A head that starts at zero would give every label the same loss.
      for (const at::Tensor& weight : parameters()) {
        if (weight.dim() > 1 && weight.is_floating_point() && !weight.any().item<bool>())
          weight.normal_(0, 0.02);
      }
      value = trial_loss(prepared({{tokens}, {labels}}), nullptr);
    });
    return value.item<double>();
  };
  try {
    return probe_label_shift(loss, {std::min<std::int64_t>(batch_size, 2), length});
  } catch (const Error&) {  // The export may hold for one size of batch only.
    return probe_label_shift(loss, {batch_size, length});
  }
}

std::optional<std::int64_t> FileModel::count_of_logits(const Batch& batch) try {
  if (!net_) return std::nullopt;
  at::Tensor logits;
  without_trace([&] {
    logits = OutputRoles().rows(results_for(prepared(batch)), batch.inputs.front().size(0)).front();
  });
  return logits.defined() && logits.dim() == 2 ? std::optional(logits.size(1)) : std::nullopt;
} catch (const std::exception&) {
  return std::nullopt;  // The first step reports it.
}

Score FileModel::compared(const std::vector<at::Tensor>& outputs, const std::vector<at::Tensor>& targets,
                          const Context* ctx) const {
  if (targets.empty() || targets.size() > outputs.size()) {
    throw Error("there are ", targets.size(), " targets for the model's ", outputs.size(),
                outputs.size() == 1 ? " output" : " outputs", "; give one for each output that is to learn");
  }
  const auto to_device = [ctx](at::Tensor tensor) {
    if (ctx != nullptr) ctx->to_device(tensor, {.keep_type = true});
    return tensor;
  };
  const Loss loss = chosen_loss();
  const LossOptions how{.class_dim = options_.class_dim,
                        .class_weights = options_.class_weights,
                        .label_smoothing = options_.label_smoothing.value_or(0),
                        .masks_missing = rollout_.has_value()};
  Score total = score(loss, outputs.front(), targets.front(), how, to_device);
  for (std::size_t i = 1; i < targets.size(); ++i) {
    total.loss = total.loss + score(loss, outputs[i], targets[i], how, to_device).loss;
    total.weight.reset();
  }
  return total;
}

void FileModel::expect_one_length(const std::vector<at::Tensor>& targets, const Context& ctx) const {
  const auto differs = [&](const at::Tensor& target) { return rows_in(target) != rows_in(targets.front()); };
  if (!splits_steps(ctx) || options_.loss_weight || std::ranges::none_of(targets, differs)) return;
  throw Error(
      "the targets have different lengths, so no weight makes ranks or accumulated batches equal one large "
      "batch; "
      "train without them, or weigh by the first target with model.loss_weight: samples");
}

Score FileModel::score_of(const Batch& batch, ProgramRunner::Results& results, Context* ctx, bool is_split) {
  if (chosen_loss() == Loss::output) {
    const bool with_gradients = at::GradMode::is_enabled();
    const at::AutoGradMode recording(with_gradients || !mode().own_loss.knows_output());
    results = results_for(batch);
    Score own = mode().own_loss.score(results, batch.targets, is_split ? ctx : nullptr);
    if (!with_gradients) own.loss = own.loss.detach();
    return own;
  }
  if (ctx != nullptr) expect_one_length(batch.targets, *ctx);
  results = results_for(batch);
  Score total =
      compared(mode().roles.rows(results, rows_in(batch.inputs.front())),
               schema_.scales ? standardized(batch.targets, schema_.scales->targets) : batch.targets, ctx);
  // The loss is a mean over the target's rows, however long a graph's other arrays are.
  const std::int64_t rows = rows_in(batch.targets.front());
  const auto differs = [rows](const at::Tensor& tensor) { return rows_in(tensor) != rows; };
  if (!total.weight.defined() &&
      (std::ranges::any_of(batch.inputs, differs) || std::ranges::any_of(batch.targets, differs)))
    total.weight = torch::scalar_tensor(rows, at::kLong);
  return total;
}

at::Tensor FileModel::step(const std::string& stage, const Batch& batch, Context& ctx) {
  const bool trains = stage == "train";
  expect_no_pitfalls(trains);
  ProgramRunner::Results results;
  Score shown = score_of(batch, results, &ctx, trains && splits_steps(ctx));
  const at::Tensor loss = shown.loss;
  if (shown.weight.defined()) ctx.set_loss_weight(shown.weight);
  const std::int64_t samples = rows_in(batch.inputs.front());
  if (schema_.scales && !schema_.scales->targets.empty()) {  // In the user's units.
    const torch::NoGradGuard no_grad;
    shown =
        compared(restored(mode().roles.rows(results, samples), schema_.scales->targets), batch.targets, &ctx);
  }

  const auto log = [&](const std::string& name, const at::Tensor& value, LogOptions how) {
    ctx.log(concat(stage, '_', name), value, how);
    if (!trains || use_ == Use::solver || has_older_defaults_) return;
    ctx.log(concat(stage, '_', name, "_epoch"), value,
            {.batch_size = how.batch_size, .on_epoch = true, .on_step = false});
  };
  log("loss", shown.loss, {.prog_bar = true});
  if (shown.accuracy.defined()) {
    LogOptions how{.prog_bar = !trains};
    // The weights of classes are for the loss alone.
    if (!options_.class_weights.empty())
      how.batch_size = shown.targets.ne(ignored_class).sum().item<std::int64_t>();
    if (how.batch_size != 0) log("acc", shown.accuracy, how);
  }
  if (has_older_defaults_) return loss;
  for (const auto& [name, value] : mode().roles.named_scalars(results, samples)) {
    const bool is_taken = name == "loss" || (name == "acc" && shown.accuracy.defined());
    if (!is_taken || options_.loss != Loss::output) log(is_taken ? "model_" + name : name, value, {});
  }
  if (!trains) log_metrics(options_.metrics, stage, shown, ctx);
  return loss;
}

void FileModel::on_validation_epoch_end(Context& ctx) {
  record_confusion_matrix("val", classes_, ctx);
}

void FileModel::on_test_epoch_end(Context& ctx) {
  record_confusion_matrix("test", classes_, ctx);
}

}  // namespace fulmen::detail
