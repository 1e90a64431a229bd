#include "base/core/block_cache.h"

#include <atomic>
#include <mutex>
#include <pthread.h>

#include <c10/core/CPUAllocator.h>

#include "base/core/arena.h"
#include "base/core/dispatch.h"

namespace fulmen::detail {
namespace {

/// This thread's smaller blocks come from LibTorch's allocator.
thread_local std::size_t least_cached_bytes = SIZE_MAX;

class CachingAllocator final : public c10::Allocator {
 public:
  /// Never destroyed, as tensors remember their allocator.
  static CachingAllocator& instance() {
    static auto* const one = new CachingAllocator;
    return *one;
  }

  c10::DataPtr allocate(std::size_t size) override {
    void* const block = size >= least_cached_bytes ? take(size) : nullptr;
    if (block == nullptr) return usual_.load()->allocate(size);
    c10::profiledCPUMemoryReporter().New(block, size);
    return {block, block, release, at::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }

  /// Runs may overlap, and another library may put its allocator before this one in the meantime.
  void add_user() {
    const std::scoped_lock lock(mutex_);
    ++users_;
    if (std::exchange(is_in_place_, true)) return;
    usual_ = c10::GetCPUAllocator();
    c10::SetCPUAllocator(this);
  }
  void remove_user() {
    const std::scoped_lock lock(mutex_);
    if (--users_ > 0) return;
    arena_.trim();
    // oneDNN frees its blocks through whichever allocator LibTorch has by then.
    if (!arena_.is_empty() || c10::GetCPUAllocator() != this) return;
    c10::SetCPUAllocator(usual_);
    is_in_place_ = false;
  }

  void trim() {
    const std::scoped_lock lock(mutex_);
    arena_.trim();
  }

 private:
  CachingAllocator() {
    keep_code_loaded();
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  void* take(std::size_t size) {
    const std::scoped_lock lock(mutex_);
    return arena_.allocate(size);
  }

  bool give_back(void* block) {
    const std::scoped_lock lock(mutex_);
    return users_ > 0 ? arena_.free(block) : arena_.free_for_good(block);
  }

  static void release(void* block) {
    c10::profiledCPUMemoryReporter().Delete(block);
    if (!instance().give_back(block)) instance().usual_.load()->raw_deallocate(block);
  }

  std::atomic<c10::Allocator*> usual_ = nullptr;
  std::mutex mutex_;
  Arena arena_;
  int users_ = 0;
  bool is_in_place_ = false;
};

}  // namespace

BlockCache::BlockCache(bool is_needed) : is_needed_(is_needed) {
  if (is_needed_) CachingAllocator::instance().add_user();
}

BlockCache::~BlockCache() {
  if (is_needed_) CachingAllocator::instance().remove_user();
}

void BlockCache::trim() {
  CachingAllocator::instance().trim();
}

BlockCache::Use::Use(const BlockCache& cache, std::size_t least_bytes)
    : outer_(std::exchange(least_cached_bytes, cache.is_needed_ ? least_bytes : SIZE_MAX)) {}

BlockCache::Use::~Use() {
  least_cached_bytes = outer_;
}

}  // namespace fulmen::detail
