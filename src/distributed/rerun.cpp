#include "distributed/rerun.h"

#include <csignal>
#include <cstdlib>
#include <fcntl.h>
#include <fstream>
#include <iomanip>
#include <spawn.h>
#include <sstream>
#include <unistd.h>

#include <ATen/CPUGeneratorImpl.h>

#include "core/environment.h"
#include "core/messages.h"
#include "core/random.h"
#include "core/resources.h"
#include "distributed/children.h"
#include "distributed/rendezvous.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr const char* handover_variable = "FULMEN_HANDOVER";

/// How this process began, so that its copies can begin alike.
struct Origin {
  fs::path folder;
  std::vector<std::string> arguments;
  std::uint64_t seed = 0;
  std::optional<Placement> place;
  pid_t parent = 0;
  /// What to say if the parent dies.
  std::string last_words;
};

std::string handover_text(const Origin& origin, const Placement& place) {
  std::string text =
      concat(getpid(), ' ', origin.folder, ' ', origin.seed, ' ', place.rank, ' ', place.world_size, ' ',
             place.local_rank, ' ', place.local_size, ' ', place.node_rank, ' ', place.num_nodes, ' ',
             place.agent_store, ' ', std::quoted(place.address), ' ', std::quoted(place.token));
  for (const int port : place.ports) text += concat(' ', port);
  return text;
}

void take_over(Origin& origin, const std::string& handover) {
  Placement& place = origin.place.emplace();
  std::istringstream text(handover);
  text >> origin.parent >> origin.folder >> origin.seed >> place.rank >> place.world_size >>
      place.local_rank >> place.local_size >> place.node_rank >> place.num_nodes >> place.agent_store >>
      std::quoted(place.address) >> std::quoted(place.token);
  place.ports.assign(std::istream_iterator<int>(text), {});
  unsetenv(handover_variable);  // What this rank starts is not a rank.

  set_process_rank(place.rank);
  std::error_code ignored;
  fs::current_path(origin.folder, ignored);
  // A program that never seeds must still make the same random data on every rank.
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.set_current_seed(origin.seed);
  origin.last_words = concat("fulmen: error: rank ", place.rank - place.local_rank, " died\n");
  follow_parent(origin.parent, place.local_rank == 1 ? origin.last_words.c_str() : nullptr);
}

const Origin& origin() {
  static const Origin* const instance = [] {
    auto* made = new Origin;
    std::error_code ignored;
    made->folder = fs::current_path(ignored);
    std::ifstream command("/proc/self/cmdline");
    for (std::string argument; std::getline(command, argument, '\0');) made->arguments.push_back(argument);
    made->seed = global_seed();
    if (const auto handover = variable(handover_variable)) take_over(*made, *handover);
    return made;
  }();
  return *instance;
}

// Before main, which may change the folder, the arguments and the seed.
[[maybe_unused]] const Origin& origin_before_main = origin();  // NOLINT(*-throwing-static-initialization)

