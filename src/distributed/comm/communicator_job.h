#pragma once

#include "distributed/comm/group.h"
#include "distributed/launch/job_plan.h"

namespace fulmen::detail {

/// The ranks of a communicator that the program has given. Unlike those of `ddp`, they belong to one Trainer,
/// so a process can be in several such jobs.
class CommunicatorJob final : public Supervisor {
 public:
  struct Leave {
    void operator()(CommunicatorJob* job) const;
  };
  using Pointer = std::unique_ptr<CommunicatorJob, Leave>;

  /// Collective.
  static Pointer join(const Communicator& ranks, const JobRequest& request, const JobSettings& settings);

  JobPlan plan() const;
  Group& group() { return *group_; }
  void on_failure(const std::string& cause, bool announces) override;

 private:
  explicit CommunicatorJob(JobSettings settings) : settings_(std::move(settings)) {}

  JobSettings settings_;
  std::optional<Group> group_;
};

}  // namespace fulmen::detail
