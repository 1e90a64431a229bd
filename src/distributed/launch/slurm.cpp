#include "distributed/launch/slurm.h"

#include <array>
#include <cerrno>
#include <fstream>
#include <iomanip>
#include <spawn.h>
#include <sstream>
#include <sys/wait.h>
#include <system_error>
#include <unistd.h>

#include <fulmen/core/error.h>
#include <fulmen/core/messages.h>

#include "base/core/environment.h"
#include "distributed/launch/rerun.h"

namespace fulmen::detail {
namespace {

/// "gpu[007-009,012]-r[1,3],cpu1" gives "gpu007-r1".
std::string first_host(std::string_view list) {
  std::string host;
  for (std::size_t i = 0; i < list.size() && list[i] != ',' && list[i] != ' '; ++i) {
    if (list[i] != '[') {
      host += list[i];
      continue;
    }
    const std::size_t close = list.find(']', i);
    if (close == std::string_view::npos) {
      throw Error("SLURM's host list ", std::quoted(list), " lacks a ]; set MASTER_ADDR");
    }
    host += list.substr(i + 1, list.find_first_of("-,]", i) - i - 1);
    i = close;
  }
  return host;
}

/// "2(x3),1" gives 2 for the nodes 0 to 2, and 1 for node 3.
int tasks_on_node(const std::string& counts, int node) {
  std::istringstream text(counts);
  for (int tasks = 0; text >> tasks; text.ignore(1)) {
    int nodes = 1;
    if (text.peek() == '(') (text.ignore(2) >> nodes).ignore(1);
    node -= nodes;
    if (node < 0) return tasks;
  }
  throw Error("SLURM_STEP_TASKS_PER_NODE is ", std::quoted(counts), ", which does not cover this node");
}

/// Empty if the process cannot be seen, as from a container.
std::optional<bool> has_terminal(pid_t process) {
  std::string status;  // "id (name) state parent group session terminal ..."
  std::getline(std::ifstream(concat("/proc/", process, "/stat")), status);
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string skipped;
  int terminal = 0;
  fields >> skipped >> skipped >> skipped >> skipped >> terminal;
  return fields ? std::optional(terminal != 0) : std::nullopt;
}

/// Under `srun --pty bash` only the first task has a terminal, so a program typed there starts once. The
/// variable alone does not tell: the steps that are started from that shell inherit it, but not the terminal.
bool typed_in_shell() {
  if (!variable("SLURM_PTY_PORT") || number_variable("SLURM_PROCID").value_or(0) != 0) return false;
  const std::optional<int> task = number_variable("SLURM_TASK_PID");
  if (task == (origin().place ? origin().parent : origin().process)) return false;  // `srun --pty ./train`
  return has_terminal(task.value_or(getpid())).value_or(has_terminal(getpid()).value_or(false));
}

}  // namespace

std::optional<Placement> slurm_step() {
  const std::optional<std::string> step = variable("SLURM_STEP_ID");
  const std::optional<int> tasks = number_variable("SLURM_STEP_NUM_TASKS");
  if (!step || !tasks || *tasks == 1 || typed_in_shell()) return std::nullopt;
  Placement place{.rank = number_variable("SLURM_PROCID").value_or(-1),
                  .world_size = *tasks,
                  .local_rank = number_variable("SLURM_LOCALID").value_or(0),
                  .node_rank = number_variable("SLURM_NODEID").value_or(0),
                  .num_nodes = number_variable("SLURM_STEP_NUM_NODES").value_or(1)};
  place.local_size =
      tasks_on_node(variable("SLURM_STEP_TASKS_PER_NODE").value_or(concat(*tasks)), place.node_rank);
  place.token = concat("slurm-", variable("SLURM_JOB_ID").value_or(""), '.', *step, '.',
                       variable("SLURM_RESTART_COUNT").value_or("0"));
  place.address = first_host(variable("SLURM_STEP_NODELIST").value_or(""));
  return place;
}

std::string slurm_first_host() {
  return first_host(variable("SLURM_JOB_NODELIST").value_or(""));
}

std::optional<std::string> slurm_job() {
  const std::optional<int> array = number_variable("SLURM_ARRAY_JOB_ID");
  const std::optional<int> task = number_variable("SLURM_ARRAY_TASK_ID");
  if (array && task) return concat(*array, '_', *task);
  const std::optional<int> job = number_variable("SLURM_JOB_ID");
  return job ? std::optional(concat(*job)) : std::nullopt;
}

void slurm_requeue() {
  std::array<std::string, 3> words = {"scontrol", "requeue", slurm_job().value_or("")};
  const std::array<char*, 4> arguments = {words[0].data(), words[1].data(), words[2].data(), nullptr};
  rank_zero_info(concat("requeueing job ", words[2]));
  pid_t pid = 0;
  int status = 0;
  const int error = posix_spawnp(&pid, arguments[0], nullptr, nullptr, arguments.data(), environ);
  while (error == 0 && waitpid(pid, &status, 0) < 0 && errno == EINTR) {
  }
  // A requeue ends the job's processes with SIGTERM, and scontrol may be among them.
  if (error == 0 && (!WIFEXITED(status) || WEXITSTATUS(status) == 0)) return;
  rank_zero_warn(
      concat("could not requeue the job (scontrol: ",
             error != 0 ? std::generic_category().message(error) : concat("status ", WEXITSTATUS(status)),
             "). The checkpoint is kept: run `scontrol requeue ", words[2],
             "` on a login node, or submit again with that file as ckpt_path"));
}

}  // namespace fulmen::detail
