#include "trainer/eval_loop.h"

#include <c10/util/ScopeExit.h>
#include <torch/utils.h>

#include "checkpoint/module_state.h"
#include "core/random.h"
#include "launch/signals.h"
#include "trainer/exchange.h"
#include "trainer/feeds.h"
#include "trainer/journal.h"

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

/// What an evaluation may change that a resume must not see twice.
class StateBeforeEvaluation {
 public:
  explicit StateBeforeEvaluation(Run& run)
      : run_(run),
        generators_(run.residence.save_generators()),
        outputs_(run.journal.outputs),
        requests_(run.stop.requests) {
    for (const Listener& listener : run.cast.listeners) {
      if (listener.order == CallbackOrder::checkpoint) continue;
      Value state = Value::List{listener.hooks->save_state(), RankState::save(*listener.hooks)};
      // A large tensor is a replay buffer or the like, which validation does not write to.
      state.for_each_tensor([](at::Tensor& tensor) {
        if (tensor.nbytes() <= 1U << 20U && !tensor.requires_grad()) tensor = tensor.clone();
      });
      states_.emplace_back(listener.hooks, std::move(state));
    }
  }

  void restore() const {
    for (const auto& [hooks, state] : states_) {
      hooks->load_state(state.as_list()[0]);
      RankState::load(*hooks, state.as_list()[1]);
    }
    run_.residence.load_generators(generators_);
    run_.stop.requests = requests_;
    run_.journal.outputs = outputs_;
    run_.journal.evaluation = {};
    run_.journal.evaluation_steps.clear();
    run_.journal.collected.clear();
  }

 private:
  Run& run_;
  Value generators_;
  Outputs outputs_;
  std::map<std::string, std::string> requests_;
  std::vector<std::pair<Hooks*, Value>> states_;
};

enum class PassState : char { running = 'r', finished = 'f', empty = 'e', signalled = 's' };

/// Ranks may have different numbers of batches, so they meet by the clock, and until all have finished.
PassState meet_in_evaluation(Run& run, PassState own) {
  const std::vector<std::string> all =
      run.group.exchange("an evaluation", std::string(1, static_cast<char>(own)));
  for (const PassState state : {PassState::signalled, PassState::running, PassState::finished}) {
    if (std::ranges::count(all, std::string(1, static_cast<char>(state))) > 0) return state;
  }
  return PassState::empty;
}

PassState run_batches(Run& run, const EvalHooks& hooks, const Feed& feed, bool heeds_signals) {
  constexpr std::chrono::milliseconds between_meetings(500);
  std::optional<std::int64_t> limit = feed.limit;
  if (const std::int64_t most = run.options.num_sanity_val_steps; run.now.sanity_checking && most >= 0) {
    limit = std::min(limit.value_or(most), most);
  }
  // Every evaluation gets the same random samples, and they are not those of training.
  feed.reader->start({.limit = limit,
                      .rank = run.group.rank(),
                      .seed = mix({run.progress.seed, static_cast<std::uint64_t>(run.now.dataloader_idx)}),
                      .shuffle = false,
                      .world_size = run.group.size()});
  const Moment batch(run, Scope::eval_batch);
  auto met = std::chrono::steady_clock::now();
  for (batch->batch_idx = 0; const std::optional<Share> share = next_share(run, feed); ++batch->batch_idx) {
    const bool signalled = heeds_signals && SignalCatcher::caught() != 0;
    if (signalled || (heeds_signals && std::chrono::steady_clock::now() - met > between_meetings)) {
      const PassState all = meet_in_evaluation(run, signalled ? PassState::signalled : PassState::running);
      if (all == PassState::signalled) return all;
      met = std::chrono::steady_clock::now();
    }
    if (share->samples == 0) continue;
    batch->share = &*share;
    open_loss_weight(run);
    call(run, hooks.batch_start);
    ModelAccess::evaluation_step(run, hooks.step);
    close_loss_weight(run);
    call(run, hooks.batch_end);
    run.residence.accelerator().end_of_step(run.residence.device());
  }
  while (true) {
    const PassState all =
        meet_in_evaluation(run, batch->batch_idx == 0 ? PassState::empty : PassState::finished);
    if (all != PassState::running) return all;
    if (heeds_signals && SignalCatcher::caught() != 0) return meet_in_evaluation(run, PassState::signalled);
  }
}

}  // namespace

std::optional<Metrics> evaluate(Run& run, OnSignal on_signal) {
  const Profiler::Part part(run.profiler, "evaluation");
  std::optional<StateBeforeEvaluation> before;
  if (on_signal == OnSignal::give_up && run.options.handle_signals) before.emplace(run);
  const EvalHooks hooks = hooks_of(run.stage);
  const NameSet modes = evaluating_modules(run.cast.model);
  const auto leave = c10::make_scope_exit([&] { set_evaluating_modules(run.cast.model, modes); });
  run.cast.model.eval();
  const torch::NoGradGuard no_grad;
  EpochBook& book = run.journal.evaluation;
  const Moment pass(run, Scope::eval_epoch);
  pass->evaluating = true;
  pass->evaluating_before = &modes;
  run.journal.outputs = {};

  call(run, hooks.start);
  run.swap.swap_in();
  call(run, hooks.epoch_start);
  for (const Feed& feed : run.eval_feeds) {
    const PassState outcome = run_batches(run, hooks, feed, before.has_value());
    if (outcome == PassState::signalled) {
      run.swap.swap_out();
      before->restore();
      settle(run);
      return std::nullopt;
    }
    if (outcome == PassState::empty) {
      throw Error("Trainer: loader ", pass->dataloader_idx, " of ", hooks.step,
                  " is empty; give it samples, turn its drop_last off, or leave it out");
    }
    if (&feed != &run.eval_feeds.back()) ++pass->dataloader_idx;
  }
  publish_evaluation(run);
  call(run, hooks.epoch_end);
  publish(run, book);
  run.swap.swap_out();

  const Metrics logged = std::exchange(book.posted, {}).values();
  if (pass->sanity_checking) {
    book.row = {};
  } else {
    write_row(run, book.row);
    run.progress.validation_owed = false;
    run.progress.validated_at = run.progress.total_batches;
  }
  pass->scope = Scope::none;
  call(run, hooks.end);
  return logged;
}

void sanity_check(Run& run) {
  if (run.eval_feeds.empty() || run.options.num_sanity_val_steps == 0) return;
  const Value generators = run.residence.save_generators();
  const Board board = run.journal.board;
  const Moment check(run, Scope::none);
  check->sanity_checking = true;
  call(run, FULMEN_HOOK(on_sanity_check_start));
  if (evaluate(run, OnSignal::give_up)) call(run, FULMEN_HOOK(on_sanity_check_end));
  run.journal.sanity_check = run.journal.board.callback_metrics();
  run.journal.board = board;
  run.journal.outputs = {};
  run.residence.load_generators(generators);
}

}  // namespace fulmen::detail
