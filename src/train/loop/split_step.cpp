#include "train/loop/split_step.h"

#include <c10/util/ScopeExit.h>
#include <torch/utils.h>

#include "base/core/random.h"
#include "compute/recompute/side_effects.h"
#include "train/loop/prediction.h"
#include "train/optim/parameters.h"

namespace fulmen::detail {
namespace {

/// `predict_step` within a training batch. Its random numbers depend on the batch's number alone.
Outputs outputs_in_training(Run& run) {
  const auto leave = c10::make_scope_exit([&run, generators = run.placement.save_generators()] {
    run.placement.load_generators(generators);
    run.phase.prediction = nullptr;
    run.phase.differentiates = false;
  });
  run.placement.seed_generators(
      mix({run.progress.seed, hash_of("forward"), static_cast<std::uint64_t>(run.group.rank()),
           static_cast<std::uint64_t>(run.progress.total_batches)}));
  Outputs collected;
  run.phase.prediction = &collected;
  run.phase.differentiates = true;
  ModelAccess::evaluation_step(run.participants.model(), run.context);
  return collected;
}

void expect_repeated(const at::Tensor& again, const at::Tensor& first) {
  const bool is_same =
      again.sizes() == first.sizes() && !((again.detach() - first).norm() > 1e-2 * first.norm()).item<bool>();
  if (is_same) return;
  throw Error(
      "the model gives other outputs in backward than in forward, so the gradient is not theirs; leave the "
      "weights, the modes and the model's own state alone between the two, in hooks too");
}

}  // namespace

void SplitStep::expect_possible(const Run& run) {
  if (!run.participants.model().automatic_optimization)
    throw Error("forward and backward need automatic optimization; use step");
  if (run.optimizers.all().size() > 0 && uses_closure(run.optimizers.all()[0])) {
    throw Error(
        "the optimizer evaluates the loss several times in a step, which backward cannot; choose another, "
        "such as Adam");
  }
}

SplitStep::SplitStep(Run& run, const AnyBatch& given) {
  given.for_each_tensor([](at::Tensor& tensor) { tensor = tensor.detach().clone(); });
  run.transfer(given);
  std::optional<RankBatch> batch = counted_batch(given, run.progress.older_defaults);
  batch->rows.clear();  // The loss's weight cancels out, so nothing depends on which count is the samples'.
  batch_ = *batch;
  bool is_last = false;
  run.loaders.agree_on_batch(batch, is_last);

  const torch::AutoGradMode as_in_a_step(true);
  const PhaseGuard phase(run.phase, Scope::train_batch);
  phase->batch = &*batch;
  phase->batch_idx = run.progress.position.batches;
  run.metrics.open_loss_weight(batch->samples);
  const Value generators = run.placement.save_generators();
  SideEffects effects;
  call_training_step(run, [&] {
    effects.record([&] {
      for (const auto& [name, output] : outputs_in_training(run)) outputs_[name] = output.detach();
    });
  });
  const torch::NoGradGuard no_grad;
  effects.undo();  // It leaves the generators as the step has seeded them.
  run.placement.load_generators(generators);
  run.placement.accelerator().end_of_step(run.placement.device());
}

Outputs SplitStep::outputs() const {
  Outputs copies;
  for (const auto& [name, output] : outputs_) copies[name] = output.clone();
  return batch_.samples > 0 ? copies : Outputs();
}

LossOf SplitStep::loss_for(const Outputs& dy) const {
  return [this, gradients = batch_.samples > 0 ? fitted_to(outputs_, dy) : Outputs()](Run& run) {
    const RankBatch& batch = *run.phase.batch;
    at::Tensor sum;
    for (const auto& [name, output] : outputs_in_training(run)) {
      // A rank without samples only answers the others' collectives, forwards and backwards.
      if (!output.requires_grad() || (batch.samples > 0 && !gradients.contains(name))) continue;
      if (batch.samples > 0) expect_repeated(output, outputs_.at(name));
      const at::Tensor terms = batch.samples > 0 ? output * gradients.at(name).conj() : output * 0;
      const at::Tensor term =
          at::real(terms).sum(c10::promoteTypes(c10::toRealValueType(terms.scalar_type()), at::kFloat));
      sum = sum.defined() ? sum + term : term;
    }
    if (!sum.defined())
      throw Error("no output that has a gradient depends on a weight; predict_step must keep its graph");
    // The step takes the mean over the ranks, by their samples, and this makes that a sum.
    const auto all = static_cast<double>(batch.total_samples.value_or(batch.samples));
    return (sum - sum.detach()) * (all / static_cast<double>(std::max<std::int64_t>(batch.samples, 1)));
  };
}

}  // namespace fulmen::detail
