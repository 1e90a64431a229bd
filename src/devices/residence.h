#pragma once

#include <memory>

#include <torch/nn/module.h>

#include <fulmen/core/value.h>
#include <fulmen/devices/accelerator.h>
#include <fulmen/devices/precision.h>

namespace fulmen::detail {

/// Where one rank computes, and in which form. A module that it has moved goes back when it ends.
class Residence {
 public:
  Residence(std::shared_ptr<Accelerator> accelerator, const Devices& devices, int local_rank, bool launched);
  Residence(const Residence&) = delete;
  Residence& operator=(const Residence&) = delete;
  ~Residence();

  Accelerator& accelerator() const { return *accelerator_; }
  const at::Device& device() const { return device_; }

  /// Converts the module's tensors in place, so that whatever refers to them stays valid.
  void move_in(torch::nn::Module& module, Precision precision, bool channels_last);
  /// Converts a tensor of a batch in the same way.
  void bring(at::Tensor& tensor) const;

  /// The states of the CPU's generator and the device's.
  Value save_generators() const;
  void load_generators(const Value& saved) const;
  void seed_generators(std::uint64_t seed) const;
  void seed_device(std::uint64_t seed) const;

 private:
  at::Tensor in_form(const at::Tensor& tensor) const;

  std::shared_ptr<Accelerator> accelerator_;
  at::Device device_;
  std::optional<at::ScalarType> type_;
  bool channels_last_ = false;
  std::vector<std::pair<at::Tensor, at::Device>> moved_;
};

}  // namespace fulmen::detail
