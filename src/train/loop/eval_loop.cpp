#include "train/loop/eval_loop.h"

#include <c10/util/ScopeExit.h>
#include <torch/utils.h>

#include "base/core/messages.h"
#include "base/core/random.h"
#include "distributed/launch/signals.h"
#include "train/loop/eval_meeting.h"

namespace fulmen::detail {
namespace {

struct EvalHooks {
  Hook start, epoch_start, batch_start;
  const char* step;
  Hook batch_end, epoch_end, end;
};

#define FULMEN_EVAL_HOOKS(kind)                                                                      \
  EvalHooks(FULMEN_HOOK(on_##kind##_start), FULMEN_HOOK(on_##kind##_epoch_start),                    \
            FULMEN_HOOK(on_##kind##_batch_start), #kind "_step", FULMEN_HOOK(on_##kind##_batch_end), \
            FULMEN_HOOK(on_##kind##_epoch_end), FULMEN_HOOK(on_##kind##_end))

EvalHooks hooks_of(Stage stage) {
  if (stage == Stage::test) return FULMEN_EVAL_HOOKS(test);
  if (stage == Stage::predict) return FULMEN_EVAL_HOOKS(predict);
  return FULMEN_EVAL_HOOKS(validation);
}

void evaluate_batch(Run& run, const EvalHooks& hooks, const RankBatch& batch) {
  run.phase.batch = &batch;
  run.metrics.open_loss_weight(batch.samples);
  run.hooks.call(hooks.batch_start);
  evaluation_step(run, hooks.step);
  run.fix_loss_weight(/*is_weighed=*/false);
  run.hooks.call(hooks.batch_end);
  run.placement.accelerator().end_of_step(run.placement.device());
}

PassState run_pass(Run& run, const EvalHooks& hooks, OpenLoader& loader, bool interruptible) {
  constexpr std::chrono::milliseconds between_meetings(500);
  const std::int64_t most = run.phase.sanity_checking ? std::int64_t{run.options.num_sanity_val_steps} : -1;
  // Every evaluation gets the same random samples, and they are not those of training.
  loader.start({.counts_first_tensor = run.progress.older_defaults,
                .limit = most >= 0 ? std::optional(most) : std::nullopt,
                .seed = mix({run.progress.seed, static_cast<std::uint64_t>(run.phase.dataloader_idx)}),
                .shuffles_in_memory = run.progress.shuffles_in_memory});
  const auto signalled = [&] { return interruptible && SignalCatcher::caught() != 0; };
  const PhaseGuard phase(run.phase, Scope::eval_batch);
  auto met = std::chrono::steady_clock::now();
  std::optional<RankBatch> stand_in;
  for (phase->batch_idx = 0; const std::optional<RankBatch> batch = run.next_batch(loader);
       ++phase->batch_idx) {
    if (signalled() || (interruptible && std::chrono::steady_clock::now() - met > between_meetings)) {
      const PassState all =
          meet_in_evaluation(run.group, signalled() ? PassState::signalled : PassState::running);
      if (all == PassState::signalled) return all;
      met = std::chrono::steady_clock::now();
    }
    if (batch->samples > 0) {
      evaluate_batch(run, hooks, *batch);
    } else {
      stand_in = batch;
    }
  }
  const PassState own = phase->batch_idx == 0 ? PassState::empty : PassState::finished;
  PassState all = meet_in_evaluation(run.group, own);
  for (; all == PassState::running || all == PassState::at_collective;
       all = meet_in_evaluation(run.group, signalled() ? PassState::signalled : own)) {
    if (all == PassState::running) continue;
    if (!stand_in) {
      throw Error("another rank has called a collective in ", hooks.step,
                  ", and this one has no batch left; use log or collect, or call it at the end of the epoch");
    }
    --phase->batch_idx;
    evaluate_batch(run, hooks, *stand_in);
    stand_in.reset();
  }
  return all;
}

/// Returns a function that takes back what an evaluation may change and a resume must not see twice.
std::function<void()> undo_point(Run& run) {
  return [&run, undo_states = run.participants.undo_point(), generators = run.placement.save_generators(),
          requests = run.stop.requests()] {
    run.weight_swap.swap_out();
    undo_states();
    run.placement.load_generators(generators);
    run.stop.requests() = requests;
    run.metrics.abandon_evaluation();
  };
}

}  // namespace

void enter_evaluation_mode(Run& run) {
  run.hooks.call_model("on_model_eval", [&] { run.participants.model().on_model_eval(run.context); });
}

void evaluation_step(Run& run, const char* name) {
  const bool has_gradients = run.options.gradients_in_evaluation || run.phase.differentiates;
  const torch::AutoGradMode mode(has_gradients);
  const auto name_the_option = [&] {
    const std::string fault = describe(std::current_exception());
    if (has_gradients || fault.find("does not require grad") == std::string::npos) throw;
    throw Error(name, " runs without gradients, and the model asks for one; set the Trainer's ",
                "gradients_in_evaluation. LibTorch says: ", fault);
  };
  try {
    run.call_step(name, [&] { ModelAccess::evaluation_step(run.participants.model(), run.context); });
  } catch (const c10::Error&) {
    name_the_option();
  } catch (const std::runtime_error&) {  // As TorchScript passes it on.
    name_the_option();
  }
}

std::optional<Metrics> evaluate(Run& run, OnSignal on_signal) {
  const Profiler::Part part(run.profiler, "evaluation");
  const bool interruptible = on_signal == OnSignal::abandon && run.options.handle_signals;
  const std::function<void()> undo = interruptible ? undo_point(run) : nullptr;
  const EvalHooks hooks = hooks_of(run.stage);
  run.model_state.begin_evaluation();
  const auto leave = c10::make_scope_exit([&] { run.model_state.end_evaluation(); });
  const torch::NoGradGuard no_grad;
  const PhaseGuard phase(run.phase, Scope::eval_epoch);
  phase->evaluating = true;
  run.metrics.begin_evaluation();

  enter_evaluation_mode(run);
  run.run_hook(hooks.start);
  if (run.stage == Stage::fit) run.share_buffers();
  run.weight_swap.swap_in();
  run.run_hook(hooks.epoch_start);
  for (std::int64_t index = 0; OpenLoader& loader : run.loaders.evaluation()) {
    phase->dataloader_idx = index++;
    const PassState outcome = run_pass(run, hooks, loader, interruptible);
    if (outcome == PassState::signalled) {
      undo();
      run.sync_step();
      return std::nullopt;
    }
    if (outcome == PassState::empty) {
      throw Error("Trainer: loader ", phase->dataloader_idx, " of ", hooks.step,
                  " is empty; give it samples, or leave it out");
    }
  }
  if (run.stage != Stage::predict) run.compare_ranks();
  const bool scores_a_fit = run.stage == Stage::fit && !phase->sanity_checking;
  const std::int64_t scored = scores_a_fit && run.group.rank() == 0 ? run.fingerprint() : 0;
  run.metrics.reduce_evaluation_batches();
  run.run_hook(hooks.epoch_end);
  run.metrics.reduce_evaluation();
  run.weight_swap.swap_out();

  Metrics logged = run.metrics.end_evaluation();
  if (!phase->sanity_checking) {
    run.progress.validation_owed = false;
    run.progress.validated_at = run.progress.total_batches;
    run.progress.validated_weights = scored;
    run.progress.has_new_scores = true;
  }
  phase->scope = Scope::none;
  run.run_hook(hooks.end);
  run.model_state.end_evaluation();
  run.hooks.call_model("on_model_train", [&] { run.participants.model().on_model_train(run.context); });
  return logged;
}

void sanity_check(Run& run) {
  if (run.loaders.evaluation().empty() || run.options.num_sanity_val_steps == 0) return;
  const Value generators = run.placement.save_generators();
  const PhaseGuard phase(run.phase, Scope::none);
  phase->sanity_checking = true;
  run.metrics.begin_sanity_check();
  run.run_hook(FULMEN_HOOK(on_sanity_check_start));
  if (evaluate(run, OnSignal::abandon)) run.run_hook(FULMEN_HOOK(on_sanity_check_end));
  run.metrics.end_sanity_check();
  run.placement.load_generators(generators);
}

}  // namespace fulmen::detail
