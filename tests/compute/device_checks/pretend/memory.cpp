#include "memory.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <unordered_set>

#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include "streams.h"

namespace pretend {
namespace {

constexpr int poison = 0xff;

struct Block {
  void* memory;
  std::size_t size;
  c10::Stream stream;
  std::unordered_set<c10::Stream> other_users = {};
  std::vector<Marker> their_ends = {};
};

/// Never destroyed, as tensors may outlive it otherwise.
struct Blocks {
  static Blocks& all() {
    static auto* const instance = new Blocks;
    return *instance;
  }

  void reclaim() {
    std::erase_if(freed, [&](Block* block) {
      if (!std::ranges::all_of(block->their_ends, &Marker::has_passed)) return false;
      block->their_ends.clear();
      enqueue(block->stream, [block] { std::memset(block->memory, poison, block->size); });
      spare[{block->stream.hash(), block->size}].push_back(block);
      return true;
    });
  }

  std::mutex mutex;
  std::vector<Block*> freed;
  /// By stream and size.
  std::map<std::pair<std::uint64_t, std::size_t>, std::vector<Block*>> spare;
  std::unordered_set<const void*> pinned;
};

struct HostCopying : c10::Allocator {
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }
};

struct DeviceMemory final : HostCopying {
  c10::DataPtr allocate(std::size_t bytes) override {
    const std::size_t size = ((bytes / 512) + 1) * 512;
    const c10::Stream stream = current_stream(current_device());
    Blocks& blocks = Blocks::all();
    const std::scoped_lock lock(blocks.mutex);
    blocks.reclaim();
    std::vector<Block*>& spare = blocks.spare[{stream.hash(), size}];
    if (spare.empty())
      spare.push_back(new Block{std::memset(c10::alloc_cpu(size), poison, size), size, stream});
    Block* block = spare.back();
    spare.pop_back();
    return {block->memory, block, release, stream.device()};
  }

  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    Blocks& blocks = Blocks::all();
    const std::scoped_lock lock(blocks.mutex);
    for (const c10::Stream& user : std::exchange(block->other_users, {}))
      block->their_ends.emplace_back(user);
    blocks.freed.push_back(block);
    blocks.reclaim();
  }
};

struct PinnedMemory final : HostCopying {
  c10::DataPtr allocate(std::size_t bytes) override {
    void* memory = c10::alloc_cpu(bytes);
    const std::scoped_lock lock(Blocks::all().mutex);
    Blocks::all().pinned.insert(memory);
    return {memory, memory, release, at::kCPU};
  }

  static void release(void* memory) {
    const std::scoped_lock lock(Blocks::all().mutex);
    Blocks::all().pinned.erase(memory);
    c10::free_cpu(memory);
  }
};

}  // namespace

c10::Allocator& device_allocator() {
  static auto* const instance = new DeviceMemory;
  return *instance;
}

void record_stream(const at::Tensor& tensor, const c10::Stream& stream) {
  auto* block = tensor.storage().data_ptr().cast_context<Block>(DeviceMemory::release);
  const std::scoped_lock lock(Blocks::all().mutex);
  if (block != nullptr && block->stream != stream) block->other_users.insert(stream);
}

c10::Allocator& pinned_allocator() {
  static auto* const instance = new PinnedMemory;
  return *instance;
}

bool is_pinned(const void* memory) {
  const std::scoped_lock lock(Blocks::all().mutex);
  return Blocks::all().pinned.contains(memory);
}

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  at::Tensor view = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.dtype());
  // Some kernels make their output larger for a while.
  view.storage().unsafeGetStorageImpl()->set_allocator(c10::GetCPUAllocator());
  view.storage().unsafeGetStorageImpl()->set_resizable(true);
  return view;
}

}  // namespace pretend
