#include "frontends/recipe/model/output_roles.h"

namespace fulmen::detail {

// A `squeeze()` in the model takes the batch's dimension from a last batch of one sample.
bool OutputRoles::is_scalar(const ProgramRunner::Results& results, std::size_t index, std::int64_t samples) {
  const at::Tensor& output = results.outputs[index];
  if (!output.defined()) return false;
  if (output.dim() > 0 && samples > 1) with_rows_.insert(index);
  if (output.dim() > 0 || with_rows_.contains(index) || results.outputs.size() == 1) return false;
  const bool is_any_other = std::ranges::any_of(
      results.outputs, [](const at::Tensor& other) { return other.defined() && other.dim() > 0; });
  return samples > 1 || !with_rows_.empty() || is_any_other || index > 0;
}

std::vector<at::Tensor> OutputRoles::rows(const ProgramRunner::Results& results, std::int64_t samples) {
  std::vector<at::Tensor> found;
  for (std::size_t i = 0; i < results.outputs.size(); ++i) {
    if (is_scalar(results, i, samples)) continue;
    const at::Tensor& output = results.outputs[i];
    const bool is_squeezed = samples == 1 && output.defined() && (output.dim() == 0 || output.size(0) != 1);
    found.push_back(is_squeezed ? output.unsqueeze(0) : output);
  }
  return found.empty() ? results.outputs : found;
}

std::vector<std::pair<std::string, at::Tensor>> OutputRoles::named_scalars(
    const ProgramRunner::Results& results, std::int64_t samples) {
  std::vector<std::pair<std::string, at::Tensor>> found;
  for (std::size_t i = 0; i < std::min(results.keys.size(), results.outputs.size()); ++i) {
    if (!results.keys[i].empty() && is_scalar(results, i, samples) && !results.outputs[i].is_complex())
      found.emplace_back(results.keys[i], results.outputs[i].detach());
  }
  return found;
}

}  // namespace fulmen::detail
