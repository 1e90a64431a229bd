#include "compute/devices/device_placement.h"

#include <ATen/CPUGeneratorImpl.h>
#include <torch/utils.h>

#include "base/core/buffer_rules.h"
#include "base/core/conversion.h"
#include "base/core/messages.h"
#include "base/core/random.h"
#include "base/core/text.h"
#include "compute/devices/numerics.h"
#include "distributed/comm/values.h"

namespace fulmen::detail {
namespace {

/// Without an index, it leaves the current device as it is, and still brings that back at its end.
c10::OptionalDeviceGuard device_guard(const at::Device& device) {
  const bool has_current = !device.is_cpu() && c10::impl::hasDeviceGuardImpl(device.type()) &&
                           c10::impl::getDeviceGuardImpl(device.type())->deviceCount() > 0;
  return c10::OptionalDeviceGuard(has_current ? std::optional(device) : std::nullopt);
}

int index_of_device(const Accelerator& accelerator, const Devices& devices, int local_rank, bool launched) {
  if (accelerator.type() == at::kCPU) {
    if (devices.indices().empty()) return 0;
    throw Error("Trainer: devices is a list, but the accelerator is the CPU; give the number of processes");
  }
  const int visible = accelerator.auto_device_count();
  int index =
      devices.indices().empty() ? local_rank : devices.indices().at(static_cast<std::size_t>(local_rank));
  if (launched && visible == 1 && devices.indices().empty()) index = 0;  // As with srun --gpus-per-task=1.
  if (index < visible) return index;
  throw Error("Trainer: local rank ", local_rank, " needs device ", index, ", but only ", visible,
              " can be seen; ask for fewer devices, or set accelerator to \"cpu\"");
}

at::Device choose_device(Accelerator& accelerator, const TrainerOptions& options, Group& group,
                         bool launched) {
  const Placement& place = group.place();
  const int index = index_of_device(accelerator, options.devices, place.local_rank, launched);
  const auto all_gather = [&group](const std::string& own) {
    return from_value<std::vector<std::string>>(gather_from_ranks(group, "the start of the devices", own));
  };
  group.within_timeout("the start of the device", [&] {
    accelerator.prepare({.address = group.address(),
                         .all_gather = all_gather,
                         .allow_tf32 = options.allow_tf32,
                         .index = index,
                         .local_size = place.local_size,
                         .precision = options.precision,
                         .rank = place.rank,
                         .world_size = place.world_size});
  });
  const c10::OptionalDeviceGuard as_it_was = device_guard(at::Device(accelerator.type()));
  return accelerator.select_device(index);
}

/// A value that bfloat16 would change by more than a half, although float32 could count up to it.
at::Tensor first_rounded_value(const at::Tensor& tensor) {
  constexpr double exact_in_bfloat16 = 256;
  constexpr double exact_in_float32 = 1U << 24U;
  if (!tensor.is_floating_point() || tensor.element_size() <= 2 || tensor.numel() == 0 ||
      tensor.layout() != at::kStrided) {
    return {};
  }
  const at::Tensor values = tensor.detach();
  const auto [least, most] = values.aminmax();
  if (least.item<double>() >= -exact_in_bfloat16 && most.item<double>() <= exact_in_bfloat16) return {};
  const at::Tensor rounded =
      ((values - values.to(at::kBFloat16)).abs() > 0.5) & (values.abs() <= exact_in_float32);
  return rounded.any().item<bool>() ? values.masked_select(rounded)[0] : at::Tensor();
}

void gather_tensors(const torch::nn::Module& module, std::vector<at::Tensor>& following,
                    std::vector<at::Tensor>& kept) {
  std::ranges::copy(module.parameters(false), std::back_inserter(following));
  std::ranges::copy(module.buffers(false),
                    std::back_inserter(buffer_rules_of(module).keeps_buffers_as_they_are ? kept : following));
  for (const auto& child : module.children()) gather_tensors(*child, following, kept);
}

}  // namespace

DevicePlacement::DevicePlacement(const TrainerOptions& options, Group& group, bool launched)
    : accelerator_(options.accelerator.resolve()),
      device_(choose_device(*accelerator_, options, group, launched)) {}

DevicePlacement::~DevicePlacement() {
  try {
    for (const auto& [origin, tensors] : moved_) {
      convert_in_place(tensors, [&to = origin](const at::Tensor& tensor) { return tensor.to(to); });
    }
    if (moved_whole_ != nullptr) moved_whole_->to(moved_.begin()->first);
  } catch (...) {
    report(MessageLevel::warning, "the model stays on its device: " + describe(std::current_exception()));
  }
}

c10::OptionalDeviceGuard DevicePlacement::use_device() const {
  return device_guard(device_);
}

at::Tensor DevicePlacement::in_type(const at::Tensor& tensor) const {
  const bool follows = type_ && (tensor.is_floating_point() || type_ == at::kDouble);
  return follows ? tensor.to(type_following(tensor.scalar_type(), *type_)) : tensor;
}

// Unlike `contiguous`, `to` sets the strides of a tensor with one channel too, and convolutions go by those.
at::Tensor DevicePlacement::in_layout(const at::Tensor& tensor) const {
  return channels_last_ && tensor.dim() == 4
             ? tensor.to(tensor.options(), false, false, at::MemoryFormat::ChannelsLast)
             : tensor;
}

void DevicePlacement::move_module(torch::nn::Module& module, Precision precision, bool channels_last) {
  type_ = storage_type(precision);
  channels_last_ = channels_last;
  std::vector<at::Tensor> all;
  std::vector<at::Tensor> kept;
  gather_tensors(module, all, kept);
  const std::vector<at::Tensor> following = all;
  std::ranges::copy(kept, std::back_inserter(all));
  for (const at::Tensor& tensor : all) moved_[tensor.device()].push_back(tensor);
  const bool has_one_origin = moved_.size() == 1;
  moved_.erase(device_);

  bool changed = false;
  const auto convert = [&](const std::vector<at::Tensor>& tensors, const auto& how) {
    convert_in_place(tensors, [&](const at::Tensor& tensor) {
      at::Tensor data = how(tensor);
      changed = changed || !data.is_same(tensor);
      return data;
    });
  };
  // The narrower type comes first, so that the device never holds the wider one.
  convert(type_ == at::kDouble ? all : following, [&](const at::Tensor& tensor) { return in_type(tensor); });
  convert(all, [&](const at::Tensor& tensor) { return tensor.to(device_); });
  convert(following, [&](const at::Tensor& tensor) { return in_layout(tensor); });
  if (!changed || (device_.is_cpu() && moved_.empty())) return;
  // It has nothing left to move, but modules override it: a recurrent layer gathers its weights for cuDNN
  // there.
  module.to(device_);
  if (has_one_origin && !moved_.empty()) moved_whole_ = &module;
}

void DevicePlacement::move_input(at::Tensor& tensor, bool keeps_type) {
  const at::Tensor rounded =
      type_ == at::kBFloat16 && !keeps_type ? first_rounded_value(tensor) : at::Tensor();
  if (tensor.device() != device_) tensor = accelerator_->transfer(tensor, device_);
  if (rounded.defined()) {
    tensor = tensor.to(at::kFloat);
    unrounded_input_ = concat("bf16_true has left the batch's ", tensor_text(tensor),
                              " unrounded, as it holds ", rounded.item<double>(),
                              "; convert it in the step, scale it to smaller values, or use bf16_mixed");
  } else if (!keeps_type) {
    tensor = in_type(tensor);
  }
  tensor = in_layout(tensor);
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

Value DevicePlacement::begin_prediction(std::uint64_t first_seed) const {
  Value of_the_fit = save_generators();
  prediction_generators_.is_none() ? seed_generators(first_seed) : load_generators(prediction_generators_);
  return of_the_fit;
}

void DevicePlacement::end_prediction(const Value& of_the_fit, bool advances) {
  if (advances) prediction_generators_ = save_generators();
  load_generators(of_the_fit);
}

void DevicePlacement::save(Checkpoint& state) const {
  state.own_rank().generators = save_generators();
  state.own_rank().prediction_generators = prediction_generators_;
}

void DevicePlacement::restore(const LoadedCheckpoint& saved) {
  if (saved.rank() == nullptr) return;
  load_generators(saved.rank()->generators);
  prediction_generators_ = saved.rank()->prediction_generators;
}

void DevicePlacement::seed_generators(std::uint64_t seed) const {
  set_global_seed(seed);
  seed_device(seed);
}

void DevicePlacement::seed_device(std::uint64_t seed) const {
  if (auto generator = accelerator_->generator(device_)) generator->set_current_seed(seed);
}

}  // namespace fulmen::detail
