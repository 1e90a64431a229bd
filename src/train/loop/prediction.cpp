#include "train/loop/prediction.h"

#include <numbers>

#include <c10/util/ScopeExit.h>
#include <torch/autograd.h>
#include <torch/utils.h>

#include "base/core/binary.h"
#include "base/core/conversion.h"
#include "base/core/random.h"
#include "base/core/text.h"
#include "train/loop/eval_loop.h"

namespace fulmen::detail {
namespace {

using Tensors = std::vector<at::Tensor>;

Outputs run_predict_step(Run& run, const AnyBatch& batch, Prediction kind, bool differentiates) {
  // The step is part of the seed, so that a rank that a resume has added repeats no earlier rank's numbers.
  const Value generators = run.placement.begin_prediction(
      mix({run.progress.seed, hash_of("predict"), static_cast<std::uint64_t>(run.group.rank()),
           static_cast<std::uint64_t>(run.progress.global_step)}));
  const auto leave = c10::make_scope_exit([&, activity = run.activity] {
    run.placement.end_prediction(generators, /*advances=*/kind == Prediction::real);
    run.activity = activity;
  });

  Outputs collected;
  const RankBatch own = counted_batch(batch, run.progress.older_defaults);
  const torch::AutoGradMode mode(differentiates);
  const PhaseGuard phase(run.phase, Scope::eval_batch);
  phase->batch = &own;
  phase->evaluating = true;
  phase->prediction = &collected;
  phase->differentiates = differentiates;
  enter_evaluation_mode(run);
  run.transfer(batch);
  evaluation_step(run, "predict_step");
  run.placement.accelerator().end_of_step(run.placement.device());
  return collected;
}

std::string full_name(const Outputs& outputs, const std::string& name) {
  if (!name.empty()) return name;
  return outputs.size() == 1 ? outputs.begin()->first : "output";
}

/// A prediction whose graph reaches back to the batch as it was given.
class RecordedPrediction {
 public:
  RecordedPrediction(Run& run, const AnyBatch& batch) {
    const torch::AutoGradMode with_gradients(true);
    batch.for_each_tensor([&](at::Tensor& tensor) {
      inputs_.push_back(tensor.detach().requires_grad_(is_fractional(tensor)));
      tensor = inputs_.back().clone();  // The model may write to it.
    });
    outputs_ = run_predict_step(run, batch, Prediction::trial, /*differentiates=*/true);
  }

  const Outputs& outputs() const { return outputs_; }

  /// One for each tensor of the batch. It is undefined where there is no path to that.
  Tensors gradients(const Outputs& dy) const {
    Tensors roots;
    Tensors seeds;
    for (const auto& [name, seed] : dy) {
      if (!outputs_.at(name).requires_grad()) {
        if (!seed.any().item<bool>()) continue;
        throw Error("the model's ", std::quoted(printable(name)),
                    " has no derivative in evaluation; do not detach it, and give torch.autograd.grad "
                    "create_graph=True");
      }
      roots.push_back(outputs_.at(name));
      seeds.push_back(seed);
    }
    Tensors wanted = inputs_;
    std::erase_if(wanted, [](const at::Tensor& input) { return !input.requires_grad(); });
    Tensors all(inputs_.size());
    if (roots.empty() || wanted.empty()) return all;
    const Tensors found = torch::autograd::grad(roots, wanted, seeds, /*retain_graph=*/true,
                                                /*create_graph=*/false, /*allow_unused=*/true);
    for (std::size_t i = 0, next = 0; i < all.size(); ++i) {
      if (inputs_[i].requires_grad()) all[i] = found[next++];
    }
    return all;
  }

