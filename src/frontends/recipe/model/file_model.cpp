#include "frontends/recipe/model/file_model.h"

#include <iomanip>

#include <c10/util/ScopeExit.h>

#include "base/core/checkpoint.h"
#include "base/core/conversion.h"
#include "base/core/files.h"
#include "base/core/fingerprint.h"
#include "base/core/text.h"
#include "compute/exported/archive.h"
#include "compute/recompute/side_effects.h"

namespace fulmen::detail {
namespace {

std::shared_ptr<ExportedModule> load_model(const FileModel::Options& options) {
  if (options.file.empty()) throw Error("there is no model; set --model.file to a .pt2 file");
  if (reading(options.file, [&] { return model_format(options.file); }) != ModelFormat::torchscript) {
    const ExportedOptions loading{.derive_evaluation = options.derive_evaluation,
                                  .evaluation_file = options.evaluation_file,
                                  .recompute = options.recompute};
    return std::make_shared<ProgramModule>(options.file, loading,
                                           /*counts_losses=*/options.loss == Loss::output);
  }
  if (!options.torchscript) {
    throw Error("the model ", options.file,
                " is TorchScript, which holds code; if you trust it, set --model.torchscript");
  }
  if (!options.evaluation_file.empty()) throw Error("model.evaluation_file is for .pt2 files; leave it out");
  if (!options.recompute.empty()) throw Error("model.recompute is for .pt2 files; leave it out");
  return load_torchscript(options.file);
}

/// A `squeeze()` in the model takes the batch's dimension from a last batch of one sample.
std::vector<at::Tensor> with_rows(std::vector<at::Tensor> outputs, const c::Batch& batch) {
  for (at::Tensor& output : outputs) {
    const bool is_squeezed = output.defined() && (output.dim() == 0 || output.size(0) != 1);
    if (is_squeezed && batch.inputs.front().size(0) == 1) output = output.unsqueeze(0);
  }
  return outputs;
}

}  // namespace

FileModel::FileModel(const Options& options, const OptimizerConfig& optimization)
    : options_(options),
      net_(load_model(options)),
      program_(dynamic_cast<ProgramModule*>(net_.get())),
      leader_(leading_tensor(*net_)),
      optimization_(optimization),
      own_losses_(2, OwnLoss({.output = options.loss_output, .weight = options.loss_weight})) {
  static_cast<BufferRules&>(*this) = buffer_rules_of(*net_);
  strict_loading = options.strict_loading;
  // Registering the net itself would put its name before every key.
  for (const auto& own : net_->named_parameters(false))
    register_parameter(own.key(), *own, own->requires_grad());
  for (const auto& own : net_->named_buffers(false)) register_buffer(own.key(), *own);
  for (const auto& child : net_->named_children()) register_module(child.key(), *child);
  net_->train(!options_.stay_in_eval);
  if (!options_.loss) return;
  save_hyperparameters(Value(Value::Dict{{"file", options.file.string()}, {"loss", show(options_.loss)}}));
}

std::vector<std::string> FileModel::input_names() const {
  std::vector<std::string> names;
  std::ranges::transform(net_->inputs(), std::back_inserter(names), &ExportedModule::Input::name);
  return names;
}

void FileModel::train(bool on) {
  Module::train(on);
  net_->train(on && !options_.stay_in_eval);
}

Value FileModel::optimization_options() const {
  // The loggers get these, and a resume warns if they have changed. So one that is not set is left out.
  Value scheduler = optimization_.scheduler_options();
  if (lookup(scheduler, "warmup_epochs") == Value(0)) scheduler = without(scheduler, {"warmup_epochs"});
  return Value::Dict{{"optimizer", optimization_.optimizer_options()}, {"scheduler", scheduler}};
}

Value FileModel::run_identity() const {
  Value facts = Value::Dict{{"hyperparameters", optimization_options()},
                            {"initial_weights", fingerprint_of_tensors(to_value(net_->parameters()))},
                            {"model", Value::Dict{{"graph", net_->graph_summary()}}},
                            {"validation", Value::Dict{{"loss", show(options_.loss)}}}};
  facts["hyperparameters"]["file"] =
      to_value(normal_path(options_.file).lexically_proximate(normal_path(".")));
  if (program_ != nullptr) facts["dropout"] = to_value(program_->dropouts());
  return facts;
}

void FileModel::setup(Context& ctx) {
  if (ctx.stage() == Stage::fit) save_hyperparameters(optimization_options());
}

void FileModel::on_load_checkpoint(Context& ctx) {
  has_older_defaults_ = Checkpoint::from_dict(ctx.checkpoint()).older_defaults;
  if (!has_older_defaults_) return;
  if (program_ != nullptr) program_->derives_evaluation = true;
  own_losses_.assign(2, OwnLoss({.output = options_.loss_output.empty() ? "0" : options_.loss_output,
                                 .weight = options_.loss_weight.value_or(LossWeight::samples)}));
}

Optimizers FileModel::configure_optimizers(Context& ctx) {
  return optimization_.make(parameters(), ctx);
}

// A narrower precision must round neither a target nor an input that the model reads as an id or a position.
void FileModel::transfer_batch_to_device(Batch& batch, Context& ctx) {
  ctx.to_device(batch.inputs, {.keep_type = program_ != nullptr});
  ctx.to_device(batch.targets, {.keep_type = program_ != nullptr || options_.loss != Loss::output});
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
  // NumPy's usual types are float64 and, on some systems, int32. The model's follow the Trainer's precision.
  const std::vector<ExportedModule::Input> wanted =
      program_ != nullptr ? program_->exact_inputs() : net_->inputs();
  std::vector<at::Tensor> inputs = batch.inputs;
  if (options_.loss == Loss::output) std::ranges::copy(batch.targets, std::back_inserter(inputs));
  for (std::size_t i = 0; i < std::min(inputs.size(), wanted.size()); ++i) {
    // TorchScript records no types. Under bf16_true, the Trainer has chosen one.
    const bool follows = leader_.defined() && leader_.scalar_type() != at::kBFloat16;
    const at::ScalarType own = inputs[i].scalar_type();
    const at::ScalarType type = wanted[i].type.value_or(
        follows ? type_following(own, c10::toRealValueType(leader_.scalar_type())) : own);
    if (own != type) inputs[i] = with_type(inputs[i], type, "the array for the input " + wanted[i].name);
  }
  ProgramRunner::Results results =
      program_ != nullptr ? program_->results(inputs) : ProgramRunner::Results{.outputs = net_->run(inputs)};
  if (results.outputs.empty()) throw Error("the model has no output");
  return results;
}

at::Tensor FileModel::trial_loss(const Batch& batch) {
  if (program_ == nullptr) return score_of(batch).loss;
  const auto leave = c10::make_scope_exit([&, before = std::exchange(program_->derives_evaluation, true)] {
    program_->derives_evaluation = before;
  });
  return score_of(batch).loss;
}

bool FileModel::shifts_labels(std::int64_t batch_size, std::int64_t length) {
  if (options_.shifts_labels) return *options_.shifts_labels;
  const auto loss = [this](const at::Tensor& tokens, const at::Tensor& labels) {
    const torch::NoGradGuard no_grad;
    SideEffects effects;
    const auto leave = c10::make_scope_exit([&] { effects.undo(); });
    at::Tensor value;
    effects.record([&] {
      // A head that starts at zero would give every label the same loss.
      for (const at::Tensor& weight : parameters()) {
        if (weight.dim() > 1 && weight.is_floating_point() && !weight.any().item<bool>())
          weight.normal_(0, 0.02);
      }
      value = trial_loss({{tokens}, {labels}});
    });
    return value.item<double>();
  };
  try {
    return probe_label_shift(loss, {std::min<std::int64_t>(batch_size, 2), length});
  } catch (const Error&) {  // The export may hold for one size of batch only.
    return probe_label_shift(loss, {batch_size, length});
  }
}

Score FileModel::score_of(const Batch& batch, Context* split) {
  if (!options_.loss)
    throw Error("there is no loss; set --model.loss to one of ", join(option_names(Loss())));
  if (options_.loss == Loss::output) {
    const bool with_gradients = at::GradMode::is_enabled();
    const at::AutoGradMode mode(with_gradients || !own_loss().knows_output());
    Score own = own_loss().score(results_for(batch), batch.targets, split);
    if (!with_gradients) own.loss = own.loss.detach();
    return own;
  }
  const std::vector<at::Tensor> outputs = with_rows(results_for(batch).outputs, batch);
  if (batch.targets.empty() || batch.targets.size() > outputs.size()) {
    throw Error("there are ", batch.targets.size(), " targets for the model's ", outputs.size(),
                outputs.size() == 1 ? " output" : " outputs", "; give one for each output that is to learn");
  }
  Score total = score(*options_.loss, outputs.front(), batch.targets.front(), options_.class_dim);
  for (std::size_t i = 1; i < batch.targets.size(); ++i) {
    total.loss = total.loss + score(*options_.loss, outputs[i], batch.targets[i], options_.class_dim).loss;
    total.weight.reset();
  }
  return total;
}

at::Tensor FileModel::step(const std::string& stage, const Batch& batch, Context& ctx) {
  const bool trains = stage == "train";
  expect_no_pitfalls(trains);
  const bool is_split =
      trains && (ctx.world_size() > 1 || ctx.options().accumulate_grad_batches > 1 || ctx.accumulating());
  const auto [loss, accuracy, weight] = score_of(batch, is_split ? &ctx : nullptr);
  if (weight.defined()) ctx.set_loss_weight(weight);
  ctx.log(stage + "_loss", loss, {.prog_bar = true});
  if (accuracy.defined()) ctx.log(stage + "_acc", accuracy, {.prog_bar = !trains});
  return loss;
}

void FileModel::predict_step(const Batch& batch, Context& ctx) {
  expect_no_pitfalls(/*trains=*/false);
  const ProgramRunner::Results results = results_for(batch);
  std::vector<at::Tensor> outputs =
      with_rows(options_.loss == Loss::output ? own_loss().predictions(results) : results.outputs, batch);
  std::erase_if(outputs, [](const at::Tensor& output) { return !output.defined(); });
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].dim() == 0 || outputs[i].size(0) != batch.inputs.front().size(0)) {
      throw Error("the model gives ", tensor_text(outputs[i]),
                  ", and predict needs a row for each sample; export the model without that output");
    }
    ctx.collect(i == 0 ? "output" : concat("output_", i), outputs[i]);
  }
}

}  // namespace fulmen::detail
