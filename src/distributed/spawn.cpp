#include "distributed/spawn.h"

#include <algorithm>
#include <array>
#include <iostream>
#include <span>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <torch/types.h>

#include "core/messages.h"
#include "core/random.h"
#include "distributed/children.h"
#include "distributed/fork_safety.h"
#include "distributed/job_plan.h"
#include "distributed/rendezvous.h"
#include "distributed/rerun.h"
#include "distributed/signals.h"

namespace fulmen::detail {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/// What each rank tells the caller, in memory that they share.
class Reports {
 public:
  struct Report {
    std::atomic<bool> alive;
    std::atomic<bool> joined;
    std::atomic<bool> done;
    std::array<char, 8189> failure;
  };

  explicit Reports(int ranks) {
    const auto count = static_cast<std::size_t>(ranks);
    void* memory =
        mmap(nullptr, count * sizeof(Report), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw_errno("map memory for the ranks");
    all = {static_cast<Report*>(memory), count};
  }
  Reports(const Reports&) = delete;
  Reports& operator=(const Reports&) = delete;
  ~Reports() { munmap(all.data(), all.size_bytes()); }

  std::span<Report> all;
};

void note_failure(Reports::Report& report, const std::string& cause) {
  if (report.failure.front() == '\0') cause.copy(report.failure.data(), report.failure.size() - 1);
}

void flush_output() {
  std::cout.flush();
  std::fflush(nullptr);
}

[[noreturn]] void end_rank(int status) {
  flush_output();
  _exit(status);
}

[[noreturn]] void run_rank(const Placement& place, const JobSettings& settings, Descriptor door,
                           const RankBody& body, const Descriptor& result, Reports::Report& report) {
  SignalCatcher::expect_repeats();  // From the terminal, and again from the caller.
  set_process_rank(place.rank);
  // The caller's destructors and exit handlers are not this rank's to run, even if a hook calls exit.
  on_exit([](int status, void*) { end_rank(status); }, nullptr);
  try {
    // These take the locks that a fork beside another thread is likeliest to have left locked.
    set_global_random_state(global_random_state());
    torch::ones({1U << 16U}).sum();
    // LibTorch replaces its thread pool at the first use after a fork, which autograd's threads would race
    // for.
    at::init_num_threads();
    report.alive = true;

    Supervision supervision;
    supervision.announce = [](const std::string&) {};  // The caller does that, once.
    supervision.learn = [&report](const std::string& cause) { note_failure(report, cause); };
    Group& group = *new Group(place, settings, std::move(door), supervision);
    report.joined = true;
    body(group, result);
    report.done = true;
    group.engage(false);
    group.leave();
    end_rank(0);
  } catch (const JobError& error) {
    note_failure(report, error.what());
  } catch (...) {
    note_failure(report, concat("rank ", place.rank, " failed: ", describe(std::current_exception())));
  }
  end_rank(1);
}

/// Waits until all have ended, or one has failed and the rest have had a moment to follow.
void supervise(Children& children, std::span<const Reports::Report> reports, int first_rank) {
  const auto start = Clock::now();
  auto undisturbed = start;
  bool forwarded = false;
  while (!children.wait(20ms)) {
    // Ranks that have yet to meet heed no signal, and have nothing to save.
    if (const int signal = SignalCatcher::caught_termination(); signal == 0) {
      undisturbed = Clock::now();
    } else if (Clock::now() - undisturbed > 1s &&
               std::ranges::any_of(reports, [](const auto& report) { return !report.joined; })) {
      SignalCatcher::raise_afterwards(signal);
      throw JobError("the job got ", signal_name(signal), " before its ranks had met");
    }
    if (SignalCatcher::caught() != 0 && !std::exchange(forwarded, true)) {
      children.send(SignalCatcher::caught());
    }
    for (const Children::Ending& ending : children.endings()) {
      if (reports[static_cast<std::size_t>(ending.rank - first_rank)].done) continue;
      children.wait(1s);
      return;
    }
    const auto stuck = std::ranges::find_if(reports, [](const auto& report) { return !report.alive; });
    if (stuck != reports.end() && Clock::now() - start > 8s) {
      throw JobError("rank ", first_rank + (stuck - reports.begin()),
                     " did not report in after the fork; another "
                     "thread probably held a lock, so pause such threads around the call, or use ddp");
    }
  }
}

/// A rank that ended without a word is the cause; the others only saw it go.
std::optional<std::string> find_cause(Children& children, std::span<const Reports::Report> reports,
                                      int first_rank) {
  std::optional<std::string> said;
  for (const Children::Ending& ending : children.endings()) {
    const Reports::Report& report = reports[static_cast<std::size_t>(ending.rank - first_rank)];
    if (report.done) continue;
    if (report.failure.front() == '\0' || WIFSIGNALED(ending.status)) return ending.text();
    if (!said) said = report.failure.data();
  }
  return said;
}

}  // namespace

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

Descriptor spawn_ranks(Placement first, const JobSettings& settings, const RankBody& body) {
  if (has_lasting_group() || inherited_place()) {
    throw Error("ddp_spawn cannot fork a process that is a rank of a ddp job; use one strategy throughout");
  }
  expect_room_to_meet(first);
  make_fork_safe();
  Descriptor door = first.rank == 0 && first.world_size > 1 ? open_door(first) : Descriptor();
  if (door && !first.agent_store) first.ports = {local_port(door)};
  Descriptor result(memfd_create("fulmen-result", MFD_CLOEXEC));
  if (!result) throw_errno("make room for the ranks' result");
  const Reports reports(first.local_size);
  Children children;

  flush_output();  // Or each rank would print what is buffered.
  const pid_t caller = getpid();
  for (int local_rank = 0; local_rank < first.local_size; ++local_rank) {
    const pid_t pid = fork();
    if (pid < 0) throw_errno("fork a rank");
    if (pid == 0) {
      follow_parent(caller, local_rank == 0 ? "fulmen: error: the caller of ddp_spawn died\n" : nullptr);
      run_rank(sibling(first, local_rank), settings, std::move(door), body, result,
               reports.all[static_cast<std::size_t>(local_rank)]);
    }
    children.add(first.rank + local_rank, pid);
    door = Descriptor();
  }

  try {
    supervise(children, reports.all, first.rank);
    if (const auto cause = find_cause(children, reports.all, first.rank))
      throw JobError(*cause, accelerator_hint());
  } catch (const JobError& error) {
    report(MessageLevel::error, error.what());
    note_reported(error.what());
    throw;
  }
  return result;
}

}  // namespace fulmen::detail
