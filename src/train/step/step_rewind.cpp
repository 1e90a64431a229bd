#include "train/step/step_rewind.h"

#include <fulmen/core/messages.h>

#include "distributed/comm/values.h"

namespace fulmen::detail {

void StepRewind::mark(std::vector<std::function<void()>> undo) {
  batch_start_.reset();
  std::vector<at::Generator> copies;
  std::ranges::transform(generators_, std::back_inserter(copies), &at::Generator::clone);
  (accumulation_.pending() == 0 ? group_start_ : batch_start_) = Mark{.progress = progress_,
                                                                      .counts = accumulation_.mark(),
                                                                      .generators = std::move(copies),
                                                                      .metrics = metrics_.mark_epoch(),
                                                                      .undo = std::move(undo)};
}

bool StepRewind::rewind(bool automatic_optimization) {
  StepPhase phase = learner_.abandon_batch();
  if (phase == StepPhase::stepped && progress_.due != Due::step_wrap_up) phase = StepPhase::backward;

  // Where the batch and its group began, in batches of the whole run.
  const std::optional<Mark>& latest = batch_start_ ? batch_start_ : group_start_;
  const std::int64_t batch =
      (phase != StepPhase::none && latest ? latest->progress : progress_).total_batches;
  std::int64_t group = batch;
  if (phase != StepPhase::none || accumulation_.pending() > 0) {
    group = group_start_ ? group_start_->progress.total_batches : -1;
  }

  // The file will have rank 0's weights. Gradients that any rank has begun to add to cannot be taken back.
  using Place = std::tuple<StepPhase, std::int64_t, std::int64_t>;
  const Value own = to_value(Place(phase, batch, group));
  const auto all = from_value<std::vector<Place>>(
      group_.healthy() ? gather_from_ranks(group_, "save_checkpoint after a failure", own)
                       : Value::List{own});
  const auto [first_phase, first_batch, first_group] = all.front();
  if (first_phase == StepPhase::stepped) return false;
  const bool gradients_changed =
      std::get<StepPhase>(std::ranges::max(all)) >= StepPhase::backward || !group_.healthy();
  const std::int64_t target = gradients_changed ? first_group : first_batch;
  if (target < 0)
    throw Error("cannot save: the gradients of this step are spoilt, and its first batch is gone");
  if (!automatic_optimization && first_phase >= StepPhase::backward) {
    rank_zero_warn("the failed training_step had changed gradients or weights, which a resume will do again");
  }
  bool went_back = false;
  for (const std::optional<Mark>& mark : {group_start_, batch_start_}) {
    if (!mark || mark->progress.total_batches != target) continue;
    progress_ = mark->progress;
    accumulation_.rewind(mark->counts);
    for (std::size_t i = 0; i < generators_.size(); ++i) {
      const std::scoped_lock lock(generators_[i].mutex());
      generators_[i].set_state(mark->generators[i].get_state());
    }
    metrics_.rewind_epoch(mark->metrics);
    for (const auto& undo : mark->undo) undo();
    went_back = true;
  }
  return went_back;
}

}  // namespace fulmen::detail
