#include "trainer/run.h"

#include <c10/util/ScopeExit.h>

#include "trainer/saving.h"

namespace fulmen {

ModelBase::ModelBase() : self_(static_cast<torch::nn::Module*>(this), [](torch::nn::Module*) {}) {}

Optimizers ModelBase::configure_optimizers(Context& /*ctx*/) {
  lacks("configure_optimizers");
}

void ModelBase::lacks(const char* step) const {
  throw Error(state_key(), " has no ", step, "; override it");
}

void ModelBase::add_hyperparameters(const Value& values) {
  for (const auto& [name, value] : values.as_dict()) hyperparameters_[name.as_string()] = value;
}

namespace detail {
namespace {

thread_local Context* current_training_context = nullptr;

/// Runs the user's code. If it throws, `run.where` still tells where.
template <class Code>
void on_behalf_of(Run& run, const Listener& listener, const char* name, const Code& code) {
  const char* outer = std::exchange(run.where, name);
  const Listener* outer_listener = std::exchange(run.listener, &listener);
  code();
  run.where = outer;
  run.listener = outer_listener;
}

}  // namespace

Run::Run(TrainerOptions resolved, const JobPlan& plan, Group& ranks, Stage entry, Cast players,
         DataPlan given, RunOptions asked)
    : options(std::move(resolved)),
      group(ranks),
      stage(entry),
      cast(std::move(players)),
      data(std::move(given)),
      request(std::move(asked)),
      settings(options, group),
      profiler(options.profiler),
      residence(options.accelerator.resolve(), options.devices, group.place().local_rank, plan.launched) {}

void call_one(Run& run, Hook hook, const Listener& listener) {
  const Profiler::Part part(run.profiler, listener.name);
  on_behalf_of(run, listener, hook.name, [&] { (listener.hooks->*hook.method)(run.context); });
}

void notify(Run& run, Hook hook, Audience audience) {
  for (const Listener& listener : run.cast.listeners) {
    const bool ordinary = listener.order == CallbackOrder::ordinary;
    if (audience == Audience::all || ordinary == (audience == Audience::ordinary)) {
      call_one(run, hook, listener);
    }
  }
}

void call(Run& run, Hook hook, Audience audience) {
  notify(run, hook, audience);
  take_requested_checkpoint(run);
}

Context* training_context() {
  return current_training_context;
}

at::Tensor ModelAccess::training_step(Run& run) {
  const Profiler::Part part(run.profiler, "forward");
  const Autocast autocast(run.options.precision, run.residence.device().type(), true);
  const auto leave = c10::make_scope_exit(
      [outer = std::exchange(current_training_context, &run.context)] { current_training_context = outer; });
  at::Tensor loss;
  on_behalf_of(run, run.cast.listeners.back(), "training_step",
               [&] { loss = run.cast.model.run_training_step(run.context); });
  return loss;
}

void ModelAccess::evaluation_step(Run& run, const char* name) {
  const Autocast autocast(run.options.precision, run.residence.device().type(), true);
  on_behalf_of(run, run.cast.listeners.back(), name,
               [&] { run.cast.model.run_evaluation_step(run.stage, run.context); });
}

}  // namespace detail
}  // namespace fulmen
