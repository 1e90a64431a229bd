#include "distributed/comm/communicator_job.h"

#include "base/core/messages.h"
#include "base/core/resources.h"
#include "distributed/transport/introductions.h"

namespace fulmen::detail {

CommunicatorJob::Pointer CommunicatorJob::join(const Communicator& ranks, const JobRequest& request,
                                               const JobSettings& settings) {
  const OptionCheck check("the communicator");
  check.at_least(1, "world_size", ranks.world_size);
  check.that(ranks.rank >= 0 && ranks.rank < ranks.world_size, "rank", ranks.rank,
             concat("from 0 to ", ranks.world_size - 1));
  check.that(ranks.all_gather || ranks.world_size == 1, "all_gather", "empty", "a function");
  if (request.rendezvous || request.strategy == Strategy::ddp_spawn) {
    throw Error("Trainer: the communicator gives the ranks, so leave ",
                request.rendezvous ? "rendezvous" : "strategy", " unset");
  }

  const StandardStreamGuard streams;
  Descriptor listener;
  const Placement place = introduce_ranks(ranks, settings.network_interface, listener);
  Pointer job(new CommunicatorJob(settings));
  job->group_.emplace(place, job->settings_, std::move(listener), *job).set_in_call(false);
  if (request.devices.value_or(place.local_size) != place.local_size ||
      request.num_nodes.value_or(place.num_nodes) != place.num_nodes) {
    throw Error("Trainer: the options ask for devices = ", request.devices.value_or(place.local_size),
                " and num_nodes = ", request.num_nodes.value_or(place.num_nodes),
                ", but the communicator has ", place.local_size, " and ", place.num_nodes,
                "; leave both options unset");
  }
  return job;
}

JobPlan CommunicatorJob::plan() const {
  return {.start = JobPlan::Start::attach, .place = group_->place(), .launched = true, .note = {}};
}

void CommunicatorJob::on_failure(const std::string& cause, bool announces) {
  if (announces) report(MessageLevel::error, cause);
  note_reported(cause);
}

void CommunicatorJob::Leave::operator()(CommunicatorJob* job) const {
  if (job->group_) job->group_->leave();
  // A backend's thread may wait for a dead rank for ever, so such a group is never destroyed.
  if (!job->group_ || job->group_->healthy()) delete job;
}

}  // namespace fulmen::detail
