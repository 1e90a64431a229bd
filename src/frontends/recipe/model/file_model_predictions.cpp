#include "base/core/text.h"
#include "frontends/recipe/model/file_model.h"

namespace fulmen::detail {

bool FileModel::needs_only(std::size_t count) const {
  if (program_ == nullptr) return false;
  const ProgramRunner& runner = program_->evaluation_runner();
  const std::vector<bool> needs_more = runner.outputs_needing_more_than(count);
  const std::vector<bool> is_scalar = runner.scalar_outputs();
  for (std::size_t i = 0; i < needs_more.size(); ++i) {
    if (needs_more[i] && !is_scalar[i]) return false;
  }
  return std::ranges::count(is_scalar, false) > 0;
}

bool FileModel::predicts_from(std::size_t count) const {
  return needs_only(count) && program_->evaluation_runner().input_check().can_complete(count);
}

std::vector<at::Tensor> FileModel::stand_ins_after(std::vector<at::Tensor> given) const {
  if (program_ == nullptr || options_.loss.value_or(Loss::output) != Loss::output) return {};
  const std::vector<ExportedModule::Input> wanted = inputs();
  const auto count = static_cast<std::ptrdiff_t>(given.size());
  if (given.size() >= wanted.size()) return {};
  if (!predicts_from(given.size())) {
    throw Error(
        "the model takes ", std::quoted(wanted[given.size()].name),
        " too, and needs it for more than a loss, or gives nothing else; pass it as a further input, or have "
        "the model return its prediction beside its loss");
  }
  const InputCheck& check = program_->evaluation_runner().input_check();
  while (given.size() < wanted.size())
    given.push_back(
        torch::zeros(check.next_shape(given), given.front().options().dtype(wanted[given.size()].type)));
  return {given.begin() + count, given.end()};
}

std::vector<at::Tensor> FileModel::predictions_in(ProgramRunner::Results results, std::int64_t samples,
                                                  Mode& known) const {
  if (options_.loss == Loss::output) results = {.outputs = known.own_loss.predictions(results)};
  std::vector<at::Tensor> outputs = known.roles.rows(results, samples);
  if (schema_.scales) outputs = restored(std::move(outputs), schema_.scales->targets);
  std::erase_if(outputs, [](const at::Tensor& output) { return !output.defined(); });
  return outputs;
}

void FileModel::predict_step(const Batch& batch, Context& ctx) {
  expect_no_pitfalls(/*trains=*/at::GradMode::is_enabled());
  Batch whole = batch;
  std::ranges::copy(stand_ins_after(batch.inputs), std::back_inserter(whole.inputs));
  const std::int64_t samples = rows_in(batch.inputs.front());
  for (std::size_t i = 0; const at::Tensor& output : predictions_in(results_for(whole), samples, mode())) {
    // The command joins the batches' rows. A solver takes each output as it is.
    if (use_ != Use::solver && (output.dim() == 0 || output.size(0) != samples)) {
      throw Error("the model gives ", tensor_text(output),
                  ", and predict needs a row for each sample; export the model without that output");
    }
    ctx.collect(i == 0 ? "output" : concat("output_", i), output);
    ++i;
  }
}

Predictor FileModel::predictor(const Batch& example, Context& ctx) {
  // TorchScript may do anything, and a device has its own threads.
  if ((program_ == nullptr && !schema_.mlp) || !ctx.device().is_cpu() ||
      ctx.options().gradients_in_evaluation)
    return {};
  expect_no_pitfalls(/*trains=*/false);
  const auto inputs_of = [this, &ctx, wanted = inputs()](const Batch& batch) {
    std::vector<at::Tensor> inputs = prepared(batch, wanted).inputs;
    ctx.to_device(inputs, {.keep_type = true});
    return inputs;
  };
  std::vector<at::Tensor> whole = inputs_of(example);
  const std::vector<at::Tensor> stand_ins = stand_ins_after(whole);
  std::ranges::copy(stand_ins, std::back_inserter(whole));
  ProgramRunner::Inference inference;
  if (program_ != nullptr) {
    inference = program_->runner().inference_for(whole);
  } else {
    inference = [run = dynamic_cast<const Mlp&>(*net_).inference()](const std::vector<at::Tensor>& inputs) {
      return ProgramRunner::Results{.outputs = run(inputs)};
    };
  }
  if (!inference) return {};
  return [this, inputs_of, stand_ins, inference, known = mode()](const Batch& batch) mutable {
    std::vector<at::Tensor> inputs = inputs_of(batch);
    std::ranges::copy(stand_ins, std::back_inserter(inputs));
    return predictions_in(inference(inputs), rows_in(inputs.front()), known);
  };
}

}  // namespace fulmen::detail
