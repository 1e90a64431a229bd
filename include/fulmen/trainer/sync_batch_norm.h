#pragma once

#include <torch/nn/module.h>
#include <torch/nn/options/batchnorm.h>
#include <torch/nn/pimpl.h>

namespace fulmen {

/// Batch norm that uses all ranks' samples even if `sync_batchnorm` is off, and that lets a rank have a
/// single sample. It takes inputs of two or more dimensions. It has the parameters and buffers of
/// `torch::nn::BatchNorm2d` and its kin, and is one of those outside `training_step`.
class SyncBatchNormImpl : public torch::nn::Module {
 public:
  /// Takes the options of LibTorch's batch norm.
  explicit SyncBatchNormImpl(const torch::nn::BatchNormOptions& given);

  /// Normalizes each channel, which is the second dimension.
  at::Tensor forward(const at::Tensor& input);

  /// These are as in LibTorch's batch norm.
  torch::nn::BatchNormOptions options;
  at::Tensor weight, bias, running_mean, running_var, num_batches_tracked;
};

TORCH_MODULE(SyncBatchNorm);

}  // namespace fulmen
