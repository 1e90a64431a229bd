#include "distributed/launch/fork.h"

#include <algorithm>
#include <dlfcn.h>
#include <fstream>
#include <span>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

#include <ATen/Parallel.h>
#include <torch/types.h>

#include <fulmen/distributed/job.h>

#include "base/core/messages.h"
#include "base/core/random.h"
#include "distributed/launch/children.h"
#include "distributed/launch/signals.h"

namespace fulmen::detail {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/// Whether each thread is running, by "id (name)".
using Threads = std::map<std::string, bool>;

Threads other_threads() {
  const std::string self = concat(syscall(SYS_gettid));
  Threads threads;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string status;  // "id (name) state ..."
    std::getline(std::ifstream(task.path() / "stat"), status);
    const std::size_t name_end = status.rfind(") ");
    if (name_end == std::string::npos || task.path().filename() == self) continue;
    threads[status.substr(0, name_end + 1)] = status[name_end + 2] == 'R';
  }
  return threads;
}

/// Stops OpenMP's threads where that is needed, and throws if another thread stays busy.
void make_fork_safe() {
  // GNU's OpenMP does not survive a fork with its threads alive. LLVM's, which has this symbol, does.
  if (dlsym(RTLD_DEFAULT, "__kmpc_fork_call") == nullptr) {
    constexpr int omp_pause_hard = 2;
    if (void* pause = dlsym(RTLD_DEFAULT, "omp_pause_resource_all")) {
      reinterpret_cast<int (*)(int)>(pause)(omp_pause_hard);
    }
  }
  // OpenMP's threads spin for a while after their work. A busy thread is hardly seen asleep three times.
  const auto end = Clock::now() + 3s;
  for (int quiet = 0; quiet < 3; std::this_thread::sleep_for(1ms)) {
    const Threads threads = other_threads();
    const auto busy = std::ranges::find_if(threads, &Threads::value_type::second);
    quiet = busy == threads.end() ? quiet + 1 : 0;
    if (quiet == 0 && Clock::now() > end) {
      throw Error("ddp_spawn cannot fork while the thread ", busy->first,
                  " is busy, as a lock that it holds would stay locked in the ranks; pause it, or use ddp");
    }
  }
}

/// What to add to a rank's failure if this process has used an accelerator, and otherwise nothing.
std::string accelerator_hint() {
  // Where there is a device, the first backward pass starts a thread for it. CUDA's driver has threads too.
  const auto serves_device = [](const std::string& thread) {
    return thread.find("(pt_autograd") != std::string::npos || thread.find("(cuda") != std::string::npos;
  };
  if (std::ranges::none_of(other_threads(), serves_device, &Threads::value_type::first)) return {};
  return "\nNo accelerator works after a fork, and the caller of ddp_spawn had started one. Use ddp; or seed "
         "with fulmen::seed_cpu, and leave devices and backward passes to the ranks.";
}

[[noreturn]] void end_rank(int status) {
  flush_output();
  _exit(status);
}

[[noreturn]] void run_rank(const Placement& place, Descriptor listener, RankStatus& status,
                           const RankMain& body) {
  SignalCatcher::expect_repeats();  // From the terminal, and again from the caller.
  set_process_rank(place.rank);
  // The caller's destructors and exit handlers are not this rank's to run, even if a hook calls exit.
  on_exit([](int code, void*) { end_rank(code); }, nullptr);
  try {
    // These take the locks that a fork beside another thread is likeliest to have left locked.
    set_global_random_state(global_random_state());
    torch::ones({1U << 16U}).sum();
    // LibTorch replaces its thread pool at the first use after a fork. Autograd's threads would race to that.
    at::init_num_threads();
    status.alive = true;
    body(place, std::move(listener), status);
    end_rank(0);
  } catch (const JobError& error) {
    status.note_failure(error.what());
  } catch (...) {
    status.note_failure(concat("rank ", place.rank, " failed: ", describe(std::current_exception())));
  }
  end_rank(1);
}

