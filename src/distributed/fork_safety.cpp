#include "distributed/fork_safety.h"

#include <algorithm>
#include <chrono>
#include <dlfcn.h>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sys/syscall.h>
#include <thread>
#include <unistd.h>
#include <vector>

#include <fulmen/core/error.h>

namespace fulmen::detail {
namespace {

using namespace std::chrono_literals;

struct OtherThread {
  /// "id (name)"
  std::string title;
  bool running;
};

std::vector<OtherThread> other_threads() {
  const std::string self = concat(syscall(SYS_gettid));
  std::vector<OtherThread> threads;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string status;  // "id (name) state ..."
    std::getline(std::ifstream(task.path() / "stat"), status);
    const std::size_t name_end = status.rfind(") ");
    if (name_end == std::string::npos || task.path().filename() == self) continue;
    threads.push_back({.title = status.substr(0, name_end + 1), .running = status[name_end + 2] == 'R'});
  }
  return threads;
}

}  // namespace

void make_fork_safe() {
  // GNU's OpenMP does not survive a fork with its threads alive. LLVM's, which has this symbol, does.
  if (dlsym(RTLD_DEFAULT, "__kmpc_fork_call") == nullptr) {
    constexpr int omp_pause_hard = 2;
    if (void* pause = dlsym(RTLD_DEFAULT, "omp_pause_resource_all")) {
      reinterpret_cast<int (*)(int)>(pause)(omp_pause_hard);
    }
  }
  // OpenMP's threads spin for a while after their work. A busy thread may be seen asleep once, but hardly
  // thrice.
  const auto end = std::chrono::steady_clock::now() + 3s;
  for (int quiet = 0; quiet < 3; std::this_thread::sleep_for(1ms)) {
    const std::vector<OtherThread> threads = other_threads();
    const auto busy = std::ranges::find_if(threads, &OtherThread::running);
    quiet = busy != threads.end() ? 0 : quiet + 1;
    if (quiet == 0 && std::chrono::steady_clock::now() > end) {
      throw Error("ddp_spawn cannot fork while the thread ", busy->title,
                  " is busy, as a lock that it holds would stay locked in the ranks; pause it, or use ddp");
    }
  }
}

std::string accelerator_hint() {
  // Where there is a device, the first backward pass starts a thread for it. CUDA's driver has threads too.
  const bool used = std::ranges::any_of(other_threads(), [](const OtherThread& thread) {
    return thread.title.find("(pt_autograd") != std::string::npos ||
           thread.title.find("(cuda") != std::string::npos;
  });
  if (!used) return {};
  return "\nNo accelerator works after a fork, and the caller of ddp_spawn had started one. Use ddp; or seed "
         "with fulmen::seed_cpu, and leave devices and backward passes to the ranks.";
}

}  // namespace fulmen::detail
