#pragma once

#include <memory>

#include <torch/nn/module.h>

#include <fulmen/core/value.h>
#include <fulmen/devices/accelerator.h>
#include <fulmen/devices/precision.h>

namespace fulmen::detail {

/// One rank's device, dtype and memory format. Its destructor moves the module back to where it was.
class DevicePlacement {
 public:
  DevicePlacement(std::shared_ptr<Accelerator> accelerator, const Devices& devices, int local_rank,
                  bool launched);
  DevicePlacement(const DevicePlacement&) = delete;
  DevicePlacement& operator=(const DevicePlacement&) = delete;
  ~DevicePlacement();

  Accelerator& accelerator() const { return *accelerator_; }
  const at::Device& device() const { return device_; }

  /// Converts the module's tensors in place, so that whatever refers to them stays valid.
  void move_module(torch::nn::Module& module, Precision precision, bool channels_last);
  /// Converts a tensor of a batch in the same way.
  void move_input(at::Tensor& tensor) const;

  /// The CPU's generator, and the device's if it has one.
  std::vector<at::Generator> generators() const;
  /// Their states.
  Value save_generators() const;
  void load_generators(const Value& saved) const;
  void seed_generators(std::uint64_t seed) const;
  void seed_device(std::uint64_t seed) const;

 private:
  at::Tensor converted(const at::Tensor& tensor) const;

  std::shared_ptr<Accelerator> accelerator_;
  at::Device device_;
  std::optional<at::ScalarType> type_;
  bool channels_last_ = false;
  std::vector<std::pair<at::Tensor, at::Device>> moved_;
  /// The module, if all of it has come from one device.
  torch::nn::Module* moved_whole_ = nullptr;
};

}  // namespace fulmen::detail