/// A rank that ended without a word is the cause; the others only saw it go.
std::optional<std::string> find_cause(Children& children, std::span<const RankStatus> ranks, int first_rank) {
  std::optional<std::string> said;
  for (const Children::Ending& ending : children.endings()) {
    const RankStatus& rank = ranks[static_cast<std::size_t>(ending.rank - first_rank)];
    if (rank.done) continue;
    if (rank.failure.front() == '\0' || WIFSIGNALED(ending.status)) return ending.text();
    if (!said) said = rank.failure.data();
  }
  return said;
}

/// Waits until all have ended or one has failed, and returns the cause of that.
std::optional<std::string> supervise(Children& children, std::span<const RankStatus> ranks, int first_rank) {
  const auto start = Clock::now();
  auto last_without_signal = start;
  bool forwarded = false;
  while (!children.wait(20ms)) {
    // Ranks that have yet to join heed no signal, and have nothing to save.
    if (const int signal = SignalCatcher::caught_termination(); signal == 0) {
      last_without_signal = Clock::now();
    } else if (Clock::now() - last_without_signal > 1s && !std::ranges::all_of(ranks, &RankStatus::joined)) {
      SignalCatcher::raise_afterwards(signal);
      return concat("the job got ", signal_name(signal), " before its ranks had met");
    }
    if (SignalCatcher::caught() != 0 && !std::exchange(forwarded, true)) {
      children.send(SignalCatcher::caught());
    }
    if (find_cause(children, ranks, first_rank)) {
      children.wait(1s);  // A rank that ends later may be the true cause.
      break;
    }
    const auto stuck = std::ranges::find_if_not(ranks, &RankStatus::alive);
    if (stuck != ranks.end() && Clock::now() - start > 8s) {
      return concat("rank ", first_rank + (stuck - ranks.begin()),
                    " did not report in after the fork; another "
                    "thread probably held a lock, so pause such threads around the call, or use ddp");
    }
  }
  const std::optional<std::string> cause = find_cause(children, ranks, first_rank);
  return cause ? std::optional(*cause + accelerator_hint()) : std::nullopt;
}

}  // namespace

void RankStatus::note_failure(const std::string& cause) {
  if (failure.front() == '\0') cause.copy(failure.data(), failure.size() - 1);
}

int count_in_fork(const std::function<int()>& count) {
  const pid_t pid = fork();
  if (pid < 0) throw_errno("fork to count the devices");
  if (pid == 0) {
    try {
      _exit(count());
    } catch (...) {
      _exit(0);
    }
  }
  Children child;
  child.add(0, pid);
  const int status = child.wait(60s) ? child.endings().front().status : 0;
  return WIFEXITED(status) ? WEXITSTATUS(status) : 0;
}

void fork_ranks(const Placement& first, Descriptor listener, const RankMain& body) {
  make_fork_safe();
  const auto count = static_cast<std::size_t>(first.local_size);
  const std::size_t size = count * sizeof(RankStatus);
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw_errno("map memory for the ranks");
  const std::shared_ptr<void> mapping(memory, [size](void* start) { munmap(start, size); });
  const std::span ranks(static_cast<RankStatus*>(memory), count);
  Children children;

  flush_output();  // Or each rank would print what is buffered.
  const pid_t caller = getpid();
  for (int local_rank = 0; RankStatus& status : ranks) {
    const pid_t pid = fork();
    if (pid < 0) throw_errno("fork a rank");
    if (pid == 0) {
      die_with_parent(caller, local_rank == 0 ? "fulmen: error: the caller of ddp_spawn died\n" : nullptr);
      run_rank(sibling(first, local_rank), std::move(listener), status, body);
    }
    children.add(first.rank + local_rank++, pid);
    listener = Descriptor();
  }
  if (const std::optional<std::string> cause = supervise(children, ranks, first.rank)) {
    report(MessageLevel::error, *cause);
    note_reported(*cause);
    throw JobError(*cause);
  }
}

}  // namespace fulmen::detail
