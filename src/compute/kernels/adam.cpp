// Adam's step in the widest vectors, where LibTorch's fused one has AVX2, and with one division in place of
// two.
#include <cmath>

#include "compute/kernels/routes.h"

namespace fulmen::detail {
namespace {

template <bool decoupled>
bool adam_step(at::TensorList weights, at::TensorList gradients, at::TensorList means, at::TensorList squares,
               at::TensorList /*greatest_squares*/, at::TensorList steps, double lr, double beta1,
               double beta2, double weight_decay, double eps, bool amsgrad, bool maximize,
               const std::optional<at::Tensor>& scale, const std::optional<at::Tensor>& found_inf) {
  if (amsgrad || maximize || scale || found_inf) return false;
  for (const at::TensorList list : {weights, gradients, means, squares}) {
    const auto fits = [](const at::Tensor& tensor, const at::Tensor& weight) {
      // An empty shard must not change how the others are rounded.
      return tensor.scalar_type() == at::kFloat && tensor.numel() == weight.numel() &&
             tensor.is_non_overlapping_and_dense();
    };
    if (!std::ranges::equal(list, weights, fits)) return false;
  }
  if (steps.size() != weights.size() || !std::ranges::all_of(steps, has_floats)) return false;

  const auto single = [](double number) { return static_cast<float>(number); };
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const double count = *floats_of(steps[i]);
    const AdamStep step{.beta1 = single(beta1),
                        .one_less_beta1 = single(1 - beta1),
                        .beta2 = single(beta2),
                        .one_less_beta2 = single(1 - beta2),
                        .eps = single(eps),
                        .coupled_decay = single(decoupled ? 0 : weight_decay),
                        .weight_factor = single(decoupled ? 1 - (lr * weight_decay) : 1),
                        .step_size = single(lr / (1 - std::pow(beta1, count))),
                        .root_factor = single(1 / std::sqrt(1 - std::pow(beta2, count)))};
    auto* const weight = weights[i].data_ptr<float>();
    auto* const mean = means[i].data_ptr<float>();
    auto* const square = squares[i].data_ptr<float>();
    in_parallel(weights[i].numel(), work_of_an_element, [&](std::int64_t first, std::int64_t end) {
      vectorized().adam(end - first, weight + first, mean + first, square + first,
                        floats_of(gradients[i]) + first, step);
    });
  }
  return true;
}

}  // namespace

void route_adam() {
  route<at::_ops::_fused_adam_, adam_step<false>>();
  route<at::_ops::_fused_adamw_, adam_step<true>>();
}

}  // namespace fulmen::detail
