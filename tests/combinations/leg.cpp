#include "combinations/leg.h"

#include <csignal>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fulmen/callbacks/lambda.h>
#include <fulmen/checkpoint/weights.h>

#include "combinations/run.h"
#include "support/support.h"

namespace fulmen::testing {
namespace {

constexpr unsigned most_seconds = 60;

auto shared_counts() {
  void* memory = mmap(nullptr, sizeof(LegCounts), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  require(memory != MAP_FAILED, "there is memory to share");
  const auto unmap = [](LegCounts* counts) { munmap(counts, sizeof(LegCounts)); };
  return std::unique_ptr<LegCounts, decltype(unmap)>(new (memory) LegCounts(), unmap);
}

LambdaCallbackOptions in_every_hook(const Hook& hook) {
  using O = LambdaCallbackOptions;
  O options;
  // clang-format off
  for (const auto field : {
           &O::prepare_data, &O::setup, &O::on_load_checkpoint, &O::on_save_checkpoint, &O::on_fit_start,
           &O::on_sanity_check_start, &O::on_sanity_check_end, &O::on_train_start, &O::on_train_epoch_start,
           &O::on_train_batch_start, &O::on_before_zero_grad, &O::on_before_backward, &O::on_after_backward,
           &O::on_before_optimizer_step, &O::on_after_optimizer_step, &O::on_train_batch_end,
           &O::on_validation_start, &O::on_validation_epoch_start, &O::on_validation_batch_start,
           &O::on_validation_batch_end, &O::on_validation_epoch_end, &O::on_validation_end,
           &O::on_train_epoch_end, &O::on_train_end, &O::on_fit_end, &O::teardown}) {
    options.*field = hook;
  }
  // clang-format on
  return options;
}

[[noreturn]] void be_the_leg(const Choices& choices, const fs::path& folder, const Kill& kill,
                             LegCounts& counts, const fs::path& report) {
  // A process group of its own lets one signal reach the caller and its ranks, and nobody else.
  if (setpgid(0, 0) != 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0) _exit(1);
  alarm(most_seconds);
  const auto count = [&, group = getpid()](Context& ctx) {
    const std::int64_t call = ++counts.hook_calls.at(static_cast<std::size_t>(ctx.rank()));
    if (ctx.rank() != kill.rank || call != kill.call) return;
    counts.signalled = true;
    killpg(group, kill.signal);
  };
  LambdaCallbackOptions watch = in_every_hook(count);
  watch.on_load_checkpoint = [&](Context& ctx) {
    counts.resumed = true;
    count(ctx);
  };
  watch.on_train_batch_start = [&](Context& ctx) {
    if (kill.nan_at_step > 0 && ctx.global_step() >= kill.nan_at_step) {
      ctx.model().named_parameters()["head.bias"].detach().fill_(NAN);
      counts.spoilt = true;
    }
    count(ctx);
  };
  const std::string error = error_of([&] {
    fs::current_path(folder);
    write_checkpoint(fit_drawn(choices, watch), report);
    _exit(0);
  });
  write_text(report, error);
  _exit(2);
}

/// Waits for the leg's first process, ends the others, and returns how the first ended.
siginfo_t end_of(pid_t leader) {
  siginfo_t ending{};
  // It is not reaped yet, so that no other process can have the group's number.
  require(waitid(P_PID, static_cast<id_t>(leader), &ending, WEXITED | WNOWAIT) == 0, "the leg is a child");
  killpg(leader, SIGKILL);
  while (waitpid(-leader, nullptr, 0) > 0) {
  }
  require(waitpid(-1, nullptr, WNOHANG) < 0, "no process outlives its leg");
  return ending;
}

}  // namespace

Leg run_leg(const Choices& choices, const fs::path& folder, const Kill& kill) {
  fs::create_directories(folder);
  const fs::path report = fs::absolute("report");
  const auto counts = shared_counts();
  // Ranks whose caller has died become children of this process, which can then wait for them.
  require(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0, "orphans can be adopted");
  std::fflush(nullptr);
  const pid_t leader = fork();
  require(leader >= 0, "a leg can be forked");
  if (leader == 0) be_the_leg(choices, folder, kill, *counts, report);
  const siginfo_t ending = end_of(leader);

  Leg leg{.counts = *counts, .error = {}, .outcome = {}};
  const int status = ending.si_status;
  if (ending.si_code != CLD_EXITED) {
    if (status == SIGALRM) {
      leg.error = "it hangs";
    } else if (!counts->signalled || status != kill.signal) {
      leg.error = "it died of signal " + std::to_string(status);
    }
  } else if (status != 0) {
    leg.error = status == 2 ? read_text(report) : "it exited with status " + std::to_string(status);
  } else if (counts->signalled) {
    leg.error = "it outlived its signal";
  } else {
    leg.outcome = read_checkpoint(report);
  }
  return leg;
}

}  // namespace fulmen::testing
