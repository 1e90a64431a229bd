#include "distributed/parallel/batch_norm_of_ranks.h"

#include <torch/autograd.h>
#include <torch/types.h>
#include <torch/utils.h>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// What the ranks need to meet for one call of a layer, in its backward pass too.
struct Meeting : torch::CustomClassHolder {
  Meeting(const RunningStep& running, std::string called) : step(running), name(std::move(called)) {}

  const RunningStep& step;
  std::string name;
  /// False for a stand-in batch.
  bool counts = step.batch_size() > 0;
  /// The values of each channel, on all ranks together.
  double values = 0;

  /// In float64, and without what a stand-in batch has.
  at::Tensor sum(const at::Tensor& own) const {
    const at::Tensor all =
        counts ? own.detach().to(at::kDouble, false, /*copy=*/true) : torch::zeros_like(own, at::kDouble);
    Group& group = step.group_for(name);
    group.exchange(name + ", backward");
    group.all_reduce(all, Reduce::sum);
    return all.to(own.scalar_type());
  }
};

void keep(AutogradContext* node, const c10::intrusive_ptr<Meeting>& meeting) {
  node->saved_data["meeting"] = c10::IValue::make_capsule(meeting);
}

c10::intrusive_ptr<Meeting> meeting_of(AutogradContext* node) {
  return c10::static_intrusive_pointer_cast<Meeting>(node->saved_data["meeting"].toCapsule());
}

/// A sum over ranks, whose gradient is the sum of their gradients.
struct SumOverRanks : torch::autograd::Function<SumOverRanks> {
  static at::Tensor forward(AutogradContext* node, const at::Tensor& own,
                            const c10::intrusive_ptr<Meeting>& meeting) {
    keep(node, meeting);
    return meeting->sum(own);
  }

  static variable_list backward(AutogradContext* node, const variable_list& gradients) {
    const auto meeting = meeting_of(node);
    return {apply(gradients.front(), meeting) * (meeting->counts ? 1 : 0), at::Tensor()};
  }
};

/// The gradients of the input, the weight and the bias, from operators that have derivatives of their own.
variable_list differentiable_gradients(const at::Tensor& gradient, const at::Tensor& input,
                                       const at::Tensor& weight, double eps,
                                       const c10::intrusive_ptr<Meeting>& meeting) {
  const auto channels_last = [&](const at::Tensor& all) { return all.movedim(1, -1).to(weight.dtype()); };
  const auto sum = [&](const at::Tensor& all) { return all.reshape({-1, input.size(1)}).sum(0); };
  const auto mean = [&](const at::Tensor& all) {
    return SumOverRanks::apply(sum(all), meeting) / meeting->values;
  };
  const at::Tensor x = channels_last(input);
  const at::Tensor dy = channels_last(gradient);
  const at::Tensor centred = x - mean(x);
  const at::Tensor scale = (mean(centred.square()) + eps).rsqrt();
  const at::Tensor normal = centred * scale;
  const at::Tensor shift = mean(dy);
  const at::Tensor dx = weight * scale * (dy - shift - (normal * mean(dy * normal)));
  return {dx.movedim(-1, 1).to(input.dtype()), sum(dy * normal), sum(dy)};
}

/// Normalizes with statistics that are given, and that the backward pass knows to depend on all ranks'
/// inputs.
struct Normalize : torch::autograd::Function<Normalize> {
  static at::Tensor forward(AutogradContext* node, const at::Tensor& input, const at::Tensor& weight,
                            const at::Tensor& bias, const at::Tensor& mean, const at::Tensor& variance,
                            double eps, const c10::intrusive_ptr<Meeting>& meeting) {
    node->save_for_backward({input, weight, mean, variance});
    node->saved_data["eps"] = eps;
    keep(node, meeting);
    if (input.numel() == 0) return input.clone();
    return std::get<0>(at::native_batch_norm(input, weight, bias, mean, variance, false, 0, eps));
  }

  static variable_list backward(AutogradContext* node, const variable_list& given) {
    const variable_list saved = node->get_saved_variables();
    const auto meeting = meeting_of(node);
    const double eps = node->saved_data["eps"].toDouble();
    // The loss of a batch that is left out may be NaN.
    const at::Tensor dy = meeting->step.loss_weight() > 0 ? given[0] : given[0].nan_to_num(0, 0, 0);
    variable_list gradients = at::GradMode::is_enabled()
                                  ? differentiable_gradients(dy, saved[0], saved[1], eps, meeting)
                                  : quick_gradients(dy, saved, eps, *meeting, node->needs_input_grad(0));
    if (!meeting->counts && gradients[0].defined()) gradients[0] = gradients[0] * 0;
    gradients.resize(7);
    return gradients;
  }

