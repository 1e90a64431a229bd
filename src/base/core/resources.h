#pragma once

#include <string>
#include <string_view>

// What the process has only so much of: descriptors, threads and memory.
namespace fulmen::detail {

/// Adds the limit and how to raise it to a message that says that one of them has run out.
std::string with_limit(std::string message);

/// Makes sure that `count` more files or sockets can be opened, by raising the soft limit if need be. Throws
/// if the hard one is too low. `purpose` says who needs them.
void reserve_descriptors(int count, std::string_view purpose);

/// Gives the system the pages of all memory that has been freed. glibc keeps blocks of up to 32 MiB.
void return_freed_memory();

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
