#include "trainer/eval_loop.h"

#include <c10/util/ScopeExit.h>
#include <torch/utils.h>

#include "checkpoint/module_state.h"
#include "core/random.h"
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

/// Returns this rank's number of batches.
std::int64_t run_batches(Run& run, const EvalHooks& hooks, const Feed& feed) {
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
  for (batch->batch_idx = 0; const std::optional<Share> share = next_share(run, feed); ++batch->batch_idx) {
    if (share->samples == 0) continue;
    batch->share = &*share;
    call(run, hooks.batch_start);
    ModelAccess::evaluation_step(run, hooks.step);
    call(run, hooks.batch_end);
    run.residence.accelerator().end_of_step(run.residence.device());
  }
  return batch->batch_idx;
}

}  // namespace

Metrics evaluate(Run& run) {
  const Profiler::Part part(run.profiler, "evaluation");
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
  call(run, hooks.epoch_start);
  for (const Feed& feed : run.eval_feeds) {
    const std::int64_t batches = run_batches(run, hooks, feed);
    if (std::ranges::count(run.group.exchange("the end of an evaluation loader", batches == 0 ? "empty" : ""),
                           "empty") == run.group.size()) {
      throw Error("Trainer: loader ", pass->dataloader_idx, " of ", hooks.step,
                  " is empty; give it samples, turn its drop_last off, or leave it out");
    }
    if (&feed != &run.eval_feeds.back()) ++pass->dataloader_idx;
  }
  publish_evaluation(run);
  call(run, hooks.epoch_end);
  publish(run, book);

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
  evaluate(run);
  call(run, FULMEN_HOOK(on_sanity_check_end));
  run.journal.board = board;
  run.journal.outputs = {};
  run.residence.load_generators(generators);
}

}  // namespace fulmen::detail
