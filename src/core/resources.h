#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include <ATen/core/Tensor.h>

// What the process has only so much of: descriptors, threads and memory.
namespace fulmen::detail {

/// Adds the limit and how to raise it to a message that says that one of them has run out.
std::string with_limit(std::string message);

/// Makes sure that `count` more files or sockets can be opened, by raising the soft limit if need be. Throws
/// if the hard one is too low. `purpose` says who needs them.
void reserve_descriptors(int count, std::string_view purpose);

// glibc keeps freed blocks of up to 32 MiB, and before 2.38 it often cannot use one for the next tensor of
// the same size. So tensors that come and go would take as much memory as if they had stayed.

/// Gives the system the pages of all memory that has been freed.
void return_freed_memory();

/// Frees a series of tensors, and gives the system the pages of large ones on the CPU. It leaves the pages of
/// a block that the allocator has lately used for another of them, as the next one will probably go there
/// too.
class PageReleaser {
 public:
  /// "Lately" is in this round or the one before.
  void begin_round() { earlier_ = std::exchange(latest_, {}); }
  void drop(at::Tensor& tensor);

 private:
  /// The middles of the blocks.
  std::set<std::uintptr_t> earlier_;
  std::set<std::uintptr_t> latest_;
};

/// While one lives, no file or socket gets the number of a closed standard stream, and with it what is
/// printed. Reading and writing there fail as before.
class StandardStreamGuard {
 public:
  StandardStreamGuard();
  StandardStreamGuard(const StandardStreamGuard&) = delete;
  StandardStreamGuard& operator=(const StandardStreamGuard&) = delete;
  ~StandardStreamGuard();
};

}  // namespace fulmen::detail
