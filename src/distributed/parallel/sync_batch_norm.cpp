#include <torch/autograd.h>
#include <torch/utils.h>

#include <fulmen/trainer/sync_batch_norm.h>

#include "base/core/text.h"
#include "distributed/parallel/running_step.h"

namespace fulmen {
namespace {

using detail::RunningStep;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// A sum over ranks, whose gradient is the sum of their gradients.
struct SumOverRanks : torch::autograd::Function<SumOverRanks> {
  static at::Tensor forward(AutogradContext* node, const at::Tensor& own, const RunningStep* step) {
    // On a GPU, backward runs on another thread.
    node->saved_data["step"] = reinterpret_cast<std::int64_t>(step);
    return step->ranks.all_reduce(own);
  }

  static variable_list backward(AutogradContext* node, const variable_list& gradients) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto* step = reinterpret_cast<const RunningStep*>(node->saved_data["step"].toInt());
    // The loss of a batch that is left out may be NaN.
    const at::Tensor own =
        step->loss_weight() > 0 ? gradients.front() : gradients.front().nan_to_num(0, 0, 0);
    return {step->ranks.all_reduce(own), at::Tensor()};
  }
};

}  // namespace

SyncBatchNormImpl::SyncBatchNormImpl(const torch::nn::BatchNormOptions& given) : options(given) {
  const std::int64_t features = options.num_features();
  if (options.affine()) {
    weight = register_parameter("weight", torch::ones({features}));
    bias = register_parameter("bias", torch::zeros({features}));
  }
  if (options.track_running_stats()) {
    running_mean = register_buffer("running_mean", torch::zeros({features}));
    running_var = register_buffer("running_var", torch::ones({features}));
    num_batches_tracked = register_buffer("num_batches_tracked", torch::zeros({}, torch::kLong));
  }
}

at::Tensor SyncBatchNormImpl::forward(const at::Tensor& input) {
  if (input.dim() < 2 || input.size(1) != options.num_features()) {
    throw Error("SyncBatchNorm: the input is ", detail::tensor_text(input), "; its second dimension must be ",
                options.num_features());
  }
  const bool tracking = is_training() && options.track_running_stats();
  if (tracking) num_batches_tracked += 1;
  const double momentum = !tracking || options.momentum() ? options.momentum().value_or(0)
                                                          : 1 / num_batches_tracked.item<double>();
  const RunningStep* step = detail::running_step;
  if (!is_training() || step == nullptr || step->ranks.world_size() == 1) {
    return torch::batch_norm(input, weight, bias, running_mean, running_var,
                             is_training() || !options.track_running_stats(), momentum, options.eps(),
                             /*cudnn_enabled=*/true);
  }

  // Features go last. Sums are in float64, as the variance is a difference of two.
  const at::Tensor moved = input.transpose(1, -1).to(at::promote_types(input.scalar_type(), at::kFloat));
  const at::Tensor rows = moved.reshape({-1, options.num_features()}).to(at::kDouble);
  const at::Tensor own = torch::stack(
      {rows.sum(0), rows.square().sum(0), torch::full({rows.size(1)}, rows.size(0), rows.options())});
  const at::Tensor all = SumOverRanks::apply(step->batch_size() > 0 ? own : own * 0, step);
  const at::Tensor mean = all[0] / all[2];
  const at::Tensor variance = ((all[1] / all[2]) - mean.square()).clamp_min(0);
  if (tracking) {
    const torch::NoGradGuard no_grad;
    running_mean.lerp_(mean.to(running_mean.dtype()), momentum);
    running_var.lerp_((variance * all[2] / (all[2] - 1).clamp_min(1)).to(running_var.dtype()), momentum);
  }
  const at::Tensor normal =
      (moved - mean.to(moved.dtype())) * (variance + options.eps()).rsqrt().to(moved.dtype());
  return (options.affine() ? (normal * weight) + bias : normal).transpose(1, -1).to(input.dtype());
}

}  // namespace fulmen
