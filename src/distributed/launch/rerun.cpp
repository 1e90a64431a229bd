#include "distributed/launch/rerun.h"

#include <cstdlib>
#include <fcntl.h>
#include <fstream>
#include <iomanip>
#include <spawn.h>
#include <sstream>

#include <ATen/CPUGeneratorImpl.h>

#include "base/core/environment.h"
#include "base/core/files.h"
#include "base/core/messages.h"
#include "base/core/random.h"
#include "distributed/launch/children.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

// It holds the job's secret. Unlike its arguments, a process's environment is hidden from other users.
constexpr const char* handover_variable = "FULMEN_HANDOVER";
// A copy enters its folder by itself, as posix_spawn can do that only from glibc 2.29 on.
constexpr const char* folder_variable = "FULMEN_HANDOVER_FOLDER";

std::string handover_text(const Origin& origin, const Placement& place) {
  std::string text =
      concat(getpid(), ' ', origin.seed, ' ', place.rank, ' ', place.world_size, ' ', place.local_rank, ' ',
             place.local_size, ' ', place.node_rank, ' ', place.num_nodes, ' ', place.agent_store, ' ',
             std::quoted(place.address), ' ', std::quoted(place.token), ' ', std::quoted(place.secret));
  for (const int port : place.ports) text += concat(' ', port);
  return text;
}

/// Empty if there is none. Another copy of Fulmen may have unset the variable that the process began with.
std::string find_handover() {
  // A process that must not be dumped cannot read the file below.
  if (std::string text = raw_variable(handover_variable); !text.empty()) return text;
  const std::string start = concat(handover_variable, '=');
  std::ifstream environment("/proc/self/environ");
  for (std::string entry; std::getline(environment, entry, '\0');) {
    if (entry.starts_with(start)) return entry.substr(start.size());
  }
  return {};
}

void read_handover(Origin& origin) {
  const std::string handover = find_handover();
  if (handover.empty()) return;
  Placement& place = origin.place.emplace();
  std::istringstream text(handover);
  text >> origin.parent >> origin.seed >> place.rank >> place.world_size >> place.local_rank >>
      place.local_size >> place.node_rank >> place.num_nodes >> place.agent_store >>
      std::quoted(place.address) >> std::quoted(place.token) >> std::quoted(place.secret);
  place.ports.assign(std::istream_iterator<int>(text), {});
  set_process_rank(place.rank);
}

/// Only the first copy of Fulmen in a process does this.
void take_over(Origin& origin) {
  const Placement& place = *origin.place;
  unsetenv(handover_variable);  // What this rank starts is not a rank.
  // A program that never seeds must still make the same random data on every rank.
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.set_current_seed(origin.seed);
  origin.parent_death_message = concat("fulmen: error: rank ", place.rank - place.local_rank, " died\n");
  die_with_parent(origin.parent, place.local_rank == 1 ? origin.parent_death_message.c_str() : nullptr);
}

// Before main.
[[maybe_unused]] const Origin& origin_before_main = origin();  // NOLINT(*-throwing-static-initialization)

}  // namespace

const Origin& origin() {
  static const Origin* const instance = [] {
    auto* made = new Origin;
    std::error_code ignored;
    if (const std::string folder = raw_variable(folder_variable); !folder.empty()) {
      fs::current_path(folder, ignored);
      unsetenv(folder_variable);
    }
    made->folder = fs::current_path(ignored);
    std::ifstream command("/proc/self/cmdline");
    for (std::string argument; std::getline(command, argument, '\0');) made->arguments.push_back(argument);
    made->seed = global_seed();
    read_handover(*made);
    if (made->place && variable(handover_variable)) take_over(*made);
    return made;
  }();
  return *instance;
}

pid_t run_again(const Placement& place) {
  return run_again(concat("rank ", place.rank),
                   {.environment = {concat(handover_variable, '=', handover_text(origin(), place))}});
}

pid_t run_again(const std::string& name, Restart more) {
  auto& [arguments, environment, log] = more;
  arguments.insert(arguments.begin(), origin().arguments.begin(), origin().arguments.end());
  environment.push_back(concat(folder_variable, '=', origin().folder.string()));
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

  // In any other folder, a trial's relative paths would name other files.
  if (!log.empty() && access(origin().folder.c_str(), X_OK) != 0) {
    throw_errno(concat("start ", name, " in ", origin().folder));
  }

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  if (!log.empty()) {
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_APPEND | O_CREAT,
                                     0666);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  }
  pid_t pid = 0;
  const int failure = posix_spawn(&pid, program.c_str(), &actions, nullptr, pointers(arguments).data(),
                                  pointers(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  errno = failure;
  if (failure != 0) throw_errno("start " + name);
  return pid;
}

}  // namespace fulmen::detail
