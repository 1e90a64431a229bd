#include "base/core/resources.h"

#include <array>
#include <atomic>
#include <cerrno>
#include <fcntl.h>
#include <malloc.h>
#include <sys/resource.h>
#include <system_error>
#include <unistd.h>
#include <utility>

#include <fulmen/core/error.h>

#include "base/core/block_cache.h"
#include "base/core/text.h"

namespace fulmen::detail {
namespace {

std::atomic<int> stream_guards = 0;
std::array<std::atomic<bool>, 3> reserved_streams{};

rlim_t soft_limit(int resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

std::string limit_text(char flag, int resource, rlim_t unit = 1) {
  const rlim_t limit = soft_limit(resource);
  return concat("`ulimit -", flag, "` is ", limit == RLIM_INFINITY ? "unlimited" : concat(limit / unit));
}

/// It stops counting at `most`.
int unused_descriptors(int most) {
  const rlim_t limit = soft_limit(RLIMIT_NOFILE);
  int unused = 0;
  for (int number = 0; unused < most && std::cmp_less(number, limit); ++number) {
    if (fcntl(number, F_GETFD) < 0) ++unused;
  }
  return unused;
}

}  // namespace

std::string with_limit(std::string message) {
  // By the words, as LibTorch's exceptions carry no error number.
  const std::string words = lower_case(message);
  const auto says = [&](int error) {
    return words.find(lower_case(std::generic_category().message(error))) != std::string::npos;
  };
  if (words.find("`ulimit -") != std::string::npos || says(ENFILE)) return message;
  if (says(EMFILE)) return concat(message, "; ", limit_text('n', RLIMIT_NOFILE), ", so raise it");
  if (says(EAGAIN)) {
    return concat(message, "; if a thread or a process could not start, raise the limit on their number (",
                  limit_text('u', RLIMIT_NPROC), ", and a cgroup has pids.max) or on memory (",
                  limit_text('v', RLIMIT_AS, 1024), ")");
  }
  if ((says(ENOMEM) || message == "std::bad_alloc") && soft_limit(RLIMIT_AS) != RLIM_INFINITY) {
    return concat(message, "; ", limit_text('v', RLIMIT_AS, 1024), ", so raise it");
  }
  return message;
}

void reserve_descriptors(int count, std::string_view purpose) {
  int unused = unused_descriptors(count);
  if (unused < count) {
    constexpr rlim_t for_the_program = 256;
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = std::min(limit.rlim_cur + static_cast<rlim_t>(count) + for_the_program, limit.rlim_max);
    setrlimit(RLIMIT_NOFILE, &limit);
    unused = unused_descriptors(count);
  }
  if (unused < count) {
    throw Error(purpose, " needs ", count, " more open files, but ", limit_text('n', RLIMIT_NOFILE),
                ", which leaves ", unused, "; raise it, or use fewer ranks");
  }
}

void return_freed_memory() {
  BlockCache::trim();
  malloc_trim(0);
}

StandardStreamGuard::StandardStreamGuard() {
  ++stream_guards;
  for (int stream = 0; stream <= STDERR_FILENO; ++stream) {
    if (fcntl(stream, F_GETFD) >= 0) continue;
    const int placeholder = open("/", O_PATH | O_CLOEXEC);  // It gets the lowest free number.
    if (placeholder > STDERR_FILENO) {
      close(placeholder);
    } else if (placeholder >= 0) {
      reserved_streams.at(static_cast<std::size_t>(placeholder)) = true;
    }
  }
}

StandardStreamGuard::~StandardStreamGuard() {
  if (--stream_guards > 0) return;
  for (int stream = 0; std::atomic<bool>& reserved : reserved_streams) {
    // The program may have put a stream of its own there since.
    if (reserved.exchange(false) && (fcntl(stream, F_GETFL) & O_PATH) != 0) close(stream);
    ++stream;
  }
}

}  // namespace fulmen::detail
