#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <fulmen/distributed/job.h>

#include "distributed/placement.h"

// What the environment says about who started this process.
namespace fulmen::detail {

/// A launcher that has started several ranks, this process among them.
struct Launch {
  Placement place;
  std::string launcher;
  /// The variable that gave it away.
  std::string evidence;
};

std::optional<Launch> detect_launch();
Launch launch_from(const Rendezvous& given);

/// One of the times that a launcher has started the same job.
struct Attempt {
  /// The same for all attempts, and for no other job or command.
  std::string job;
  std::string number;
  bool certainly_first = false;
  /// What to call the job's run, if it is not to be `version_N`.
  std::string run_name = {};
};
/// Empty unless the launcher is one that restarts jobs.
std::optional<Attempt> detect_attempt();

/// An environment variable, unless it is unset or blank.
std::optional<std::string> variable(const char* name);
std::optional<int> number_variable(const char* name);

/// Applies MASTER_ADDR and MASTER_PORT. Without a port, takes some that follow from the token.
void choose_door(Placement& place, const std::optional<std::string>& first_host);

}  // namespace fulmen::detail
