#pragma once

#include <optional>
#include <string>

#include <fulmen/distributed/job.h>

#include "distributed/launch/kubeflow.h"
#include "distributed/launch/placement.h"

namespace fulmen::detail {

/// What a Trainer's options ask for.
struct JobRequest {
  std::optional<int> devices;
  std::optional<int> num_nodes;
  /// Kubeflow's, unless the program brings its own ranks.
  std::optional<Pods> pods;
  std::optional<Rendezvous> rendezvous;
  Strategy strategy = Strategy::ddp;
};

/// How that is to come about.
struct JobPlan {
  enum class Start : std::uint8_t {
    alone,
    /// Someone else has started the ranks.
    attach,
    /// This process is its node's first rank, and runs the program again for the others.
    rerun,
    /// This process forks its node's ranks; `place` is that of the first.
    fork,
  };

  Start start = Start::alone;
  Placement place;
  /// Whether a launcher has started every rank, and may have shown each its own device only.
  bool launched = false;
  /// What was detected and why, if anything was.
  std::string note;
};

/// Throws if the request conflicts with what a launcher has set up. It starts nothing.
JobPlan plan_job(const JobRequest& request);

}  // namespace fulmen::detail
