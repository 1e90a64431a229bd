#include "frontends/recipe/model/rollout.h"

#include "base/core/conversion.h"
#include "base/core/text.h"

namespace fulmen::detail {

at::Tensor Rollout::run(const std::vector<at::Tensor>& inputs,
                        const std::function<at::Tensor(const at::Tensor&)>& model) const {
  const std::int64_t channels = input_channels();
  at::Tensor window = inputs.front();
  const at::Tensor is_missing = window.narrow(1, (past - 1) * channels, channels).isnan();
  std::vector<std::int64_t> shape = window.sizes().vec();
  shape[1] = future * target_channels;

  std::vector<at::Tensor> outputs;
  while (true) {
    const at::Tensor output = model(for_model(window));
    if (!output.defined() || !same_but_for_ones(output.sizes(), shape)) {
      throw Error("the model gives ", tensor_text(output), ", and data.window asks for the shape ",
                  at::IntArrayRef(shape),
                  ": a channel for each future step of each target; change the one or the other");
    }
    const std::int64_t done = std::ssize(outputs) * future;
    outputs.push_back(output.reshape(shape));
    if (std::ssize(outputs) == steps) return torch::cat(outputs, 1);

    std::vector<at::Tensor> next = {window};
    for (std::int64_t step = 0; step < future; ++step) {
      for (std::int64_t channel = 0; const std::int64_t source : sources) {
        const at::Tensor values = source < 0 ? inputs.at(1).narrow(1, ((done + step) * channels) + channel, 1)
                                             : outputs.back()
                                                   .narrow(1, (step * target_channels) + source, 1)
                                                   .masked_fill(is_missing.narrow(1, channel, 1), NAN);
        next.push_back(values.to(window.scalar_type()));
        ++channel;
      }
    }
    window = torch::cat(next, 1).narrow(1, future * channels, past * channels).contiguous();
  }
}

c::Batch Rollout::single_steps_of(const c::Batch& batch) const {
  const auto steps_in = [](const at::Tensor& windows, std::int64_t channels) {
    return windows.unflatten(1, {-1, channels}).flatten(0, 1);
  };
  if (batch.targets.empty())
    return {.inputs = {steps_in(batch.inputs.front(), input_channels())}, .targets = {}};
  const at::Tensor targets = steps_in(batch.targets.front(), target_channels);
  const at::Tensor forcing =
      needs_forcing() ? steps_in(batch.inputs.at(1), input_channels()).clone() : at::Tensor();
  // A variable that is a target too has its later steps in there. A NaN counts for nothing.
  std::vector<at::Tensor> later;
  for (std::int64_t channel = 0; const std::int64_t source : sources) {
    later.push_back(source >= 0 ? targets.select(1, source) : torch::full_like(targets.select(1, 0), NAN));
    if (forcing.defined() && source >= 0) forcing.select(1, channel).fill_(NAN);
    ++channel;
  }
  std::vector<at::Tensor> inputs = {steps_in(batch.inputs.front(), input_channels()), torch::stack(later, 1)};
  if (forcing.defined()) inputs.push_back(forcing);
  return {.inputs = {torch::cat(inputs)}, .targets = {targets}};
}

Standardization Rollout::for_windows(Standardization scales) const {
  Scale input = scales.inputs.at(0);
  input.repeats = true;
  scales.inputs = {input, input};
  for (Scale& target : scales.targets) {
    target.repeats = true;
    for (std::int64_t channel = 0; channel < input_channels(); ++channel) {
      if (sources[channel] < 0) continue;
      target.mean[sources[channel]] = input.mean[channel];
      target.deviation[sources[channel]] = input.deviation[channel];
    }
  }
  return scales;
}

}  // namespace fulmen::detail
