#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include <fulmen/core/metrics.h>
#include <fulmen/core/options.h>
#include <fulmen/devices/precision.h>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace fulmen {

/// What a Trainer call is about to ask of a rank's device.
struct DeviceRequest {
  /// The address at which the other ranks reach this machine.
  std::string address = "127.0.0.1";
  /// Collective. Takes a text, and returns every rank's.
  std::function<std::vector<std::string>(const std::string&)> all_gather = [](const std::string& own) {
    return std::vector{own};
  };
  /// The Trainer's option.
  std::optional<bool> allow_tf32 = std::nullopt;
  /// The device, among those that this process can see.
  int index = 0;
  /// The number of ranks on this machine.
  int local_size = 1;
  /// The Trainer's option.
  Precision precision = Precision::fp32;
  /// This rank, among all of the job.
  int rank = 0;
  /// The number of ranks in the job.
  int world_size = 1;
};

/// A kind of device. The defaults ask LibTorch's own device interfaces, so a new kind may need very little.
class Accelerator {
 public:
  /// For LibTorch's devices of that type.
  explicit Accelerator(at::DeviceType type) : type_(type) {}
  virtual ~Accelerator() = default;

  /// That type.
  at::DeviceType type() const { return type_; }

  /// Why it cannot be used here, and what would help. Empty if it can.
  virtual std::optional<std::string> why_unavailable() const;
  /// The devices that this process can see.
  virtual int auto_device_count() const;

  /// Called on every rank as a Trainer call begins. A runtime that must know the job starts here.
  virtual void prepare(const DeviceRequest& /*request*/) {}
  /// Makes the device with that index the current one, and returns it.
  virtual at::Device select_device(int index);
  /// Gives the runtime the settings that training needs. They hold on this thread while the result lives.
  virtual std::shared_ptr<void> enter() { return nullptr; }
  /// Brings a tensor of a batch to the device.
  virtual at::Tensor transfer(const at::Tensor& tensor, const at::Device& device);
  /// Calls the model's `training_step`, or one of its evaluation steps.
  virtual void run_step(const std::function<void()>& step) { step(); }
  /// Called after each training or evaluation step, and again after a training step's last hook: a lazy
  /// device runs what it has recorded.
  virtual void end_of_step(const at::Device& /*device*/) {}

  /// The c10d backend for tensors on the device. With none, they are reduced by way of the CPU.
  virtual c10::intrusive_ptr<c10d::Backend> collective_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                               int rank, int world_size);

  /// What tells the device from all others on all machines, if that is known. Ranks that turn out to share a
  /// device get no collective backend, as NCCL refuses them.
  virtual std::optional<std::string> device_id(const at::Device& /*device*/) { return std::nullopt; }

  /// The generator that dropout on the device draws from, if it is not the CPU's. Checkpoints hold its state.
  virtual std::optional<at::Generator> generator(const at::Device& device);

  /// Whatever it can tell of its memory and load.
  virtual Metrics device_stats(const at::Device& device);

 private:
  at::DeviceType type_;
};

/// "auto", "cpu", "cuda", "mps", "xpu", "tpu" or "hpu", the name under which a loaded backend has registered
/// its device, or an `Accelerator` of your own.
class AcceleratorChoice {
 public:
  /// A name such as "cpu" or "cuda", or an accelerator of your own.
  AcceleratorChoice(const char* name = "auto") : AcceleratorChoice(std::string(name)) {}
  AcceleratorChoice(std::string name);
  template <std::derived_from<Accelerator> Own>
  AcceleratorChoice(std::shared_ptr<Own> own) : name_("custom"), own_(std::move(own)) {}

  /// That name, or "custom".
  const std::string& name() const { return name_; }
  /// Throws if it is unavailable.
  std::shared_ptr<Accelerator> resolve() const;

 private:
  std::string name_;
  std::shared_ptr<Accelerator> own_;
};

/// The devices of each node, with one rank for each: a count (`2`), a list (`{0, 3}`) or `Devices::all()`.
/// On the CPU it is the number of processes. Left unset, it is 1, or what a launcher has started.
class Devices {
 public:
  Devices() = default;
  /// A count of devices, or their numbers.
  template <std::convertible_to<Count> Integer>
  Devices(Integer count) : count_(Count(count)) {}
  Devices(std::initializer_list<int> indices) : Devices(std::vector(indices)) {}
  Devices(std::vector<int> indices) : count_(std::ssize(indices)), indices_(std::move(indices)) {}
  /// All that the machine has.
  static Devices all() { return -1; }

  /// -1 for all.
  std::optional<std::int64_t> count() const { return count_; }
  /// The numbers, if they were listed.
  const std::vector<int>& indices() const { return indices_; }

 private:
  std::optional<std::int64_t> count_;
  std::vector<int> indices_;
};

/// Loads a vendor's library that registers a device type with LibTorch. Call it before making a Trainer.
void load_backend(const std::filesystem::path& library);

}  // namespace fulmen
