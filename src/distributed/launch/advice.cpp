#include "distributed/launch/advice.h"

#include <algorithm>
#include <mutex>

#include <fulmen/core/error.h>
#include <fulmen/core/messages.h>

#include "base/core/environment.h"
#include "distributed/launch/cores.h"
#include "distributed/launch/signals.h"

namespace fulmen::detail {
namespace {

void advise_on_signals(int requeue_signal) {
  if (requeue_signal == 0 || !under_srun_torchrun()) return;
  const std::string name = signal_name(requeue_signal);
  const std::string handled =
      variable("TORCHELASTIC_SIGNALS_TO_HANDLE").value_or("SIGTERM,SIGINT,SIGHUP,SIGQUIT");
  if (handled.find(name) != std::string::npos) return;
  rank_zero_warn(
      concat(name,
             " from SLURM would kill torchrun, and with it the ranks before they have saved; give torchrun "
             "--signals-to-handle=",
             handled, ',', name, ", or set requeue_signal to 0"));
}

void advise_on_binding() {
  const std::optional<int> ranks = number_variable("OMPI_COMM_WORLD_LOCAL_SIZE");
  if (!ranks || *ranks < 1) return;
  const cpu_set_t allowed = allowed_cores();
  const int own = CPU_COUNT(&allowed);
  const int share = static_cast<int>(std::min<double>(unbound_cores(), core_quota())) / *ranks;
  if (own * 2 > share || variable("OMP_NUM_THREADS") == concat(own)) return;
  rank_zero_warn(concat("mpirun has bound each rank to ", own, own == 1 ? " core" : " cores",
                        ", where it could have ", share,
                        "; give mpirun --bind-to none, or set OMP_NUM_THREADS=", own, " if you mean that"));
}

}  // namespace

bool under_srun_torchrun() {
  return variable("TORCHELASTIC_RUN_ID") && variable("SLURM_STEP_ID");
}

void advise_on_launch(int requeue_signal) {
  static std::once_flag once;
  std::call_once(once, [&] {
    advise_on_signals(requeue_signal);
    advise_on_binding();
  });
}

}  // namespace fulmen::detail
