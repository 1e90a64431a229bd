#include <torch/utils.h>

#include <fulmen/core/messages.h>

#include "distributed/comm/values.h"
#include "train/optim/parameters.h"
#include "train/optim/sharded_optimizer.h"
#include "train/step/learner.h"

namespace fulmen::detail {
namespace {

/// Gives each parameter the mean of the gradients that `ranks` had.
void load_gradients(const std::vector<at::Tensor>& parameters, const std::vector<RankCheckpoint>& ranks) {
  const torch::NoGradGuard no_grad;
  for (std::size_t index = 0; const at::Tensor& parameter : parameters) {
    at::Tensor total;
    for (const RankCheckpoint& theirs : ranks) {
      const Value::List& gradients = theirs.gradients;
      if (index >= gradients.size() || gradients[index].is_none()) continue;
      total = total.defined() ? total + gradients[index].as_tensor() : gradients[index].as_tensor();
    }
    parameter.mutable_grad() =
        total.defined() ? torch::empty_like(parameter).copy_(total / static_cast<double>(ranks.size()))
                        : at::Tensor();
    ++index;
  }
}

}  // namespace

void Learner::save(Checkpoint& state) const {
  if (parallelism_.is_torn()) {
    throw Error("cannot save: the failure came when only some ranks had stepped their shard of the weights");
  }
  const bool differ = group_.healthy()
                          ? on_any_rank(group_, "save_checkpoint", gradients_differ_between_ranks())
                          : gradients_differ_between_ranks();
  Value::List gradients;
  if (accumulation_.pending() > 0 || !model_.automatic_optimization) {
    for (const at::Tensor& parameter : parameters_of(optimizers_)) {
      gradients.emplace_back(differ ? as_own_gradient(parameter.grad(), group_) : parameter.grad());
    }
    if (!differ) state.resume.gradients = std::exchange(gradients, {});
  }
  state.own_rank().gradients = std::move(gradients);
  state.own_rank().group = to_value(totals_);
  if (scaler_) state.scaler = to_value(*scaler_);
}

void Learner::restore(const LoadedCheckpoint& saved) {
  if (scaler_ && !saved.scaler.is_none()) from_value(saved.scaler, *scaler_);
  if (!saved.resumes_exactly()) return;
  // With another number of ranks, each takes the mean, which leaves the average as it was.
  const bool same_ranks = std::ssize(saved.resume.ranks) == group_.size();
  const std::vector<RankCheckpoint> sources = same_ranks ? saved.inherited_ranks() : saved.resume.ranks;
  const auto parameters = set_.owners_of_gradients(sources.at(0).gradients.size());
  if (!parameters) {
    if (accumulation_.pending() > 0 || !model_.automatic_optimization) {
      rank_zero_warn(
          "the resume skips any gradients that were waiting for a step, as the parameters have changed");
    }
    return;
  }
  load_gradients(*parameters, sources);
  if (!saved.resume.gradients.is_none()) {
    const torch::NoGradGuard no_grad;
    const Value::List& shared = saved.resume.gradients.as_list();
    for (std::size_t i = 0; i < std::min(parameters->size(), shared.size()); ++i) {
      const at::Tensor& parameter = (*parameters)[i];
      if (!shared[i].is_none())
        parameter.mutable_grad() = parallelism_.place(shared[i].as_tensor(), parameter);
    }
    synced_ = true;
  }
  totals_ = {};
  const double new_ranks = same_ranks ? 1 : group_.size();
  for (const RankCheckpoint& theirs : sources) {
    const auto part = from_value<GroupTotals>(theirs.group);
    totals_ = {.unit = part.unit,
               .weight = totals_.weight + (part.weight / new_ranks),
               .loss = totals_.loss + (part.loss / new_ranks)};
  }
}

}  // namespace fulmen::detail
