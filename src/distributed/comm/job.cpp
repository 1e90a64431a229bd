#include "distributed/comm/job.h"

#include <csignal>

#include "base/core/messages.h"
#include "base/core/resources.h"
#include "distributed/launch/children.h"
#include "distributed/launch/fork.h"
#include "distributed/launch/rerun.h"
#include "distributed/transport/rendezvous.h"

namespace fulmen::detail {
namespace {

using namespace std::chrono_literals;

/// Never destroyed: the backends' threads must not be joined while the process exits.
struct DdpJob final : Supervisor {
  std::optional<std::string> find_death() override {
    for (const Children::Ending& ending : children.endings()) {
      if (ending.status != 0 || !joined) return ending.text();
    }
    return std::nullopt;
  }

  void on_failure(const std::string& cause, bool announces) override {
    // A rank that does not catch a failure ends at once. That is no news to one that is still handling it.
    const auto now = std::chrono::steady_clock::now();
    if (now < quiet_until.exchange(now + 2s)) return;
    if (announces) report(MessageLevel::error, cause);
    note_reported(cause);
    report_parent_death(false);
  }

  void clean_up(bool rank_zero_silent) override {
    failed = true;
    children.kill_all();
    // Whoever started the job waits for its first process, which cannot end itself.
    const bool started_by_rank_zero = origin().place && origin().place->node_rank == 0;
    if (rank_zero_silent && started_by_rank_zero && getppid() == origin().parent) {
      kill(origin().parent, SIGKILL);
    }
  }

  pid_t owner = getpid();
  /// Those of the latest Trainer call.
  JobSettings settings;
  Children children;
  std::unique_ptr<Group> group;
  std::atomic<bool> joined = false;
  std::atomic<bool> failed = false;
  std::atomic<std::chrono::steady_clock::time_point> quiet_until = {};
};
DdpJob* ddp_job = nullptr;

/// The caller of `ddp_spawn` watches the processes and announces a failure, so a rank only notes its cause.
struct SpawnedRank final : Supervisor {
  explicit SpawnedRank(RankStatus& shared) : status(shared) {}
  void on_failure(const std::string& cause, bool /*announces*/) override { status.note_failure(cause); }
  RankStatus& status;
};

void leave_at_exit(int status, void* /*unused*/) {
  if (ddp_job->owner != getpid()) return;
  if (ddp_job->group) ddp_job->group->leave();
  std::fflush(stdout);
  const bool in_time = ddp_job->children.wait(status == 0 ? ddp_job->settings.timeout : 2s);
  ddp_job->children.kill_all();
  if (status != 0) return;
  if (!in_time) report(MessageLevel::error, "the other ranks did not leave main within the timeout");
  for (const Children::Ending& ending : ddp_job->children.endings()) {
    if (ending.status != 0 && !ddp_job->failed.exchange(true)) report(MessageLevel::error, ending.text());
  }
  if (!ddp_job->failed && in_time) return;
  std::fflush(nullptr);
  _exit(1);
}

void start_ddp_job(Placement place, bool starts_ranks, const JobSettings& settings) {
  const StandardStreamGuard streams;
  Descriptor listener = prepare_rendezvous(place);
  ddp_job = new DdpJob;
  ddp_job->settings = settings;
  on_exit(leave_at_exit, nullptr);
  std::fflush(stdout);
  try {
    for (int local_rank = 1; starts_ranks && local_rank < place.local_size; ++local_rank) {
      ddp_job->children.add(place.rank + local_rank, run_again(sibling(place, local_rank)));
    }
    ddp_job->group = std::make_unique<Group>(place, ddp_job->settings, std::move(listener), *ddp_job);
  } catch (...) {
    ddp_job->children.kill_all();  // The program may go on, and they would wait for it.
    throw;
  }
  ddp_job->joined = true;
  ddp_job->group->set_in_call(false);
}

}  // namespace

Group& ddp_group(const JobPlan& plan, const JobSettings& settings) {
  if (ddp_job == nullptr) start_ddp_job(plan.place, plan.start == JobPlan::Start::rerun, settings);
  if (!ddp_job->group) throw JobError("the ranks failed to meet earlier; start the job again");
  if (ddp_job->group->size() != plan.place.world_size) {
    throw Error("Trainer: the options ask for ", plan.place.world_size, " ranks, but this process is one of ",
                ddp_job->group->size(),
                " already; under ddp the ranks last until exit, so use ddp_spawn to vary their number");
  }
  report_parent_death(true);
  ddp_job->settings = settings;
  ddp_job->quiet_until = std::chrono::steady_clock::time_point();
  return *ddp_job->group;
}

void leave_ddp_group() {
  if (ddp_job == nullptr || !ddp_job->group) return;
  report_parent_death(false);
  ddp_job->group->leave();
  ddp_job->children.wait(5s);
}

Descriptor spawn_ranks(Placement first, const JobSettings& settings, const RankBody& body) {
  if (ddp_job != nullptr || origin().place) {
    throw Error("ddp_spawn cannot fork a process that is a rank of a ddp job; use one strategy throughout");
  }
  Descriptor listener = prepare_rendezvous(first);
  Descriptor result = file_in_memory("fulmen-result");
  fork_ranks(first, std::move(listener), [&](const Placement& place, Descriptor own, RankStatus& status) {
    // Never destroyed, as under ddp.
    Group& group = *new Group(place, settings, std::move(own), *new SpawnedRank(status));
    status.joined = true;
    body(group, result);
    status.done = true;
    group.set_in_call(false);
    group.leave();
  });
  return result;
}

}  // namespace fulmen::detail
