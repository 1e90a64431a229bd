#include "compute/recompute/side_effects.h"

#include <ranges>

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/utils.h>

#include "base/core/random.h"

namespace fulmen::detail {

void SideEffects::record(const std::function<void()>& work) {
  const auto leave = c10::make_scope_exit([&] {
    own_storages_.clear();
    differentiable_reads_.clear();
  });
  note_device(at::kCPU);
  observe_operators(*this, work);
  for (const Write& write : writes_) reads_.erase(write.storage._unsafe_get_target());
  for (const at::Tensor& tensor : differentiable_reads_) {
    const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
    if (meta != nullptr && meta->cpp_hooks_list_) hooks_.insert(meta->cpp_hooks_list_);
  }
}

void SideEffects::before(const c10::FunctionSchema& schema, Values arguments) {
  given_storages_.clear();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isGenerator()) note_generator(arguments[i].toGenerator());
    if (arguments[i].isDevice()) note_device(arguments[i].toDevice());
    for_each_tensor_in(arguments[i], [&](const at::Tensor& tensor) {
      given_storages_.push_back(storage_of(tensor));
      note_device(tensor.device());
      is_written(schema.arguments()[i]) ? note_write(tensor) : note_read(tensor);
    });
  }
}

void SideEffects::after(Values results) {
  for (const c10::IValue& result : results) {
    for_each_tensor_in(result, [&](const at::Tensor& tensor) {
      if (std::ranges::count(given_storages_, storage_of(tensor)) == 0)
        own_storages_.insert(storage_of(tensor));
    });
  }
}

void SideEffects::note_read(const at::Tensor& tensor) {
  if (storage_of(tensor) == nullptr || own_storages_.contains(storage_of(tensor)) || tensor.is_inference())
    return;
  if (tensor.requires_grad()) differentiable_reads_.push_back(tensor);
  reads_.try_emplace(storage_of(tensor), tensor.unsafeGetTensorImpl()->version_counter(), tensor._version());
}

bool SideEffects::has_stale_reads() const {
  return std::ranges::any_of(
      reads_, [](const auto& read) { return read.second.first.current_version() != read.second.second; });
}

void SideEffects::note_write(const at::Tensor& tensor) {
  if (storage_of(tensor) == nullptr || own_storages_.contains(storage_of(tensor))) return;
  writes_.push_back({.storage = tensor.storage().getWeakStorageImpl(),
                     .offset = tensor.storage_offset(),
                     .strides = tensor.strides().vec(),
                     .before = tensor.detach().clone()});
}

at::Tensor SideEffects::Write::target() const {
  c10::intrusive_ptr<c10::StorageImpl> memory = storage.lock();
  if (!memory) return {};
  return at::empty({0}, before.options())
      .set_(c10::Storage(std::move(memory)), offset, before.sizes(), strides);
}

void SideEffects::note_device(const at::Device& device) {
  if (std::ranges::count(devices_, device) > 0) return;
  devices_.push_back(device);
  if (const std::optional<at::Generator> generator = default_generator(device)) note_generator(*generator);
}

void SideEffects::note_generator(const at::Generator& generator) {
  const auto is_it = [&](const auto& entry) { return entry.first == generator; };
  if (generator.defined() && std::ranges::none_of(generators_, is_it)) {
    generators_.emplace_back(generator, generator.get_state());
  }
}

bool SideEffects::has_changed(const at::Tensor& tensor) const {
  return std::ranges::any_of(
      writes_, [&](const Write& write) { return write.storage._unsafe_get_target() == storage_of(tensor); });
}

void SideEffects::undo() const {
  for (auto [generator, saved] : generators_) generator.set_state(saved);
  for (const Write& write : writes_ | std::views::reverse) {
    if (const at::Tensor target = write.target(); target.defined()) target.copy_(write.before);
  }
}

void SideEffects::rewound(const std::function<void()>& work) const {
  SideEffects present;
  for (const auto& entry : generators_) present.note_generator(entry.first);
  for (const Write& write : writes_) present.note_write(write.target());
  std::vector<std::size_t> hook_counts;
  hook_counts.reserve(hooks_.size());
  for (const auto& hooks : hooks_) hook_counts.push_back(hooks->size());
  const auto leave = c10::make_scope_exit([&] {
    present.undo();
    for (auto count = hook_counts.begin(); const auto& hooks : hooks_) hooks->resize(*count++);
  });
  undo();
  work();
}

}  // namespace fulmen::detail