pid_t run_again(const Placement& place) {
  std::vector<std::string> arguments = origin().arguments;
  std::vector<std::string> environment = {concat(handover_variable, '=', handover_text(origin(), place))};
  for (char** entry = environ; *entry != nullptr; ++entry) environment.emplace_back(*entry);
  const auto pointers = [](std::vector<std::string>& texts) {
    std::vector<char*> list;
    list.reserve(texts.size() + 1);
    for (std::string& text : texts) list.push_back(text.data());
    list.push_back(nullptr);
    return list;
  };
  // By its name if it still has it, so that `ps` shows that; a rebuild may have replaced the file.
  std::error_code error;
  fs::path program = fs::read_symlink("/proc/self/exe", error);
  if (!fs::equivalent(program, "/proc/self/exe", error)) program = "/proc/self/exe";

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  pid_t pid = 0;
  const int failure = posix_spawn(&pid, program.c_str(), &actions, nullptr, pointers(arguments).data(),
                                  pointers(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  errno = failure;
  if (failure != 0) throw_errno(concat("start rank ", place.rank));
  return pid;
}

/// Never destroyed: the backends' threads must not be joined while the process exits.
struct Job {
  pid_t owner = getpid();
  std::chrono::milliseconds timeout{};
  Children children;
  std::unique_ptr<Group> group;
  std::atomic<bool> met = false;
  std::atomic<bool> failed = false;
};
Job* lasting_job = nullptr;

Supervision supervise(Job& owned) {
  Supervision supervision;
  supervision.find_death = [&owned]() -> std::optional<std::string> {
    for (const Children::Ending& ending : owned.children.endings()) {
      if (ending.status != 0 || !owned.met) return ending.text();
    }
    return std::nullopt;
  };
  supervision.clean_up = [&owned](bool rank_zero_silent) {
    owned.failed = true;
    owned.children.kill_all();
    // Whoever started the job waits for its first process, which cannot end itself.
    const bool started_by_rank_zero = origin().place && origin().place->node_rank == 0;
    if (rank_zero_silent && started_by_rank_zero && getppid() == origin().parent) {
      kill(origin().parent, SIGKILL);
    }
  };
  supervision.learn = [](const std::string& cause) {
    speak_of_parents_death(false);
    note_reported(cause);
  };
  supervision.announce = [](const std::string& cause) {
    report(MessageLevel::error, cause);
    note_reported(cause);
  };
  return supervision;
}

void leave_at_exit(int status, void* /*unused*/) {
  if (lasting_job->owner != getpid()) return;
  if (lasting_job->group) lasting_job->group->leave();
  std::fflush(stdout);
  const bool in_time = lasting_job->children.wait(status == 0 ? lasting_job->timeout : 2s);
  lasting_job->children.kill_all();
  if (status != 0) return;
  if (!in_time) report(MessageLevel::error, "the other ranks did not leave main within the timeout");
  for (const Children::Ending& ending : lasting_job->children.endings()) {
    if (ending.status != 0 && !lasting_job->failed.exchange(true)) report(MessageLevel::error, ending.text());
  }
  if (!lasting_job->failed && in_time) return;
  std::fflush(nullptr);
  _exit(1);
}

}  // namespace

const std::optional<Placement>& inherited_place() {
  return origin().place;
}

bool has_lasting_group() {
  return lasting_job != nullptr;
}

Group& lasting_group(const JobPlan& plan, const JobSettings& settings) {
  if (lasting_job == nullptr) {
    const StandardStreamGuard streams;
    Placement place = plan.place;
    expect_room_to_meet(place);
    Descriptor door = place.rank == 0 ? open_door(place) : Descriptor();
    if (door && !place.agent_store) place.ports = {local_port(door)};
    lasting_job = new Job;
    on_exit(leave_at_exit, nullptr);
    std::fflush(stdout);
    try {
      for (int local_rank = 1; plan.start == JobPlan::Start::rerun && local_rank < place.local_size;
           ++local_rank) {
        lasting_job->children.add(place.rank + local_rank, run_again(sibling(place, local_rank)));
      }
      lasting_job->group = std::make_unique<Group>(place, settings, std::move(door), supervise(*lasting_job));
    } catch (...) {
      lasting_job->children.kill_all();  // The program may go on, and they would wait for it.
      throw;
    }
    lasting_job->met = true;
    lasting_job->group->engage(false);
  }
  if (!lasting_job->group) throw JobError("the ranks failed to meet earlier; start the job again");
  if (lasting_job->group->size() != plan.place.world_size) {
    throw Error("Trainer: the options ask for ", plan.place.world_size, " ranks, but this process is one of ",
                lasting_job->group->size(),
                " already; under ddp the ranks last until exit, so use ddp_spawn to vary their number");
  }
  speak_of_parents_death(true);
  lasting_job->timeout = settings.timeout;
  lasting_job->group->set_timeout(settings.timeout);
  return *lasting_job->group;
}

void leave_lasting_group() {
  if (lasting_job == nullptr || !lasting_job->group) return;
  speak_of_parents_death(false);
  lasting_job->group->leave();
  lasting_job->children.wait(5s);
}

}  // namespace fulmen::detail
