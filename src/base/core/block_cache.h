#pragma once

#include <cstddef>

namespace fulmen::detail {

/// Keeps the memory of a step's tensors for the next step. glibc gives it back to the system, and takes a
/// page fault for each 4 kB when it is needed again.
///
/// The process has one cache, which holds up to a sixteenth more than its tensors have lately needed at once.
/// It stands before LibTorch's allocator from the first `BlockCache` on, and passes on all but the calls of a
/// `Use`. LibTorch has no lock around that choice, so make a `BlockCache` before the threads of its run.
class BlockCache {
 public:
  /// Unless it `is_needed`, it changes nothing.
  explicit BlockCache(bool is_needed);
  BlockCache(const BlockCache&) = delete;
  BlockCache& operator=(const BlockCache&) = delete;
  /// Tensors may outlive it.
  ~BlockCache();

  /// Gives the system the pages that hold no tensor.
  static void trim();

  /// While it lives, this thread's tensors come from the cache. glibc is quicker with small blocks, and keeps
  /// them.
  class Use {
   public:
    explicit Use(const BlockCache& cache, std::size_t least_bytes = 16U << 10U);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use();

   private:
    std::size_t outer_;
  };

 private:
  bool is_needed_;
};

}  // namespace fulmen::detail
