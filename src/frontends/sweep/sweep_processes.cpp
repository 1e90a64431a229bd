#include "frontends/sweep/sweep_processes.h"

#include <sys/wait.h>
#include <thread>

#include <fulmen/core/messages.h>

#include "base/core/text.h"
#include "distributed/launch/cores.h"
#include "distributed/launch/launchers.h"
#include "distributed/launch/rerun.h"

namespace fulmen::detail {
namespace {

using namespace std::chrono_literals;

/// A trial that is killed from outside resumes. One that is killed this often has probably run out of memory.
constexpr int most_kills = 3;

/// The last error that a trial has printed, or else how it has ended.
std::string cause_of(int status, const std::string& log) {
  if (WIFSIGNALED(status)) return "it was killed by " + signal_name(WTERMSIG(status));
  constexpr std::string_view mark = "fulmen: error: ";
  const std::size_t found = log.rfind(mark);
  if (found == std::string::npos) return concat("it exited with status ", WEXITSTATUS(status));
  return log.substr(found + mark.size(), log.find('\n', found) - found - mark.size());
}

bool is_kill(const std::string& cause) {
  return cause.ends_with(" died") ||
         std::ranges::any_of(std::array{"SIGHUP", "SIGINT", "SIGKILL", "SIGTERM"},
                             [&](const char* name) { return cause.find(name) != std::string::npos; });
}

}  // namespace

TrialProcesses::TrialProcesses(const SweepPlan& plan, const SweepFolder& folder, int ranks_per_trial)
    : plan_(plan), folder_(folder) {
  if (const std::optional<Launch> launch = detect_launch(detect_pods())) {
    throw Error(launch->launcher, " has started ", launch->place.world_size,
                " ranks, but a sweep starts its trials itself; run it once, and set trainer.devices");
  }
  if (plan.parallel == 1 || variable("OMP_NUM_THREADS")) return;
  environment_ = {concat("OMP_NUM_THREADS=",
                         std::max<std::int64_t>(1, usable_cores() / plan.parallel / ranks_per_trial))};
}

bool TrialProcesses::run(std::vector<std::size_t> trials, std::int64_t rung, bool leaves_early) {
  while (true) {
    stop_if_signalled();
    running_.remove_if([&](Running& one) {
      const std::vector<Children::Ending> endings = one.process.endings();
      if (!endings.empty() && !conclude(one, endings.front().status, rung)) trials.push_back(one.trial);
      return !endings.empty();
    });
    std::erase_if(trials, [&](std::size_t trial) {
      return std::ssize(running_) < plan_.parallel && start(trial, rung);
    });
    if (running_.empty() && (trials.empty() || leaves_early)) return trials.empty();
    std::this_thread::sleep_for(running_.empty() ? 250ms : 20ms);
  }
}

bool TrialProcesses::start(std::size_t trial, std::int64_t rung) {
  std::optional<JobLock> claim = folder_.claim(trial);
  if (!claim) return false;
  if (folder_.result(trial, rung)) return true;
  const std::string name = SweepPlan::name_of(trial);
  const std::filesystem::path log = folder_.log_of(trial);
  rank_zero_info(concat("starting ", name, ": ", printable(setting_text(plan_.trials()[trial]))));
  Running& started = running_.emplace_back();
  started.trial = trial;
  started.claim = std::move(claim);
  started.log_start = contents_of(log).size();
  started.process.add(
      0, run_again(name, {.arguments = {concat("--sweep.as_trial=[", trial, ',', rung, ',', getpid(), ']')},
                          .environment = environment_,
                          .log = log}));
  return true;
}

bool TrialProcesses::conclude(const Running& ended, int status, std::int64_t rung) {
  if (folder_.result(ended.trial, rung)) return true;
  const std::string log = contents_of(folder_.log_of(ended.trial));
  const std::string cause = cause_of(status, log.substr(std::min(ended.log_start, log.size())));
  if (WIFEXITED(status) && WEXITSTATUS(status) == sweep_has_changed) {
    throw Error(
        "the sweep's files have changed while it ran; put them back, and run the same command again: ",
        cause);
  }
  const bool resumes = is_kill(cause) && ++kills_[ended.trial] < most_kills;
  rank_zero_warn(concat(SweepPlan::name_of(ended.trial), resumes ? " will resume: " : " has failed: ",
                        printable(cause), "; see ", folder_.log_of(ended.trial)));
  if (!resumes) folder_.record(ended.trial, rung, {.error = cause});
  return !resumes;
}

void TrialProcesses::stop_if_signalled() {
  const int signal = SignalCatcher::caught();
  if (signal == 0) return;
  for (Running& one : running_) one.process.send(SIGTERM);
  for (Running& one : running_) one.process.wait(1h);
  SignalCatcher::raise_afterwards(signal);
  rank_zero_info("the sweep is interrupted; run the same command again to go on");
  throw Error("the sweep got ", signal_name(signal));
}

}  // namespace fulmen::detail
