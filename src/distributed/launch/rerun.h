#pragma once

#include <filesystem>
#include <optional>
#include <unistd.h>

#include "distributed/launch/placement.h"

// Starts the ranks of `ddp`, each of which runs the program from the start of `main`.
namespace fulmen::detail {

/// How this process began. It is taken before `main`, which may change the folder, the arguments and the
/// seed, and a forked rank has its caller's.
struct Origin {
  pid_t process = getpid();
  pid_t parent = getppid();
  std::filesystem::path folder;
  std::vector<std::string> arguments;
  std::uint64_t seed = 0;
  /// The place that this process was given, if another rank started it.
  std::optional<Placement> place;
  std::string parent_death_message;
};
const Origin& origin();

/// What a copy of this process gets beyond what this one began with.
struct Restart {
  std::vector<std::string> arguments = {};
  /// Each is "NAME=VALUE".
  std::vector<std::string> environment = {};
  /// A file to which its output and errors are added.
  std::filesystem::path log = {};
};
/// `name` is for an error.
pid_t run_again(const std::string& name, Restart more);

/// Starts a copy of this process, as it began, that takes `place`.
pid_t run_again(const Placement& place);

}  // namespace fulmen::detail
