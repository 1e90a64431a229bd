#include "compute/devices/device_placement.h"

#include <unordered_set>

#include <ATen/CPUGeneratorImpl.h>
#include <torch/utils.h>

#include "base/core/messages.h"
#include "base/core/random.h"
#include "compute/devices/numerics.h"

namespace fulmen::detail {
namespace {

at::Device choose_device(Accelerator& accelerator, const Devices& devices, int local_rank, bool launched) {
  const int visible = accelerator.auto_device_count();
  if (accelerator.type() == at::kCPU) {
    if (devices.indices().empty()) return accelerator.select_device(0);
    throw Error("Trainer: devices is a list, but the accelerator is the CPU; give the number of processes");
  }
  int index =
      devices.indices().empty() ? local_rank : devices.indices().at(static_cast<std::size_t>(local_rank));
  if (launched && visible == 1 && devices.indices().empty()) index = 0;  // As with srun --gpus-per-task=1.
  if (index >= visible) {
    throw Error("Trainer: local rank ", local_rank, " needs ", c10::DeviceTypeName(accelerator.type()),
                " device ", index, ", but only ", visible,
                " can be seen; ask for fewer devices, or set accelerator to \"cpu\"");
  }
  return accelerator.select_device(index);
}

void replace_data(const at::Tensor& tensor, const at::Tensor& data) {
  if (data.is_same(tensor)) return;
  if (!at::_has_compatible_shallow_copy_type(tensor, data)) {
    throw Error("Trainer: LibTorch cannot move a model from ", tensor.device(), " to ", data.device(),
                "; create its parameters and buffers there");
  }
  tensor.mutable_grad().reset();
  tensor.set_data(data);
}

}  // namespace

DevicePlacement::DevicePlacement(std::shared_ptr<Accelerator> accelerator, const Devices& devices,
                                 int local_rank, bool launched)
    : accelerator_(std::move(accelerator)),
      device_(choose_device(*accelerator_, devices, local_rank, launched)) {}

DevicePlacement::~DevicePlacement() {
  try {
    const torch::NoGradGuard no_grad;
    for (const auto& [tensor, original_device] : moved_) replace_data(tensor, tensor.to(original_device));
    if (moved_whole_ != nullptr) moved_whole_->to(moved_.front().second);
  } catch (...) {
    report(MessageLevel::warning, "the model stays on its device: " + describe(std::current_exception()));
  }
}

at::Tensor DevicePlacement::converted(const at::Tensor& tensor) const {
  const at::Tensor typed = type_ && tensor.is_floating_point() ? tensor.to(*type_) : tensor;
  // Unlike `contiguous`, `to` sets the strides of a tensor with one channel too, and convolutions go by
  // those.
  return channels_last_ && typed.dim() == 4
             ? typed.to(typed.options(), false, false, at::MemoryFormat::ChannelsLast)
             : typed;
}

void DevicePlacement::move_module(torch::nn::Module& module, Precision precision, bool channels_last) {
  type_ = storage_type(precision);
  channels_last_ = channels_last;
  const torch::NoGradGuard no_grad;
  bool changed = false;
  std::unordered_set<at::Device> origins;
  std::unordered_set<const void*> seen;
  for (const auto& tensors : {module.parameters(), module.buffers()}) {
    for (const at::Tensor& tensor : tensors) {
      if (!seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
      origins.insert(tensor.device());
      const at::Device original_device = tensor.device();
      const at::Tensor data = converted(tensor.to(device_));
      changed = changed || !data.is_same(tensor);
      replace_data(tensor, data);
      if (original_device != device_) moved_.emplace_back(tensor, original_device);
    }
  }
  if (!changed || (device_.is_cpu() && moved_.empty())) return;
  // It has nothing left to move, but modules override it: a recurrent layer gathers its weights for cuDNN
  // there.
  module.to(device_);
  if (origins.size() == 1 && !moved_.empty()) moved_whole_ = &module;
}

void DevicePlacement::move_input(at::Tensor& tensor) const {
  tensor = converted(tensor.device() == device_ ? tensor : accelerator_->transfer(tensor, device_));
}

std::vector<at::Generator> DevicePlacement::generators() const {
  std::vector<at::Generator> all = {at::detail::getDefaultCPUGenerator()};
  if (const auto generator = accelerator_->generator(device_)) all.push_back(*generator);
  return all;
}

Value DevicePlacement::save_generators() const {
  Value saved = Value::Dict{{"cpu", global_random_state()}};
  if (const auto generator = accelerator_->generator(device_)) {
    saved[c10::DeviceTypeName(device_.type(), /*lower_case=*/true)] = generator->get_state();
  }
  return saved;
}

void DevicePlacement::load_generators(const Value& saved) const {
  set_global_random_state(saved.at("cpu").as_tensor());
  const Value* state = saved.find(c10::DeviceTypeName(device_.type(), /*lower_case=*/true));
  if (auto generator = accelerator_->generator(device_); generator && state != nullptr) {
    generator->set_state(state->as_tensor());
  }
}

void DevicePlacement::seed_generators(std::uint64_t seed) const {
  set_global_seed(seed);
  seed_device(seed);
}

void DevicePlacement::seed_device(std::uint64_t seed) const {
  if (auto generator = accelerator_->generator(device_)) generator->set_current_seed(seed);
}

}  // namespace fulmen::detail
