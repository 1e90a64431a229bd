#include "frontends/recipe/model/file_model.h"

#include <iomanip>

#include "base/core/files.h"
#include "base/core/text.h"
#include "compute/exported/archive.h"
#include "compute/exported/retarget.h"

namespace fulmen::detail {
namespace {

std::shared_ptr<ExportedModule> load_model(const FileModel::Options& options) {
  if (options.file.empty()) throw Error("there is no model; set --model.file to a file of torch.export.save");
  if (reading(options.file, [&] { return model_format(options.file); }) != ModelFormat::torchscript) {
    return load_exported(options.file,
                         {.evaluation_file = options.evaluation_file, .recompute = options.recompute});
  }
  if (!options.torchscript) {
    throw Error("the model ", options.file,
                " is TorchScript, which holds code; if you trust it, set --model.torchscript");
  }
  if (!options.evaluation_file.empty()) throw Error("model.evaluation_file is for .pt2 files; leave it out");
  if (!options.recompute.empty()) throw Error("model.recompute is for .pt2 files; leave it out");
  return load_torchscript(options.file);
}

}  // namespace

FileModel::FileModel(const Options& options, const OptimizerConfig& optimization)
    : options_(options),
      net_(load_model(options)),
      leader_(leading_tensor(*net_)),
      optimization_(optimization) {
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

void FileModel::setup(Context& ctx) {
  if (ctx.stage() != Stage::fit) return;
  // The loggers get these, and a resume warns if they have changed.
  save_hyperparameters(Value(Value::Dict{{"optimizer", optimization_.optimizer_options()},
                                         {"scheduler", optimization_.scheduler_options()}}));
}

Optimizers FileModel::configure_optimizers(Context& ctx) {
  return optimization_.make(parameters(), ctx);
}

std::vector<at::Tensor> FileModel::outputs_for(const Batch& batch) {
  // NumPy's usual types are float64 and, on some systems, int32. The model's follow the Trainer's precision.
  const std::vector<ExportedModule::Input> wanted = net_->inputs();
  std::vector<at::Tensor> inputs = batch.inputs;
  if (options_.loss == Loss::output) std::ranges::copy(batch.targets, std::back_inserter(inputs));
  for (std::size_t i = 0; i < std::min(inputs.size(), wanted.size()); ++i) {
    const at::Tensor& like = inputs[i].is_floating_point() && leader_.defined() ? leader_ : inputs[i];
    const at::ScalarType type = wanted[i].type.value_or(like.scalar_type());
    if (inputs[i].scalar_type() == type) continue;
    inputs[i] = with_type(inputs[i], type, "the array for the input " + wanted[i].name);
  }
  std::vector<at::Tensor> outputs = net_->run(inputs);
  if (outputs.empty()) throw Error("the model has no output");
  // A `squeeze()` in the model takes the batch's dimension from a last batch of one sample.
  for (at::Tensor& output : outputs) {
    const bool is_squeezed = output.defined() && (output.dim() == 0 || output.size(0) != 1);
    if (is_squeezed && batch.inputs.front().size(0) == 1) output = output.unsqueeze(0);
  }
  return outputs;
}

Score FileModel::score_of(const Batch& batch) {
  if (!options_.loss)
    throw Error("there is no loss; set --model.loss to one of ", join(option_names(Loss())));
  const std::vector<at::Tensor> outputs = outputs_for(batch);
  if (options_.loss == Loss::output) return score(Loss::output, outputs.front(), {}, {});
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
  const auto [loss, accuracy, weight] = score_of(batch);
  if (weight.defined()) ctx.set_loss_weight(weight);
  ctx.log(stage + "_loss", loss, {.prog_bar = true});
  if (accuracy.defined()) ctx.log(stage + "_acc", accuracy, {.prog_bar = stage != "train"});
  return loss;
}

void FileModel::predict_step(const Batch& batch, Context& ctx) {
  std::vector<at::Tensor> outputs = outputs_for(batch);
  if (options_.loss == Loss::output && outputs.size() > 1) outputs.erase(outputs.begin());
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