  /// The same with batch norm's own kernels.
  static variable_list quick_gradients(const at::Tensor& dy, const variable_list& saved, double eps,
                                       const Meeting& meeting, bool of_input) {
    const auto [x, weight, mean, variance] = std::tie(saved[0], saved[1], saved[2], saved[3]);
    variable_list own = {dy, torch::zeros_like(weight), torch::zeros_like(weight)};
    if (x.numel() > 0) {
      std::tie(own[0], own[1], own[2]) = at::native_batch_norm_backward(
          dy, x, weight, mean, variance, mean, (variance + eps).rsqrt(), false, eps, {of_input, true, true});
    }
    if (!of_input) return {{}, own[1], own[2]};
    // So far, the statistics have counted as constants. The rest is linear in the normalized input.
    const at::Tensor rest =
        meeting.sum(torch::stack({own[1], own[2]})) * (weight * (variance + eps).rsqrt() / -meeting.values);
    if (x.numel() > 0) {
      own[0] += std::get<0>(at::native_batch_norm(x, rest[0], rest[1], mean, variance, false, 0, eps));
    }
    return own;
  }
};

/// Whether a call that has no state of the model's is an instance norm in disguise, as in AdaIN: its one
/// "sample" has all samples' channels, and its weight is computed from them.
bool has_samples_as_channels(const at::Tensor& input, const at::Tensor& weight, std::int64_t samples) {
  if (input.size(0) != 1 || input.size(1) % samples != 0) return false;
  return weight.defined() ? weight.grad_fn() != nullptr : samples > 1;
}

/// The sums of each channel's values and of their squares. They are in float64, as the variance is a
/// difference of the two.
at::Tensor moments_of(const at::Tensor& input, at::ScalarType type, double values) {
  if (values == 0) return torch::zeros({2, input.size(1)}, input.options().dtype(at::kDouble));
  const auto [mean, variance] = at::batch_norm_update_stats(input.to(type), {}, {}, 0);
  const at::Tensor wide = mean.to(at::kDouble);
  return torch::stack({wide, wide.square() + variance}) * values;
}

}  // namespace

std::optional<at::Tensor> batch_norm_of_ranks(const at::Tensor& input, const BatchNormState& state,
                                              double momentum, double eps) {
  const auto fits = [&](const at::Tensor& part) { return !part.defined() || part.numel() == input.size(1); };
  if (input.dim() < 2 || input.size(1) == 0 || !input.is_floating_point() || !fits(state.weight) ||
      !fits(state.bias) || !fits(state.running_mean) || !fits(state.running_var)) {
    return std::nullopt;  // LibTorch has the messages.
  }
  const RunningStep& step = *running_step;
  std::string owner = step.name_of(state.weight);
  if (owner.empty()) owner = step.name_of(state.running_mean);
  const auto meeting = c10::make_intrusive<Meeting>(
      step, concat("batch norm over all ranks (", owner, owner.empty() ? "" : "; ",
                   step.syncs_every_batch_norm ? "sync_batchnorm = false turns it off)" : "SyncBatchNorm)"));

  Group& group = step.group_for(meeting->name);
  const std::int64_t values = meeting->counts ? input.numel() / input.size(1) : 0;
  const bool folded =
      meeting->counts && owner.empty() && has_samples_as_channels(input, state.weight, step.batch_size());
  const auto [sums, same_channels] = group.exchange(
      meeting->name,
      {.claim = std::to_string(input.size(1)), .numbers = {static_cast<double>(values), folded ? 1. : 0.}});
  if (sums[1] > 0 || sums[0] == 0) return std::nullopt;
  if (!same_channels)
    throw Error(meeting->name, " has other channels on another rank than ", tensor_text(input));
  if (sums[0] == 1) {
    throw Error("batch norm needs more than one value for each channel, and the ranks together have only ",
                tensor_text(input), "; set drop_last");
  }
  meeting->values = sums[0];

  const at::ScalarType type = at::promote_types(input.scalar_type(), at::kFloat);
  const at::Tensor moments = moments_of(input.detach(), type, static_cast<double>(values));
  group.all_reduce(moments, Reduce::sum);
  const at::Tensor mean = moments[0] / sums[0];
  const at::Tensor variance = ((moments[1] / sums[0]) - mean.square()).clamp_min(0);
  for (const auto& [running, latest] : {std::pair(state.running_mean, mean),
                                        std::pair(state.running_var, variance * (sums[0] / (sums[0] - 1)))}) {
    // As in LibTorch's kernel, autograd does not hear of this.
    if (running.defined())
      running.variable_data().copy_(running.detach().to(at::kDouble).lerp(latest, momentum));
  }
  const auto or_filled = [&](const at::Tensor& given, double value) {
    return given.defined() ? given.to(type) : torch::full_like(mean, value, type);
  };
  return Normalize::apply(input, or_filled(state.weight, 1), or_filled(state.bias, 0), mean.to(type),
                          variance.to(type), eps, meeting);
}

}  // namespace fulmen::detail