 private:
  Tensors inputs_;
  Outputs outputs_;
};

/// A gradient is a sum over all samples' outputs, which is each sample's own only if the samples are apart.
/// Then a factor for each sample carries over from the outputs to the gradient: `scaled` is that with the
/// `factors`.
void expect_separate_samples(const at::Tensor& plain, const at::Tensor& scaled, const at::Tensor& factors,
                             Precision precision) {
  const at::Tensor rows = plain.reshape({plain.size(0), -1});
  const at::Tensor difference = (scaled.reshape_as(rows) / factors.to(rows.options())) - rows;
  // The factors are powers of 2, so only float16's range or a device's order of sums can change a bit.
  const double tolerance = plain.is_cpu() && precision != Precision::fp16_mixed ? 1e-5 : 1e-2;
  if (!(difference.norm(2, 0) > tolerance * rows.norm(2, 0)).any().item<bool>()) return;
  throw Error(
      "one sample's output depends on another's input, so a sample has no Jacobian of its own; use "
      "input_gradient");
}

}  // namespace

EvaluationScope::EvaluationScope(Run& run) : run_(run) {
  run.weight_swap.swap_in();
  run.model_state.begin_evaluation();
}

EvaluationScope::~EvaluationScope() {
  run_.weight_swap.swap_out();
  run_.model_state.end_evaluation();
}

Outputs predict_batch(Run& run, const AnyBatch& batch, Prediction kind) {
  return run_predict_step(run, batch, kind, /*differentiates=*/false);
}

Outputs fitted_to(const Outputs& outputs, const Outputs& dy) {
  if (dy.empty()) throw Error("there is no gradient of an output; give at least one");
  Outputs fitted;
  for (const auto& [name, given] : dy) {
    const std::string own = full_name(outputs, name);
    const at::Tensor& output = outputs.at(own);
    if (!given.defined() || !same_but_for_ones(given.sizes(), output.sizes())) {
      throw Error("the model gives ", tensor_text(output), " as ", std::quoted(printable(own)),
                  ", and its gradient is ", tensor_text(given), "; give it that shape");
    }
    fitted[own] = given.detach().reshape(output.sizes()).to(output.device(), output.scalar_type());
  }
  return fitted;
}

Tensors input_gradients(Run& run, const AnyBatch& batch, const Outputs& dy) {
  const RecordedPrediction prediction(run, batch);
  return prediction.gradients(fitted_to(prediction.outputs(), dy));
}

Tensors input_jacobians(Run& run, const AnyBatch& batch, const std::string& output) {
  const RecordedPrediction prediction(run, batch);
  const std::string name = full_name(prediction.outputs(), output);
  const at::Tensor& values = prediction.outputs().at(name);
  if (values.numel() == 0) throw Error("the output is ", tensor_text(values), "; give the model samples");
  const std::int64_t samples = values.size(0);
  const std::int64_t width = values.numel() / samples;
  const auto gradients_for = [&](const at::Tensor& rows) {
    return prediction.gradients({{name, rows.to(values.options()).view(values.sizes())}});
  };

  // The golden ratio spreads eight powers of 2 over the samples, without a period and without a generator.
  const at::Tensor factors =
      ((torch::arange(samples, at::kDouble) * std::numbers::phi).frac().mul(8).floor() - 2)
          .exp2()
          .unsqueeze(1);
  Tensors jacobians;
  for (std::int64_t column = 0; column < width; ++column) {
    const at::Tensor unit = torch::zeros({samples, width}, at::kDouble);
    unit.select(1, column).fill_(1);
    const Tensors plain = gradients_for(unit);
    const Tensors scaled = samples > 1 ? gradients_for(unit * factors) : plain;
    jacobians.resize(plain.size());
    for (std::size_t i = 0; i < plain.size(); ++i) {
      if (!plain[i].defined() || plain[i].dim() == 0 || plain[i].size(0) != samples) continue;
      if (samples > 1) expect_separate_samples(plain[i], scaled[i], factors, run.options.precision);
      std::vector<std::int64_t> shape = plain[i].sizes().vec();
      shape.insert(shape.begin() + 1, width);
      if (column == 0) jacobians[i] = plain[i].new_empty(shape);
      jacobians[i].select(1, column).copy_(plain[i]);
    }
  }
  for (at::Tensor& jacobian : jacobians) {
    if (jacobian.defined())
      jacobian = values.dim() == 1 ? jacobian.squeeze(1) : jacobian.unflatten(1, values.sizes().slice(1));
  }
  return jacobians;
}

}  // namespace fulmen::detail
