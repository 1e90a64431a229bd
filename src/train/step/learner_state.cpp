#include <span>

#include <torch/utils.h>

#include <fulmen/core/messages.h>

#include "distributed/comm/values.h"
#include "train/optim/optimizer_match.h"
#include "train/optim/optimizer_state.h"
#include "train/step/learner.h"

namespace fulmen::detail {
namespace {

Value scheduler_states(const Optimizers& optimizers) {
  Value::List states;
  for (const ScheduledOptimizer& entry : optimizers) {
    if (entry.scheduler) states.push_back(entry.scheduler->save_state());
  }
  return states;
}

/// Restores the tensors that the optimizers train and the model does not own.
void restore_unowned(const std::vector<at::Tensor>& unowned, const LoadedCheckpoint& saved) {
  const Value* entry =
      (saved.resume().find("unowned") != nullptr ? saved.resume() : saved.own()).find("unowned");
  if (entry == nullptr) {
    if (unowned.empty()) return;
    rank_zero_warn(concat("the optimizer trains ", to_value(unowned),
                          ", which the model does not own and the checkpoint does not hold"));
    return;
  }
  const auto tensors = from_value<std::vector<at::Tensor>>(*entry);
  const bool resized = saved.own().at("resized").as_bool();
  if (!std::ranges::equal(tensors, unowned,
                          [&](const auto& a, const auto& b) { return resized || a.sizes() == b.sizes(); })) {
    throw Error("beside the model's tensors they trained ", *entry, ", and now train ", to_value(unowned));
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    unowned[i].set_data(tensors[i].to(unowned[i].options().requires_grad(false)));
  }
}

/// Release 0.1 kept a tied parameter at each of its places in the optimizer.
void load_with_repeats(torch::optim::Optimizer& optimizer, const std::vector<std::vector<at::Tensor>>& given,
                       const Value& saved, const ConvertState& place) {
  const auto size_as_given = [](const std::vector<at::Tensor>& group, const Value& saved_group) {
    return group.size() == saved_group.at("params").as_list().size();
  };
  auto& groups = optimizer.param_groups();
  std::vector<at::Tensor> all;
  for (const auto& group : given) std::ranges::copy(group, std::back_inserter(all));
  if (groups.size() == given.size() && distinct(all).size() < all.size() &&
      std::ranges::equal(given, saved.at("param_groups").as_list(), size_as_given)) {
    for (std::size_t i = 0; i < groups.size(); ++i) groups[i].params() = given[i];
  }
  load_optimizer(optimizer, saved, place);
  drop_repeats(optimizer);
}

/// Gives each parameter the sum of the gradients that `ranks` had, over `divisor`.
void load_gradients(const std::vector<at::Tensor>& parameters, std::span<const Value> ranks, double divisor) {
  const torch::NoGradGuard no_grad;
  for (std::size_t index = 0; const at::Tensor& parameter : parameters) {
    at::Tensor total;
    for (const Value& theirs : ranks) {
      const Value::List& gradients = theirs.at("gradients").as_list();
      if (index >= gradients.size() || gradients[index].is_none()) continue;
      total = total.defined() ? total + gradients[index].as_tensor() : gradients[index].as_tensor();
    }
    parameter.mutable_grad() =
        total.defined() ? torch::empty_like(parameter).copy_(total / divisor) : at::Tensor();
    ++index;
  }
}

}  // namespace

void Learner::save(Snapshot& state) const {
  if (parallelism_->is_torn()) {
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
    if (!differ) state.resume["gradients"] = std::exchange(gradients, {});
  }
  accumulation_.save(state);
  state.own["unowned"] = to_value(unowned_parameters(optimizers_, model_));
  Value::List labels;
  for (const ScheduledOptimizer& entry : optimizers_)
    labels.push_back(to_value(parameter_labels(*entry.optimizer, model_)));
  state.resume["optimized_parameters"] = std::move(labels);
  state.resume["observed_at"] = to_value(observed_);
  state.rank["gradients"] = std::move(gradients);
  state.rank["group"] = to_value(totals_);
}

void Learner::save_optimizers(Snapshot& state) const {
  Value::List optimizers;
  for (const ScheduledOptimizer& entry : optimizers_) optimizers.push_back(save_optimizer(entry));
  state.file["optimizer_states"] = std::move(optimizers);
  state.file["lr_schedulers"] = scheduler_states(optimizers_);
  if (scaler_) state.file["MixedPrecision"] = to_value(*scaler_);
}

void Learner::save_rates(Snapshot& state) const {
  Value::List groups;
  for (const ScheduledOptimizer& entry : optimizers_) groups.push_back(save_param_groups(entry));
  state.resume["param_groups"] = std::move(groups);
  state.resume["lr_schedulers"] = scheduler_states(optimizers_);
}

void Learner::restore_optimizers(const LoadedCheckpoint& saved) {
  const Value::List& optimizers = saved.file.at("optimizer_states").as_list();
  const Value::List& schedulers =
      (saved.resume().find("lr_schedulers") != nullptr ? saved.resume() : saved.file)
          .at("lr_schedulers")
          .as_list();
  const auto scheduled =
      std::ranges::count_if(optimizers_, [](const auto& entry) { return entry.scheduler != nullptr; });
  if (optimizers.size() != optimizers_.size() || std::ssize(schedulers) != scheduled) {
    throw Error("it has ", optimizers.size(), " optimizers and ", schedulers.size(),
                " schedulers, and configure_optimizers gives ", optimizers_.size(), " and ", scheduled);
  }
  restore_unowned(unowned_parameters(optimizers_, model_), saved);
  auto scheduler = schedulers.begin();
  for (std::size_t i = 0; const ScheduledOptimizer& entry : optimizers_) {
    Value state = optimizers[i];
    if (const Value* at_resume_point = saved.resume().find("param_groups"))
      state["param_groups"] = at_resume_point->as_list().at(i);
    const bool scheduler_fits = match_by_name(i, state, saved);
    if (!state.is_none()) {
      load_with_repeats(*entry.optimizer, given_groups_[i], state,
                        std::bind_front(&Parallelism::place, parallelism_.get()));
    }
    if (entry.scheduler && scheduler_fits) entry.scheduler->load_state(*scheduler);
    scheduler += entry.scheduler ? 1 : 0;
    ++i;
  }
  if (const Value* observed = saved.resume().find("observed_at")) from_value(*observed, observed_);
  if (const Value* scaler = saved.file.find("MixedPrecision"); scaler != nullptr && scaler_)
    from_value(*scaler, *scaler_);
}

bool Learner::match_by_name(std::size_t index, Value& state, const LoadedCheckpoint& saved) {
  const ScheduledOptimizer& entry = *std::next(optimizers_.begin(), static_cast<std::ptrdiff_t>(index));
  const std::vector<std::string> labels = parameter_labels(*entry.optimizer, model_);
  std::vector<std::string> saved_labels;
  if (const Value* all = saved.resume().find("optimized_parameters")) {
    from_value(all->as_list().at(index), saved_labels);
  } else if (has_same_groups(*entry.optimizer, state)) {  // An older file, or Lightning's.
    saved_labels = labels;
  }
  // A strict resume goes by position, as a hook may have renamed the weights, unless they have only changed
  // places.
  if (model_.strict_loading && (labels == saved_labels || !std::ranges::is_permutation(labels, saved_labels)))
    return true;
  parameters_changed_ = parameters_changed_ || labels != saved_labels;
  OptimizerMatch match = match_optimizer(entry, labels, state, saved_labels);
  if (!match.skipped.empty())
    rank_zero_warn(concat("the resume skips, of optimizer ", index, ", ", match.skipped));
  state = std::move(match.state);
  return match.same_groups;
}

void Learner::restore_gradients(const LoadedCheckpoint& saved) {
  if (parameters_changed_) {
    if (accumulation_.pending() > 0 || !model_.automatic_optimization) {
      rank_zero_warn(
          "the resume skips any gradients that were waiting for a step, as the parameters have changed");
    }
    return;
  }
  // With another number of ranks, each takes the mean, which leaves the average as it was.
  const bool same_ranks = std::ssize(saved.ranks()) == group_.size();
  const Value::List sources = same_ranks ? saved.inherited_ranks() : saved.ranks();
  const auto count = static_cast<double>(sources.size());
  std::vector<at::Tensor> parameters = parameters_of(optimizers_);
  totals_ = {};
  if (sources.front().find("group") != nullptr) {
    load_gradients(parameters, sources, count);
    if (const Value* shared = saved.resume().find("gradients")) {
      const torch::NoGradGuard no_grad;
      for (std::size_t i = 0; i < std::min(parameters.size(), shared->as_list().size()); ++i) {
        if (const Value& gradient = shared->as_list()[i]; !gradient.is_none()) {
          parameters[i].mutable_grad() = parallelism_->place(gradient.as_tensor(), parameters[i]);
        }
      }
      synced_ = true;
    }
    const double new_ranks = same_ranks ? 1 : group_.size();
    for (const Value& theirs : sources) {
      const auto part = from_value<GroupTotals>(theirs.at("group"));
      totals_ = {.unit = part.unit,
                 .weight = totals_.weight + (part.weight / new_ranks),
                 .loss = totals_.loss + (part.loss / new_ranks)};
    }
    return;
  }

  // Release 0.1 saved gradients scaled and with repeats, and gave each batch of a group the same
  // weight.
  if (sources.front().at("gradients").as_list().size() > parameters.size()) {
    parameters.clear();
    for (const auto& groups : given_groups_) {
      for (const auto& group : groups) std::ranges::copy(group, std::back_inserter(parameters));
    }
  }
  load_gradients(parameters, sources, count * (scaler_ && !progress_.stepped ? scaler_->scale : 1));
  const double each = static_cast<double>(progress_.position.samples) /
                      static_cast<double>(std::max<std::int64_t>(progress_.position.batches, 1));
  totals_ = {.unit = each * static_cast<double>(accumulation_.group_size()),
             .weight = each * static_cast<double>(accumulation_.pending()) / group_.size()};
}

}  // namespace fulmen::detail
