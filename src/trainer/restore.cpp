#include <torch/utils.h>

#include "checkpoint/module_state.h"
#include "core/messages.h"
#include "core/text.h"
#include "optim/optimizer_state.h"
#include "trainer/lightning_loops.h"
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
  call_one(run, FULMEN_HOOK(on_load_checkpoint), run.cast.listeners.back());
  const Value* weights = checkpoint.find("state_dict");
  load_module_state(run.cast.model, flatten_tensors(weights != nullptr ? *weights : checkpoint),
                    resized ? Fit::resizing : Fit::strict);
  if (const Value* state = checkpoint.find("fulmen")) run.cast.model.load_state(state->at("model_state"));
  compare_hyperparameters(run, checkpoint);
}

void restore_listeners(Run& run, const Start& start) {
  const Value* states = start.checkpoint.find("callbacks");
  const Value* resume = resume_state(start);
  const Value* mine = resume != nullptr ? own_rank_state(run, *resume) : nullptr;
  for (const Listener& listener : run.cast.listeners) {
    if (listener.hooks != &run.cast.model) {
      call_one(run, FULMEN_HOOK(on_load_checkpoint), listener);
      if (const Value* state = states != nullptr ? states->find(listener.key) : nullptr) {
        listener.hooks->load_state(*state);
      }
    }
    if (const Value* state = mine != nullptr ? mine->at("state").find(listener.key) : nullptr) {
      RankState::load(*listener.hooks, *state);
    }
  }
  for (Logger* logger : run.cast.loggers) {
    const Value* state = resume != nullptr ? resume->at("loggers").find(logger->state_key()) : nullptr;
    if (state != nullptr) logger->load_state(*state);
  }
}

void restore_gradients(Run& run, const Value& resume) {
  const Value::List& ranks = resume.at("ranks").as_list();
  const torch::NoGradGuard no_grad;
  std::size_t index = 0;
  for (const ScheduledOptimizer& entry : run.training.optimizers) {
    for (const at::Tensor& parameter : parameters_of(*entry.optimizer)) {
      // With another number of ranks, each takes the mean, which leaves the average as it was.
      const bool same = std::ssize(ranks) == run.group.size();
      at::Tensor total;
      for (int rank = 0; const Value& theirs : ranks) {
        const Value::List& gradients = theirs.at("gradients").as_list();
        if ((rank++ != run.group.rank() && same) || index >= gradients.size() || gradients[index].is_none()) {
          continue;
        }
        total = total.defined() ? total + gradients[index].as_tensor() : gradients[index].as_tensor();
      }
      if (total.defined() && !same) total = total / std::ssize(ranks);
      parameter.mutable_grad() = total.defined() ? torch::empty_like(parameter).copy_(total) : at::Tensor();
      ++index;
    }
  }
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
  if (run.stage != Stage::fit) return;
  restoring(start, "the run", [&] {
    restore_listeners(run, start);
    Progress& at = run.progress;
    if (const Value* resume = resume_state(start)) {
      if (const Value* weights = resume->find("weights")) {
        load_module_state(run.cast.model, flatten_tensors(*weights), Fit::strict);
      }
      from_value(resume->at("progress"), at);
      if (at.due > Due::epoch_wrap_up || std::min({at.epoch, at.global_step, at.position.batches,
                                                   at.position.samples, at.accumulate - 1}) < 0) {
        throw Error("its progress makes no sense");
      }
      if (!at.accumulate_was_set) at.accumulate = run.options.accumulate_grad_batches;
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
    auto scheduler = schedulers.begin();
    for (std::size_t i = 0; const ScheduledOptimizer& entry : run.training.optimizers) {
      Value saved = optimizers[i];
      if (groups != nullptr) saved["param_groups"] = groups->as_list().at(i);
      ++i;
      load_optimizer(*entry.optimizer, saved);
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
      journal.board.load(resume->at("metrics"));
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
        run.stop.requests.merge(from_value<decltype(Stop::requests)>(theirs.at("stop_requests")));
      }
      set_evaluating_modules(run.cast.model, from_value<NameSet>(resume->at("evaluating_modules")));
      set_frozen_parameters(run.cast.model, from_value<NameSet>(resume->at("frozen_parameters")));
      restore_gradients(run, *resume);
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
