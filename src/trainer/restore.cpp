#include <torch/utils.h>

#include "checkpoint/module_state.h"
#include "core/messages.h"
#include "core/text.h"
#include "optim/optimizer_state.h"
#include "trainer/lightning_loops.h"
#include "trainer/renames.h"
#include "trainer/snapshot.h"

namespace fulmen::detail {
namespace {

/// Adds the file's name to whatever goes wrong.
template <class Work>
void restoring(const Start& start, const char* what, const Work& work) {
  try {
    work();
  } catch (const JobError&) {
    throw;
  } catch (const std::exception&) {
    throw Error("cannot restore ", what, " from ", start.file, ": ", describe(std::current_exception()));
  }
}

/// Null for a checkpoint of Lightning's.
const Value* resume_state(const Start& start) {
  const Value* own = start.checkpoint.find("fulmen");
  return own != nullptr ? own->find("resume") : nullptr;
}

/// Null if the run had fewer ranks.
const Value* own_rank_state(const Run& run, const Value& resume) {
  const Value::List& ranks = resume.at("ranks").as_list();
  return run.group.rank() < std::ssize(ranks) ? &ranks[static_cast<std::size_t>(run.group.rank())] : nullptr;
}

void compare_hyperparameters(const Run& run, const Value& checkpoint) {
  const Value* saved = checkpoint.find("hyper_parameters");
  if (saved == nullptr) return;
  for (const auto& [name, value] : run.cast.model.hyperparameters().as_dict()) {
    const Value* before = saved->find(name.as_string());
    if (before == nullptr || *before == value) continue;
    rank_zero_warn(concat("the hyperparameter ", name, " is ", value, ", but the checkpoint has ", *before,
                          "; read_hyperparameters gives the saved ones"));
  }
}

void restore_weights(Run& run, Start& start) {
  Value& checkpoint = start.checkpoint;
  const Value* own = checkpoint.find("fulmen");
  if (own != nullptr && own->at("version").as_int() > format_version) {
    throw Error("it has format version ", own->at("version"), ", and this Fulmen reads up to ",
                format_version, "; upgrade Fulmen");
  }
  if (run.stage == Stage::fit && checkpoint.find("optimizer_states") == nullptr) {
    throw Error(
        "it holds weights only, so no run can go on from it; use fulmen::load_weights, then fit without "
        "ckpt_path");
  }
  const bool resized = own != nullptr && own->at("resized").as_bool();
  if (const Value* unowned = own != nullptr ? own->find("unowned") : nullptr;
      run.stage != Stage::fit && unowned != nullptr && !unowned->as_list().empty()) {
    rank_zero_warn(
        concat("the checkpoint's optimizer also trained ", *unowned,
               ", which only a fit restores, as the model does not own it; use register_parameter"));
  }
  const Value before = checkpoint;
  call_one(run, FULMEN_HOOK(on_load_checkpoint), run.cast.listeners.back());
  follow_renames(before, checkpoint);
  const Value* weights = checkpoint.find("state_dict");
  load_module_state(run.cast.model, flatten_tensors(weights != nullptr ? *weights : checkpoint),
                    resized ? LoadMode::resizing : LoadMode::strict);
  if (const Value* state = checkpoint.find("fulmen")) run.cast.model.load_state(state->at("model_state"));
  if (const Value* training = checkpoint.find(training_weights_key);
      training != nullptr && run.stage == Stage::fit) {
    LoadReport report = load_module_state(run.cast.model, flatten_tensors(*training), LoadMode::loose);
    std::ranges::copy(report.misshapen, std::back_inserter(report.missing));
    if (!report.missing.empty()) {
      rank_zero_warn(concat("the checkpoint's ", training_weights_key, " lacks ", join(report.missing),
                            ", so training goes on from the averaged weights there"));
    }
  }
  compare_hyperparameters(run, checkpoint);
}

void restore_listeners(Run& run, const Start& start) {
  const Value* resume = resume_state(start);
  for (const Listener& listener : run.cast.listeners) {
    if (listener.hooks != &run.cast.model) {
      call_one(run, FULMEN_HOOK(on_load_checkpoint), listener);
      const Value* states = start.checkpoint.find("callbacks");
      if (const Value* state = states != nullptr ? states->find(listener.key) : nullptr) {
        listener.hooks->load_state(*state);
      } else if (listener.hooks == run.data.module && listener.hooks->save_state() != Value::Dict()) {
        rank_zero_warn(
            concat("the checkpoint has no state for ", listener.key, ", which keeps its present one"));
      }
    }
    resume = resume_state(start);
    const Value* mine = resume != nullptr ? own_rank_state(run, *resume) : nullptr;
    if (const Value* state = mine != nullptr ? mine->at("state").find(listener.key) : nullptr) {
      RankState::load(*listener.hooks, *state);
    }
  }
  if (run.stage != Stage::fit || resume == nullptr) return;
  for (std::size_t i = 0; Logger* logger : run.cast.loggers) {
    if (const Value* state = resume->at("loggers").find(run.cast.logger_keys[i++]))
      logger->load_state(*state);
  }
  for (const auto& [key, state] : start.checkpoint.at("callbacks").as_dict()) {
    if (std::ranges::count(run.cast.listeners, key.as_string(), &Listener::key) > 0) continue;
    rank_zero_warn(concat("the checkpoint has state for ", key.as_string(), ", which this run lacks"));
  }
}

void restore_gradients(Run& run, const Value& resume) {
  const Value::List& ranks = resume.at("ranks").as_list();
  const Progress& at = run.progress;
  const bool first_release = ranks.front().find("group") == nullptr;
  std::vector<at::Tensor> parameters = parameters_of(run.training.optimizers);
  if (first_release && ranks.front().at("gradients").as_list().size() > parameters.size()) {
    parameters.clear();
    for (const auto& groups : run.training.given_groups) {
      for (const auto& group : groups) std::ranges::copy(group, std::back_inserter(parameters));
    }
  }
  // With another number of ranks, each takes the mean, which leaves the average as it was.
  const bool same = std::ssize(ranks) == run.group.size();
  const std::span sources =
      same ? std::span(ranks).subspan(static_cast<std::size_t>(run.group.rank()), 1) : std::span(ranks);
  const bool scaled = first_release && run.training.scaler && !at.stepped;
  const double divisor = static_cast<double>(sources.size()) * (scaled ? run.training.scaler->scale : 1);
  const torch::NoGradGuard no_grad;
  for (std::size_t index = 0; const at::Tensor& parameter : parameters) {
    at::Tensor total;
    for (const Value& theirs : sources) {
      const Value::List& gradients = theirs.at("gradients").as_list();
      if (index >= gradients.size() || gradients[index].is_none()) continue;
      total = total.defined() ? total + gradients[index].as_tensor() : gradients[index].as_tensor();
    }
    parameter.mutable_grad() =
        total.defined() ? torch::empty_like(parameter).copy_(total / divisor) : at::Tensor();
    ++index;
  }

  AccumulationGroup& group = run.training.group = {};
  if (first_release) {  // It gave each batch of a group the same weight.
    const double each = static_cast<double>(at.position.samples) /
                        static_cast<double>(std::max<std::int64_t>(at.position.batches, 1));
    group = {.unit = each * static_cast<double>(at.accumulate),
             .weight = each * static_cast<double>(at.pending_batches) / run.group.size()};
    return;
  }
  for (const Value& theirs : sources) {
    const auto part = from_value<AccumulationGroup>(theirs.at("group"));
    const double takers = same ? 1 : run.group.size();
    group = {.unit = part.unit,
             .weight = group.weight + (part.weight / takers),
             .loss = group.loss + (part.loss / takers)};
  }
}

void restore_unowned(Run& run, const Value& checkpoint) {
  std::vector<at::Tensor> unowned = unowned_parameters(run.training.optimizers, run.cast.model);
  const Value* own = checkpoint.find("fulmen");
  const Value* saved = own != nullptr ? own->find("unowned") : nullptr;
  if (saved == nullptr) {
    if (unowned.empty()) return;
    rank_zero_warn(concat("the optimizer trains ", to_value(unowned),
                          ", which the model does not own and the checkpoint does not hold"));
    return;
  }
  const auto tensors = from_value<std::vector<at::Tensor>>(*saved);
  const bool resized = run.progress.resized;
  if (!std::ranges::equal(tensors, unowned,
                          [&](const auto& a, const auto& b) { return resized || a.sizes() == b.sizes(); })) {
    throw Error("beside the model's tensors they trained ", *saved, ", and now train ", to_value(unowned));
  }
  for (std::size_t i = 0; i < tensors.size(); ++i)
    unowned[i].set_data(tensors[i].to(unowned[i].options().requires_grad(false)));
}

/// The first release kept a tied parameter at each of its places in the optimizer.
void load_with_repeats(torch::optim::Optimizer& optimizer, const std::vector<std::vector<at::Tensor>>& given,
                       const Value& saved) {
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
  load_optimizer(optimizer, saved);
  drop_repeats(optimizer);
}

void describe_resume(const Run& run, const Start& start) {
  const Progress& at = run.progress;
  rank_zero_info(concat("resuming from ", start.file, ", at step ", at.global_step));
  const Value* resume = resume_state(start);
  if (resume == nullptr) return;
  if (const std::int64_t before = resume->at("world_size").as_int(); before != run.group.size()) {
    rank_zero_warn(concat("the checkpoint is from ", before, " ranks and this run has ", run.group.size(),
                          ": it goes on from sample ", at.position.samples, " of epoch ", at.epoch,
                          ", but not bit for bit"));
  }
  if (!run.train_feed || at.exhausted || at.position.batches == 0) return;
  const SourceTraits traits = run.train_feed->source->traits();
  if (traits.opaque) {
    rank_zero_warn(
        concat("a range_loader cannot resume exactly: its first ", at.position.batches,
               " batches are skipped, whatever they now hold; use dataset_loader or stream_loader"));
  } else if (to_value(traits.samples) != resume->at("samples")) {
    rank_zero_warn(concat("the training set had ", resume->at("samples"), " samples and now has ",
                          to_value(traits.samples), ", so the rest of this epoch may repeat or miss some"));
  }
}

}  // namespace

void restore_model(Run& run, Start& start) {
  const Moment loading(run, Scope::none);
  loading->checkpoint = &start.checkpoint;
  restoring(start, "the model", [&] { restore_weights(run, start); });
  restoring(start, "the run", [&] {
    restore_listeners(run, start);
    if (run.stage != Stage::fit) return;
    Progress& at = run.progress;
    if (const Value* resume = resume_state(start)) {
      if (const Value* weights = resume->find("weights")) {
        load_module_state(run.cast.model, flatten_tensors(*weights), LoadMode::strict);
      }
      from_value(resume->at("progress"), at);
      if (at.due > Due::epoch_wrap_up || std::min({at.epoch, at.global_step, at.position.batches,
                                                   at.position.samples, at.accumulate - 1}) < 0) {
        throw Error("its progress makes no sense");
      }
      if (!at.accumulate_was_set) at.accumulate = run.options.accumulate_grad_batches;
      for (int rank = 0; const Value& theirs : resume->at("ranks").as_list()) {
        if (rank++ % run.group.size() != run.group.rank()) continue;
        const Value* all = start.stop_is_owed ? theirs.find("all_stop_requests") : nullptr;
        run.stop.requests.merge(
            from_value<decltype(Stop::requests)>(all != nullptr ? *all : theirs.at("stop_requests")));
      }
    } else {
      read_lightning_loops(start.checkpoint, at);
    }
  });
}

void restore_optimization(Run& run, const Start& start) {
  restoring(start, "the optimizers", [&] {
    const Value::List& optimizers = start.checkpoint.at("optimizer_states").as_list();
    const Value::List& schedulers = start.checkpoint.at("lr_schedulers").as_list();
    const auto scheduled = std::ranges::count_if(
        run.training.optimizers, [](const auto& entry) { return entry.scheduler != nullptr; });
    if (optimizers.size() != run.training.optimizers.size() || std::ssize(schedulers) != scheduled) {
      throw Error("it has ", optimizers.size(), " optimizers and ", schedulers.size(),
                  " schedulers, and configure_optimizers gives ", run.training.optimizers.size(), " and ",
                  scheduled);
    }
    const Value* groups =
        resume_state(start) != nullptr ? resume_state(start)->find("param_groups") : nullptr;
    restore_unowned(run, start.checkpoint);
    auto scheduler = schedulers.begin();
    for (std::size_t i = 0; const ScheduledOptimizer& entry : run.training.optimizers) {
      Value saved = optimizers[i];
      if (groups != nullptr) saved["param_groups"] = groups->as_list().at(i);
      load_with_repeats(*entry.optimizer, run.training.given_groups[i++], saved);
      if (entry.scheduler) entry.scheduler->load_state(*scheduler++);
    }
    const Value* scaler = start.checkpoint.find("MixedPrecision");
    if (scaler != nullptr && run.training.scaler) from_value(*scaler, *run.training.scaler);
  });
}

void restore_moment(Run& run, const Start& start) {
  Progress& at = run.progress;
  if (const Value* resume = resume_state(start)) {
    restoring(start, "the run", [&] {
      Journal& journal = run.journal;
      journal = {};
      journal.board.load(resume->at("metrics"), resume->find("measured_at"),
                         std::max<std::int64_t>(at.validated_at, 0));
      if (const Value* observed = resume->find("observed_at")) from_value(*observed, run.training.observed);
      journal.step_row = Tallies::load(resume->at("step_row"));
      journal.training.row = Tallies::load(resume->at("epoch_row"));
      journal.training.carried = Tallies::load(resume->at("carried_metrics"));
      from_value(resume->at("outputs"), journal.outputs);
      for (int rank = 0; const Value& theirs : resume->at("ranks").as_list()) {
        if (rank++ % run.group.size() != run.group.rank()) {
          continue;  // With fewer ranks, some take over from others.
        }
        journal.step.merge(Tallies::load(theirs.at("step_metrics")));
        journal.training.tallies.merge(Tallies::load(theirs.at("epoch_metrics")));
        journal.training.totals.add_saved(theirs.at("metric_totals"));
      }
      set_evaluating_modules(run.cast.model, from_value<NameSet>(resume->at("evaluating_modules")));
      set_frozen_parameters(run.cast.model, from_value<NameSet>(resume->at("frozen_parameters")));
      restore_gradients(run, *resume);
      // A fraction of an epoch is counted in batches, whose size has changed.
      if (const std::int64_t each =
              run.train_feed ? run.train_feed->source->traits().batch_size * run.group.size() : 0;
          each > 0 && run.options.limit_train_batches.share().value_or(1) < 1) {
        at.position.batches = (at.position.samples + each - 1) / each;
      }
      if (const Value* mine = own_rank_state(run, *resume)) {
        run.residence.load_generators(mine->at("generators"));
      }
    });
  } else if (run.train_feed) {  // Lightning counts batches, and not samples.
    at.position.samples =
        at.position.batches * run.train_feed->source->traits().batch_size * run.group.size();
  }
  describe_resume(run, start);
}

}  // namespace fulmen::detail
