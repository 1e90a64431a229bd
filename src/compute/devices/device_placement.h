#pragma once

#include <memory>
#include <unordered_map>

#include <c10/core/DeviceGuard.h>
#include <torch/nn/module.h>

#include <fulmen/core/value.h>
#include <fulmen/trainer/options.h>

#include "base/core/checkpoint.h"
#include "distributed/comm/group.h"

namespace fulmen::detail {

/// One rank's device, dtype and memory format. Its destructor moves the module back to where it was.
class DevicePlacement {
 public:
  /// Collective, for an accelerator whose ranks start together.
  DevicePlacement(const TrainerOptions& options, Group& group, bool launched);
  DevicePlacement(const DevicePlacement&) = delete;
  DevicePlacement& operator=(const DevicePlacement&) = delete;
  ~DevicePlacement();

  Accelerator& accelerator() const { return *accelerator_; }
  const at::Device& device() const { return device_; }
  /// Makes that this thread's current device, for as long as the result lives.
  c10::OptionalDeviceGuard use_device() const;

  /// Converts the module's tensors in place, so that whatever refers to them stays valid.
  void move_module(torch::nn::Module& module, Precision precision, bool channels_last);
  /// `Context::to_device`, for a tensor of the batch that `begin_batch` has announced.
  void move_input(at::Tensor& tensor, bool keeps_type);
  void begin_batch() { unrounded_input_.clear(); }
  /// If that has left a tensor of the batch in float32: which, and why.
  const std::string& unrounded_input() const { return unrounded_input_; }

  /// The CPU's generator, and the device's if it has one.
  std::vector<at::Generator> generators() const;
  /// Their states.
  Value save_generators() const;
  void load_generators(const Value& saved) const;
  void seed_generators(std::uint64_t seed) const;
  void seed_device(std::uint64_t seed) const;
  /// Between these, the generators are those of `Stepper::predict`. The second takes what the first gives.
  Value begin_prediction(std::uint64_t first_seed) const;
  void end_prediction(const Value& of_the_fit, bool advances);

  void save(Checkpoint& state) const;
  void restore(const LoadedCheckpoint& saved);

 private:
  at::Tensor in_type(const at::Tensor& tensor) const;
  at::Tensor in_layout(const at::Tensor& tensor) const;

  std::shared_ptr<Accelerator> accelerator_;
  at::Device device_;
  std::optional<at::ScalarType> type_;
  bool channels_last_ = false;
  std::string unrounded_input_;
  /// Nothing until the first prediction.
  Value prediction_generators_;
  /// The module's tensors, by the other device that they have come from.
  std::unordered_map<at::Device, std::vector<at::Tensor>> moved_;
  /// The module, if all of it has come from one device.
  torch::nn::Module* moved_whole_ = nullptr;
};

}  // namespace fulmen::detail
