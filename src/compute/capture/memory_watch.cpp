#include "compute/capture/memory_watch.h"

#include <algorithm>
#include <ranges>

#include <ATen/ops/empty.h>

#include <fulmen/core/error.h>

#include "base/core/dispatch.h"

namespace fulmen::detail {
namespace {

c10::Storage throwing_storage(const c10::Storage& real, const std::string& name) {
  c10::Storage cover(c10::Storage::use_byte_size_t(), real.nbytes(), at::DataPtr(nullptr, real.device()));
  cover.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      concat(MemoryWatch::complaint, name,
             " itself, as through data_ptr, an accessor or another thread, and a graph holds only operators; "
             "compute that with operators on this thread, or outside the function"));
  return cover;
}

at::Tensor bytes_in(const c10::Storage& memory) {
  return at::empty({0}, at::TensorOptions(memory.device()).dtype(at::kByte)).set_(memory);
}

void replace_storage(const std::vector<at::Tensor>& tensors, const c10::Storage& from,
                     const c10::Storage& to) {
  for (const at::Tensor& tensor : tensors) {
    if (from && storage_of(tensor) == from.unsafeGetStorageImpl())
      tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(to);
  }
}

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.storage_offset() == b.storage_offset() &&
         a.sizes() == b.sizes() && a.strides() == b.strides() && a.is_conj() == b.is_conj() &&
         a.is_neg() == b.is_neg();
}

}  // namespace

std::shared_ptr<MemoryWatch::Block> MemoryWatch::block_of(const at::Tensor& tensor) const {
  const auto found = blocks_.find(storage_of(tensor));
  return found != blocks_.end() ? found->second : nullptr;
}

MemoryWatch::Block& MemoryWatch::add(const at::Tensor& tensor, bool is_own) {
  std::shared_ptr<Block>& block = blocks_[storage_of(tensor)];
  if (!block) block = std::make_shared<Block>(Block{.memory = tensor.storage(), .is_own = is_own});
  std::erase_if(block->tensors, [&](const at::Tensor& known) { return known.is_same(tensor); });
  block->tensors.push_back(tensor);
  return *block;
}

void MemoryWatch::add_outer(const at::Tensor& tensor) {
  add(tensor, /*is_own=*/false);
}

void MemoryWatch::add_own(const at::Tensor& tensor, bool depends_on_inputs, const std::string& name) {
  Block& block = add(tensor, /*is_own=*/true);
  if (!block.is_own) return;  // It is a view of a weight.
  uncovered_.push_back(block_of(tensor));
  block.depends_on_inputs = block.depends_on_inputs || depends_on_inputs;
  block.last_bytes =
      block.depends_on_inputs || !tensor.is_cpu() ? at::Tensor() : bytes_in(block.memory).clone();
  // Other devices keep more than memory in a storage.
  if (!covers_ || !block.depends_on_inputs || block.cover || (!tensor.is_cpu() && !tensor.is_cuda())) return;
  block.cover = throwing_storage(block.memory, name);
  blocks_[block.cover.unsafeGetStorageImpl()] = block_of(tensor);
}

at::Tensor MemoryWatch::known_as(const at::Tensor& tensor) {
  const std::shared_ptr<Block> block = block_of(tensor);
  if (!block) return {};
  if (block->last_bytes.defined() && !block->last_bytes.equal(bytes_in(block->memory))) {
    blocks_.erase(storage_of(tensor));
    return {};
  }
  const auto is_it = [&](const at::Tensor& known) { return known.is_same(tensor); };
  if (std::ranges::any_of(block->tensors, is_it)) return tensor;
  const auto newest_first = block->tensors | std::views::reverse;
  const auto same = std::ranges::find_if(
      newest_first, [&](const at::Tensor& known) { return is_same_view(known, tensor); });
  if (same == newest_first.end()) return {};
  at::Tensor known = *same;
  block->tensors.push_back(tensor);
  return known;
}

bool MemoryWatch::is_own(const at::Tensor& tensor) const {
  const std::shared_ptr<Block> block = block_of(tensor);
  return block && block->is_own;
}

bool MemoryWatch::depends_on_inputs(const at::Tensor& tensor) const {
  const std::shared_ptr<Block> block = block_of(tensor);
  return block && block->depends_on_inputs;
}

void MemoryWatch::uncover(const at::Tensor& tensor) {
  const std::shared_ptr<Block> block = block_of(tensor);
  if (!block) return;
  replace_storage(block->tensors, block->cover, block->memory);
  uncovered_.push_back(block);
}

void MemoryWatch::cover() {
  for (const std::shared_ptr<Block>& block : std::exchange(uncovered_, {})) {
    if (block->cover) replace_storage(block->tensors, block->memory, block->cover);
  }
}

void MemoryWatch::release() {
  for (const auto& [address, block] : blocks_) replace_storage(block->tensors, block->cover, block->memory);
  blocks_.clear();
  uncovered_.clear();
}

}  // namespace fulmen::detail
