#include "frontends/recipe/model/standardization.h"

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

/// `by_channel`, on the device of `values` and in a shape that broadcasts over them.
at::Tensor along_channels(const at::Tensor& by_channel, const at::Tensor& values, bool repeats) {
  at::Tensor moved = by_channel.to(at::TensorOptions(values.device()), /*non_blocking=*/true);
  if (by_channel.numel() == 1) return values.dim() == 0 ? moved.squeeze() : moved;
  if (repeats && values.dim() >= 2) moved = moved.repeat(values.size(1) / by_channel.numel());
  if (values.dim() < 2 || values.size(1) != moved.numel()) {
    throw Error("model.standardize has measured ", by_channel.numel(), " columns or channels, and now meets ",
                tensor_text(values), "; give it the shape of the training data");
  }
  std::vector<std::int64_t> shape(static_cast<std::size_t>(values.dim() - 1), 1);
  shape.front() = -1;
  return moved.view(shape);
}

at::Tensor deviation_of(const ScaleMeter& meter) {
  const at::Tensor count = meter.count.clamp_min(1);
  return ((meter.squares / count) - (meter.sum / count).square()).clamp_min(0).sqrt();
}

}  // namespace

at::Tensor Scale::standardized(const at::Tensor& values) const {
  if (!mean.defined()) return values;
  return (values.to(mean.scalar_type()) - along_channels(mean, values, repeats)) /
         along_channels(deviation, values, repeats);
}

at::Tensor Scale::restored(const at::Tensor& output) const {
  if (!mean.defined()) return output;
  return (output.to(mean.scalar_type()) * along_channels(deviation, output, repeats)) +
         along_channels(mean, output, repeats);
}

void ScaleMeter::add(const at::Tensor& batch) {
  if (batch.is_complex()) throw Error("model.standardize cannot take ", tensor_text(batch), "; leave it out");
  if (batch.numel() == 0) return;
  const at::Tensor all = batch.to(at::kCPU, at::kDouble);
  const at::Tensor rows = all.dim() < 2 ? all.reshape({1, -1}) : all.transpose(0, 1).flatten(1);
  if (!origin.defined()) {
    origin = std::get<0>(rows.nanmedian(1)).nan_to_num(0, 0, 0);
    count = sum = squares = torch::zeros_like(origin);
  }
  const at::Tensor distances = rows - origin.unsqueeze(1);
  count = count + rows.isnan().logical_not().sum(1);
  sum = sum + distances.nansum(1);
  squares = squares + distances.square().nansum(1);
}

void ScaleMeter::add(const ScaleMeter& other) {
  if (!origin.defined() || !other.origin.defined()) {
    if (!origin.defined()) *this = other;
    return;
  }
  const at::Tensor shift = other.origin - origin;
  count = count + other.count;
  squares = squares + other.squares + (shift * ((2 * other.sum) + (other.count * shift)));
  sum = sum + other.sum + (other.count * shift);
}

Scale ScaleMeter::scale() const {
  if (!origin.defined()) return {};
  const at::Tensor deviation = deviation_of(*this);
  return {origin + (sum / count.clamp_min(1)), deviation.masked_fill(deviation == 0, 1)};
}

std::int64_t ScaleMeter::constant_channels() const {
  return origin.defined() ? deviation_of(*this).eq(0).sum().item<std::int64_t>() : 0;
}

void StandardizationMeter::add(const c::Batch& batch, const std::vector<bool>& scales_input,
                               bool scales_targets) {
  inputs.resize(scales_input.size());
  targets.resize(scales_targets ? batch.targets.size() : 0);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (scales_input[i]) inputs[i].add(batch.inputs.at(i));
  }
  for (std::size_t i = 0; i < targets.size(); ++i) targets[i].add(batch.targets[i]);
}

void StandardizationMeter::add(const StandardizationMeter& other) {
  inputs.resize(other.inputs.size());
  targets.resize(other.targets.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i].add(other.inputs[i]);
  for (std::size_t i = 0; i < targets.size(); ++i) targets[i].add(other.targets[i]);
}

Standardization StandardizationMeter::result() const {
  Standardization measured;
  std::ranges::transform(inputs, std::back_inserter(measured.inputs), &ScaleMeter::scale);
  std::ranges::transform(targets, std::back_inserter(measured.targets), &ScaleMeter::scale);
  return measured;
}

std::vector<at::Tensor> standardized(std::vector<at::Tensor> tensors, const std::vector<Scale>& scales) {
  for (std::size_t i = 0; i < std::min(tensors.size(), scales.size()); ++i)
    tensors[i] = scales[i].standardized(tensors[i]);
  return tensors;
}

std::vector<at::Tensor> restored(std::vector<at::Tensor> outputs, const std::vector<Scale>& scales) {
  for (std::size_t i = 0; i < std::min(outputs.size(), scales.size()); ++i)
    outputs[i] = scales[i].restored(outputs[i]);
  return outputs;
}

}  // namespace fulmen::detail
