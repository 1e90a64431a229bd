#include <torch/types.h>

#include <fulmen/trainer/sync_batch_norm.h>

#include "base/core/text.h"
#include "distributed/parallel/batch_norm_of_ranks.h"

namespace fulmen {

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
  if (is_training() && detail::running_step != nullptr) {
    const detail::BatchNormState state{weight, bias, running_mean, running_var};
    if (auto output = detail::batch_norm_of_ranks(input, state, momentum, options.eps()))
      return *std::move(output);
  }
  return torch::batch_norm(input, weight, bias, running_mean, running_var,
                           is_training() || !options.track_running_stats(), momentum, options.eps(),
                           /*cudnn_enabled=*/true);
}

}  // namespace fulmen
