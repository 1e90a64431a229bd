#include "trainer/snapshot.h"

#include "checkpoint/module_state.h"
#include "formats/pickler.h"
#include "optim/optimizer_state.h"
#include "trainer/exchange.h"
#include "trainer/feeds.h"
#include "trainer/journal.h"
#include "trainer/lightning_loops.h"
#include "trainer/saving.h"
#include "trainer/stop_rule.h"

namespace fulmen::detail {
namespace {

bool is_empty(const Value& state) {
  return state.is_none() || (state.is<Value::Dict>() && state.as_dict().empty());
}

Value callback_states(const Run& run) {
  Value states = Value::Dict();
  for (const Listener& listener : run.cast.listeners) {
    if (listener.hooks == &run.cast.model) continue;
    if (Value state = listener.hooks->save_state(); !is_empty(state)) states[listener.key] = std::move(state);
  }
  return states;
}

Value rank_state(const Run& run) {
  Value registered = Value::Dict();
  for (const Listener& listener : run.cast.listeners) {
    if (Value state = RankState::save(*listener.hooks); !is_empty(state)) {
      registered[listener.key] = std::move(state);
    }
  }
  Value::List gradients;
  if (run.progress.pending_batches > 0 || !run.cast.model.automatic_optimization) {
    for (const at::Tensor& parameter : parameters_of(run.training.optimizers)) {
      gradients.emplace_back(parameter.grad());
    }
  }
  // The others stop a resumed run only if this one is cut off before they have had their effect.
  const bool held_back = !minimum_met(run) || run.progress.pending_batches > 0 || run.stop.signal != 0;
  return Value::Dict{{"generators", run.residence.save_generators()},
                     {"state", registered},
                     {"step_metrics", run.now.exception ? Tallies().save() : run.journal.step.save()},
                     {"epoch_metrics", run.journal.training.tallies.save()},
                     {"metric_totals", run.journal.training.totals.save()},
                     {"gradients", gradients},
                     {"group", to_value(run.training.group)},
                     {"stop_requests", held_back ? to_value(run.stop.requests) : Value::Dict()},
                     {"all_stop_requests", to_value(run.stop.requests)}};
}

/// What an exact resume needs, beyond Lightning's keys.
Value resume_state(Run& run) {
  Value::List ranks = {rank_state(run)};
  Tallies carried;
  if (run.group.healthy()) {
    Outputs unused;
    carried = compute_metrics(run, run.journal.training, unused);
    ranks = share_values(run.group, "save_checkpoint", ranks.front(), Receivers::rank_zero);
  }
  Value loggers = Value::Dict();
  for (std::size_t i = 0; i < run.open_loggers.size(); ++i) {
    loggers[run.cast.logger_keys[i]] = run.open_loggers[i]->save_state();
  }
  Progress progress = run.progress;
  // A last batch that has begun but not ended is still to come.
  const bool within_batch = run.now.exception || run.now.scope == Scope::train_batch;
  if (within_batch && progress.due == Due::batch && run.train_feed &&
      length_of(run, *run.train_feed, progress.position) > progress.position.batches) {
    progress.exhausted = false;
  }
  return Value::Dict{
      {"progress", to_value(progress)},
      {"world_size", run.group.size()},
      {"samples", to_value(run.train_feed ? run.train_feed->source->traits().samples : std::nullopt)},
      {"metrics", run.journal.board.save()},
      {"measured_at", run.journal.board.save_ages()},
      {"observed_at", to_value(run.training.observed)},
      {"carried_metrics", carried.save()},
      {"step_row", run.journal.step_row.save()},
      {"epoch_row", run.journal.training.row.save()},
      {"outputs", to_value(run.journal.outputs)},
      {"evaluating_modules",
       to_value(run.now.evaluating ? *run.now.evaluating_before : evaluating_modules(run.cast.model))},
      {"frozen_parameters", to_value(frozen_parameters(run.cast.model))},
      {"loggers", loggers},
      {"ranks", ranks}};
}

Value optimizer_options(const Run& run) {
  Value::List groups;
  for (const ScheduledOptimizer& entry : run.training.optimizers) groups.push_back(save_param_groups(entry));
  return groups;
}

std::vector<std::vector<std::int64_t>> shapes(const Value& weights) {
  std::vector<std::vector<std::int64_t>> all;
  for (const auto& entry : weights.as_dict()) all.push_back(entry.second.as_tensor().sizes().vec());
  return all;
}

/// Makes the checkpoint say that the epoch goes on, as it would have without the stop. Its `state_dict` stays
/// as the hooks at the end of the epoch have left it.
void undo_cut(const Run& run, Value& checkpoint) {
  const Value& cut = run.saves.cut;
  Value weights = checkpoint.at("state_dict");
  // The optimizers' state has followed a parameter that was resized, and there is no way back.
  if (shapes(weights) != shapes(cut.at("weights"))) return;
  weights.for_each_tensor([](at::Tensor& tensor) { tensor = tensor.cpu(); });
  Value& resume = checkpoint["fulmen"]["resume"] = cut.at("resume");
  if (weights != cut.at("weights")) resume["weights"] = cut.at("weights");
  resume["param_groups"] = cut.at("param_groups");
  checkpoint["fulmen"]["model_state"] = cut.at("model_state");
  for (const Listener& listener : run.cast.listeners) {
    const Value* state = cut.at("callbacks").find(listener.key);
    // Those that save must remember the files that they have written since.
    if (state != nullptr && listener.order != CallbackOrder::checkpoint) {
      checkpoint["callbacks"][listener.key] = *state;
    }
  }
}

}  // namespace

Value take_cut(Run& run) {
  Value resume = resume_state(run);
  if (run.group.rank() != 0) return {};
  return deep_copy(Value::Dict{{"weights", run.swap.training_weights()},
                               {"param_groups", optimizer_options(run)},
                               {"resume", std::move(resume)},
                               {"model_state", run.cast.model.save_state()},
                               {"callbacks", callback_states(run)}});
}

Value take_snapshot(Run& run) {
  const ModelBase& model = run.cast.model;
  const std::optional<CheckpointInfo> best = best_checkpoint(run);
  Value checkpoint = Value::Dict{{"epoch", run.progress.epoch},
                                 {"global_step", run.progress.global_step},
                                 {"pytorch-lightning_version", lightning_version},
                                 {"state_dict", run.swap.training_weights()},
                                 {"loops", lightning_loops(run.progress)},
                                 {"callbacks", callback_states(run)}};
  if (!is_empty(model.hyperparameters())) {
    checkpoint["hparams_name"] = "kwargs";
    checkpoint["hyper_parameters"] = model.hyperparameters();
  }
  checkpoint["fulmen"] =
      Value::Dict{{"version", format_version},
                  {"best", best ? to_value(best->path.lexically_proximate(run.log_dir)) : Value()},
                  {"resized", run.progress.resized},
                  {"model_state", model.save_state()}};
  if (run.stage == Stage::fit) {
    Value::List optimizers;
    Value::List schedulers;
    for (const ScheduledOptimizer& entry : run.training.optimizers) {
      optimizers.push_back(save_optimizer(entry));
      if (entry.scheduler) schedulers.push_back(entry.scheduler->save_state());
    }
    checkpoint["optimizer_states"] = std::move(optimizers);
    checkpoint["lr_schedulers"] = std::move(schedulers);
    checkpoint["fulmen"]["unowned"] = to_value(unowned_parameters(run.training.optimizers, model));
    if (run.training.scaler) checkpoint["MixedPrecision"] = to_value(*run.training.scaler);
    checkpoint["fulmen"]["resume"] = resume_state(run);
    if (!run.saves.cut.is_none()) undo_cut(run, checkpoint);
  }

  run.swap.save(checkpoint);

  const Moment saving(run, Scope::none);
  saving->checkpoint = &checkpoint;
  call(run, FULMEN_HOOK(on_save_checkpoint));
  return checkpoint;
}

Value for_evaluation(Value checkpoint) {
  Value lean = without_resume_state(checkpoint);
  if (const Value* states = checkpoint.find("callbacks");
      states != nullptr && checkpoint.find("state_dict") != nullptr) {
    lean["callbacks"] = *states;
  }
  const Value* own = checkpoint.find("fulmen");
  if (const Value* resume = own != nullptr ? own->find("resume") : nullptr) {
    Value::List ranks;
    for (const Value& rank : resume->at("ranks").as_list())
      ranks.emplace_back(Value::Dict{{"state", rank.at("state")}});
    lean["fulmen"]["resume"]["ranks"] = std::move(ranks);
  }
  return lean;
}

Value without_resume_state(Value checkpoint) {
  const auto without = [](const Value& dict, std::initializer_list<Value> keys) {
    Value::Dict kept = dict.as_dict();
    std::erase_if(kept, [&](const auto& entry) { return std::ranges::count(keys, entry.first) > 0; });
    return kept;
  };
  if (checkpoint.find("state_dict") == nullptr) return checkpoint;
  checkpoint = without(checkpoint, {"callbacks", "optimizer_states", "lr_schedulers", "MixedPrecision"});
  if (checkpoint.find("fulmen") != nullptr) {
    checkpoint["fulmen"] = without(checkpoint.at("fulmen"), {"resume"});
  }
  return checkpoint;
}

}  // namespace fulmen::detail
