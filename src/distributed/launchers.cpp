#include "distributed/launchers.h"

#include <fstream>
#include <sys/socket.h>
#include <unistd.h>

#include "core/files.h"
#include "core/random.h"
#include "distributed/slurm.h"
#include "distributed/sockets.h"

namespace fulmen::detail {
namespace {

// Taken before main, as the ranks of ddp_spawn have others in each call.
const pid_t own_process = getpid();
const pid_t parent_process = getppid();

int required(const char* name, const char* because) {
  const std::optional<int> number = number_variable(name);
  if (!number) throw Error(because, " is set, but ", name, " is not; set both or neither");
  return *number;
}

/// Fills in what a launcher leaves unsaid, taking the nodes to be alike.
Placement place_rank(int rank, int world_size, std::optional<int> local_rank, std::optional<int> local_size) {
  Placement place{.rank = rank, .world_size = world_size};
  place.local_size = std::max(1, local_size.value_or(local_rank.value_or(0) + 1));
  place.local_rank = local_rank.value_or(rank % place.local_size);
  place.node_rank = rank / place.local_size;
  place.num_nodes = (world_size + place.local_size - 1) / place.local_size;
  return place;
}

std::optional<Launch> plain_variables() {
  if (!variable("RANK") || !variable("WORLD_SIZE")) return std::nullopt;
  const int world_size = required("WORLD_SIZE", "RANK");
  std::optional<int> local_size = number_variable("LOCAL_WORLD_SIZE");
  if (!local_size && is_loopback(variable("MASTER_ADDR").value_or(""))) local_size = world_size;
  Launch launch{.place = place_rank(required("RANK", "WORLD_SIZE"), world_size, number_variable("LOCAL_RANK"),
                                    local_size),
                .launcher = "ranks in the environment",
                .evidence = "RANK"};
  launch.tells_local_size = local_size.has_value();
  Placement& place = launch.place;
  place.node_rank =
      number_variable("GROUP_RANK").value_or(number_variable("NODE_RANK").value_or(place.node_rank));
  if (const auto run = variable("TORCHELASTIC_RUN_ID")) {
    launch.launcher = "torchrun";
    launch.evidence = "TORCHELASTIC_RUN_ID";
    place.num_nodes = number_variable("GROUP_WORLD_SIZE").value_or(place.num_nodes);
    place.agent_store = variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
    place.token = "torchrun-" + *run;
  }
  choose_door(place, std::nullopt);
  return launch;
}

std::optional<Launch> open_mpi() {
  const char* evidence = "OMPI_COMM_WORLD_RANK";
  if (!variable(evidence)) return std::nullopt;
  Placement place = place_rank(required(evidence, evidence), required("OMPI_COMM_WORLD_SIZE", evidence),
                               number_variable("OMPI_COMM_WORLD_LOCAL_RANK"),
                               number_variable("OMPI_COMM_WORLD_LOCAL_SIZE"));
  place.token =
      "openmpi-" + variable("PMIX_NAMESPACE").value_or(variable("OMPI_MCA_ess_base_jobid").value_or(""));
  choose_door(place, slurm_first_host());
  return Launch{.place = place, .launcher = "Open MPI", .evidence = evidence};
}

std::optional<Launch> mpich() {
  const char* evidence = "MPI_LOCALRANKID";  // srun --mpi=pmi2 sets PMI_RANK too.
  if (!variable(evidence)) return std::nullopt;
  Placement place = place_rank(required("PMI_RANK", evidence), required("PMI_SIZE", evidence),
                               number_variable(evidence), number_variable("MPI_LOCALNRANKS"));
  // MPICH names no job. On one machine, the process at the other end of its socket stands for it.
  ucred proxy{};
  socklen_t size = sizeof proxy;
  if (place.one_machine()) {
    getsockopt(number_variable("PMI_FD").value_or(-1), SOL_SOCKET, SO_PEERCRED, &proxy, &size);
  }
  place.token = concat("mpich-", proxy.pid, '-', variable("SLURM_JOB_ID").value_or(""));
  choose_door(place, slurm_first_host());
  return Launch{.place = place, .launcher = "MPICH", .evidence = evidence};
}

std::optional<Launch> lsf() {
  const char* evidence = "JSM_NAMESPACE_RANK";
  if (!variable(evidence)) return std::nullopt;
  Placement place =
      place_rank(required(evidence, evidence), required("JSM_NAMESPACE_SIZE", evidence),
                 number_variable("JSM_NAMESPACE_LOCAL_RANK"), number_variable("JSM_NAMESPACE_LOCAL_SIZE"));
  place.token = "lsf-" + variable("LSB_JOBID").value_or("");
  std::ifstream slots(variable("LSB_DJOB_RANKFILE").value_or(""));
  std::string launch_node;
  std::string first_host;
  slots >> launch_node >> first_host;
  choose_door(place, first_host.empty() ? std::nullopt : std::optional(first_host));
  return Launch{.place = place, .launcher = "LSF", .evidence = evidence};
}

void check(const Launch& launch) {
  const Placement& place = launch.place;
  const OptionCheck check(launch.launcher);
  check.at_least(1, "the world size", place.world_size);
  check.that(place.rank >= 0 && place.rank < place.world_size, "the rank", place.rank,
             concat("from 0 to ", place.world_size - 1));
  check.that(place.local_size <= place.world_size, "the number of local ranks", place.local_size,
             concat("at most the world size, ", place.world_size));
  check.that(place.local_rank >= 0 && place.local_rank < place.local_size, "the local rank", place.local_rank,
             concat("from 0 to ", place.local_size - 1));
}

void check_port(std::string_view owner, std::string_view name, std::int64_t port) {
  OptionCheck(owner).that(port > 0 && port <= 0xffff, name, port, "from 1 to 65535");
}

}  // namespace

void choose_door(Placement& place, const std::optional<std::string>& first_host) {
  place.address =
      variable("MASTER_ADDR").value_or(place.one_machine() ? "127.0.0.1" : first_host.value_or(""));
  if (const std::optional<int> port = number_variable("MASTER_PORT")) {
    check_port("the environment", "MASTER_PORT", *port);
    place.ports = {*port};
    return;
  }
  place.ports.clear();
  // Below the range from which the kernel hands out ports. A job with no name has one try, as PyTorch's has.
  if (place.token == Placement().token) {
    place.ports = {29500};
    return;
  }
  for (std::uint64_t attempt = 0; attempt < 8; ++attempt) {
    place.ports.push_back(15000 + static_cast<int>(mix({hash_of(place.token), attempt}) % 14000));
  }
}

std::optional<Launch> detect_launch() {
  // SLURM comes last: the ranks of the others inherit its variables, which describe their launcher.
  for (const auto detect : {plain_variables, open_mpi, mpich, lsf, slurm_step}) {
    std::optional<Launch> launch = detect();
    if (!launch) continue;
    check(*launch);
    return launch->place.world_size > 1 ? launch : std::nullopt;
  }
  return std::nullopt;
}

// A number is "REQUEUES-PROCESS", and under a torchrun that restarts, "@AGENT" follows.
bool Attempt::follows(const std::string& earlier) const {
  const auto requeues = [](const std::string& text) { return text.substr(0, text.find('-')); };
  const auto agent = [](const std::string& text) {
    return text.substr(std::min(text.find('@'), text.size()));
  };
  return requeues(earlier) != requeues(number) || (earlier != number && agent(earlier) == agent(number));
}

std::optional<Attempt> detect_attempt() {
  const std::optional<std::string> job = slurm_job();
  const int requeues = number_variable("SLURM_RESTART_COUNT").value_or(0);
  const bool torchrun_restarts = number_variable("TORCHELASTIC_MAX_RESTARTS").value_or(0) > 0;
  if (!job && !torchrun_restarts) return std::nullopt;
  // torchrun's count of restarts leaves out those that other nodes caused, but each has new processes.
  return Attempt{
      .job =
          concat(job.value_or(concat("torchrun-", parent_process, '-', variable("MASTER_PORT").value_or(""))),
                 '-', hash_of(contents_of("/proc/self/cmdline"))),
      .number = torchrun_restarts ? concat(requeues, '-', own_process, '@', parent_process)
                                  : concat(requeues, "-0"),
      .certainly_first = requeues == 0 && !torchrun_restarts,
      .run_name = job ? "slurm_" + *job : ""};
}

Launch launch_from(const Rendezvous& given) {
  const auto narrow = [](std::optional<Count> count) {
    return count ? std::optional(static_cast<int>(*count)) : std::nullopt;
  };
  std::optional<int> local_size = narrow(given.local_size);
  if (!local_size && is_loopback(given.address)) local_size = static_cast<int>(given.world_size);
  Launch launch{.place = place_rank(static_cast<int>(given.rank), static_cast<int>(given.world_size),
                                    narrow(given.local_rank), local_size),
                .launcher = "the rendezvous option",
                .evidence = ""};
  launch.tells_local_size = local_size.has_value();
  check(launch);
  if (given.world_size > 1) check_port(launch.launcher, "the port", given.port);
  launch.place.address = given.address;
  launch.place.ports = {static_cast<int>(given.port)};
  return launch;
}

}  // namespace fulmen::detail
