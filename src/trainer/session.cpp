#include "trainer/session.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <fulmen/checkpoint/weights.h>

#include "core/messages.h"
#include "core/random.h"
#include "core/text.h"
#include "launch/slurm.h"
#include "trainer/exchange.h"
#include "trainer/run_choice.h"
#include "trainer/saving.h"
#include "trainer/snapshot.h"
#include "trainer/stop_rule.h"

namespace fulmen::detail {
namespace {

void prepare_data(Run& run) {
  run.group.exchange("prepare_data");
  if (run.group.place().local_rank == 0) {
    const Moment alone(run, Scope::none);
    alone->alone_on_rank_zero = true;
    call(run, FULMEN_HOOK(prepare_data));
  }
  run.group.exchange("the end of prepare_data", {}, WaitPolicy::while_rank_zero_works);
}

void align_ranks(Run& run) {
  if (run.group.size() == 1) return;
  std::vector<std::string> structure;
  std::vector<at::Tensor> tensors;
  for (const auto& item : state_dict(run.cast.model)) {
    const bool frozen = !item->requires_grad() && item->is_floating_point();
    structure.push_back(
        concat(item.key(), " (", tensor_text(item.value()), frozen ? ", without gradient)" : ")"));
    tensors.push_back(item.value());
  }
  expect_agreement(run.group, "models", structure, "build the same model on every rank");
  broadcast_tensors(run.group, "the broadcast of weights", tensors);

  // Rank 0 draws as one process would. The others draw differently, but as a function of its generator.
  const Value seed = from_rank_zero(run.group, "the broadcast of the seed", global_random_hash);
  const auto rank = static_cast<std::uint64_t>(run.group.rank());
  if (rank != 0) run.residence.seed_generators(mix({static_cast<std::uint64_t>(seed.as_int()), rank}));
}

void close_loggers(Run& run, RunStatus status) {
  while (!run.open_loggers.empty()) {
    Logger* logger = run.open_loggers.back();
    run.open_loggers.pop_back();
    logger->close(status);
  }
}

/// What goes wrong while a failure is being handled must not hide it.
template <class Work>
void despite_failure(const Work& work) noexcept {
  try {
    work();
  } catch (...) {
    report(MessageLevel::warning, "while handling that failure: " + describe(std::current_exception()));
  }
}

}  // namespace

Start open_session(Run& run, const FitResult& last_fit) {
  const bool fitting = run.stage == Stage::fit;
  const bool needs_folder =
      (!run.cast.loggers.empty() && run.stage != Stage::predict) || (fitting && saves_checkpoints(run));
  LogTarget logs;
  std::vector<IndexEntry> saved;
  Value chosen = from_rank_zero(run.group, "the start of a Trainer call", [&] {
    RunChoice choice =
        fitting ? choose_for_fit(run.options, run.request.ckpt_path, needs_folder)
                : choose_for_evaluation(run.options, run.request.ckpt_path, needs_folder, last_fit);
    run.folder = std::move(choice.folder);
    logs = choice.logs;
    saved = choice.saved;
    if (!fitting && !choice.checkpoint.is_none())
      choice.checkpoint = for_evaluation(std::move(choice.checkpoint));
    const Value* step = choice.checkpoint.find("global_step");
    const bool stop_is_owed =
        step != nullptr && RunFolder::has_index(logs.previous_dir) &&
        std::ranges::none_of(saved, [&](const IndexEntry& entry) {
          return entry.kind == IndexEntry::Kind::stopped && entry.step >= step->as_int();
        });
    if (step != nullptr && choice.checkpoint.find("fulmen") != nullptr) {
      std::vector<IndexEntry> files = saved;
      std::erase_if(files, [&](const IndexEntry& entry) {
        return entry.note.empty() || (logs.previous_dir != logs.log_dir && entry.step > step->as_int());
      });
      choice.checkpoint["fulmen"]["saved_files"] = to_value(files);
    }
    return Value::Dict{{"log_dir", to_value(logs.log_dir)},
                       {"file", to_value(choice.file)},
                       {"seed", fitting ? global_seed() : evaluation_seed()},
                       {"stop_is_owed", stop_is_owed},
                       {"checkpoint", std::move(choice.checkpoint)}};
  });
  Start start{.checkpoint = std::move(chosen["checkpoint"]),
              .file = chosen.at("file").as_string(),
              .logs = logs,
              .saved = saved,
              .stop_is_owed = chosen.at("stop_is_owed").as_bool()};
  run.log_dir = chosen.at("log_dir").as_string();
  run.progress = {.epoch = fitting ? 0 : last_fit.current_epoch,
                  .global_step = fitting ? 0 : last_fit.global_step,
                  .accumulate = run.options.accumulate_grad_batches,
                  .seed = from_value<std::uint64_t>(chosen.at("seed"))};

  prepare_data(run);
  call(run, FULMEN_HOOK(setup));
  run.residence.move_module(run.cast.model, run.options.precision, run.options.channels_last);
  run.group.connect_device(run.residence.device(), [&](const auto& store) {
    return run.residence.accelerator().collective_backend(store, run.group.rank(), run.group.size());
  });
  if (start.resumed()) restore_model(run, start);
  align_ranks(run);
  return start;
}

void open_records(Run& run, const Start& start) {
  if (run.group.rank() != 0 || run.stage == Stage::predict) return;
  if (run.folder && run.stage == Stage::fit) {
    if (start.resumed()) {
      run.folder->resume_run(
          start.logs.previous_dir == run.folder->path() ? start.saved : std::vector<IndexEntry>(),
          {.kind = IndexEntry::Kind::checkpoint, .step = run.progress.global_step, .path = start.file});
    } else {
      run.folder->begin_run();
    }
  }
  const Value* own = start.checkpoint.find("fulmen");
  const Value* resume = own != nullptr && run.stage == Stage::fit ? own->find("resume") : nullptr;
  for (std::size_t i = 0; Logger* logger : run.cast.loggers) {
    // A logger that the checkpoint does not know cannot tell which of the earlier logs came before it.
    LogTarget target = start.logs;
    if (resume == nullptr || resume->at("loggers").find(run.cast.logger_keys[i++]) == nullptr)
      target.previous_dir.clear();
    logger->open(target);
    run.open_loggers.push_back(logger);
    if (run.stage == Stage::fit) logger->log_hyperparams(run.cast.model.hyperparameters());
  }
}

FitResult close_session(Run& run) {
  wait_for_saves(run);
  call(run, FULMEN_HOOK(teardown));
  wait_for_saves(run);
  const std::optional<CheckpointInfo> best = run.stage == Stage::fit ? best_checkpoint(run) : std::nullopt;
  settle(run);

  const Value shared = from_rank_zero(run.group, "the end of a Trainer call", [&] {
    close_loggers(run,
                  run.stop.reason == StopReason::interrupted ? RunStatus::interrupted : RunStatus::finished);
    if (run.options.profiler && run.stage == Stage::fit) {
      rank_zero_info(run.profiler.report(run.progress.total_batches));
    }
    run.folder.reset();
    const bool warned = run.stop.signal != 0 && run.stop.signal == run.options.requeue_signal;
    if (warned && run.stop.reason == StopReason::interrupted && slurm_job()) slurm_requeue();
    return Value::List{to_value(run.profiler.seconds()), global_random_state()};
  });
  // So that what the program draws next is the same on every rank.
  set_global_random_state(shared.as_list()[1].as_tensor());

  const StopReason reason = run.stop.reason.value_or(StopReason::skipped);
  return {.best = best,
          .current_epoch = run.progress.epoch,
          .global_step = run.progress.global_step,
          .log_dir = run.log_dir,
          .metrics = run.journal.board.callback_metrics(),
          .outputs = run.journal.outputs,
          .profile = from_value<Metrics>(shared.as_list()[0]),
          .stop_message = stop_message(run, reason),
          .stop_reason = reason};
}

void fail_session(Run& run, const std::exception_ptr& exception) noexcept {
  despite_failure([&] {
    try {
      std::rethrow_exception(exception);
    } catch (const JobError&) {  // NOLINT(bugprone-empty-catch): the others know already.
    } catch (...) {
      run.group.announce_failure(concat("failed in ", run.where, ": ", describe(exception)));
    }
  });
  run.now = {.exception = exception};
  run.saves.requested.clear();
  despite_failure([&] { run.swap.swap_out(); });
  despite_failure([&] { call(run, FULMEN_HOOK(on_exception)); });
  despite_failure([&] {
    if (run.saves.writing.valid()) run.saves.writing.get();
  });
  while (!run.open_loggers.empty()) despite_failure([&] { close_loggers(run, RunStatus::failed); });
  run.folder.reset();
}

}  // namespace fulmen::detail
