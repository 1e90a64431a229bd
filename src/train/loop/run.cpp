#include "train/loop/run.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/core/backward_thread.h"
#include "base/core/fingerprint.h"
#include "base/core/messages.h"
#include "base/core/random.h"
#include "base/core/scope.h"
#include "base/core/text.h"
#include "base/formats/tensors.h"
#include "distributed/comm/values.h"
#include "distributed/launch/slurm.h"
#include "train/loop/eval_meeting.h"
#include "train/loop/same_samples.h"
#include "train/loop/same_weights.h"
#include "train/optim/parameters.h"

namespace fulmen::detail {
namespace {

/// Rank 0 draws as one process would. The others draw differently, but as a function of its generator.
void part_generators(Group& group, const DevicePlacement& placement) {
  if (group.size() == 1) return;
  const auto seed =
      from_value<std::uint64_t>(from_rank_zero(group, "the broadcast of the seed", global_random_hash));
  if (group.rank() != 0) placement.seed_generators(mix({seed, static_cast<std::uint64_t>(group.rank())}));
}

void warn_of_shared_memory(const ModelBase& model) {
  const StateDict parameters = model.named_parameters();
  for (const std::vector<std::string>& names : tied_names(parameters)) {
    const at::Tensor& first = parameters[names.front()];
    const auto is_first = [&](const std::string& name) { return parameters[name].is_same(first); };
    if (first.numel() == 0 || std::ranges::all_of(names, is_first)) continue;
    rank_zero_warn(
        concat(join(names),
               " share their memory, but each gets its own optimizer step; to tie them, register one "
               "tensor under both names"));
  }
}

StateDict with_unowned(StateDict weights, const Run& run) {
  for (const at::Tensor& tensor : unowned_parameters(run.optimizers.all(), run.participants.model())) {
    weights.insert(concat("the optimizer's own ", tensor_text(tensor), " at ", weights.size()), tensor);
  }
  return weights;
}

/// PyTorch's `checkpoint` runs layers again in the backward pass, and batch norm must meet the other ranks as
/// it did.
void run_within_step(const RunningStep& step, const std::function<void()>& pass) {
  const BackwardOnThisThread here;  // A device's own thread would not see the step.
  const auto leave = set_for_scope(running_step, &step);
  pass();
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

Run::Run(Call call, const JobPlan& plan, Group& ranks)
    : Call(std::move(call)),
      group(ranks),
      placement(options, group, plan.launched),
      learner(participants.model(), options, group, placement.device().type(), progress, optimizers,
              *parallelism, accumulation, profiler, activity,
              {.before_zero_grad = [this] { run_hook(FULMEN_HOOK(on_before_zero_grad)); },
               .before_backward = [this] { run_hook(FULMEN_HOOK(on_before_backward)); },
               .after_backward = [this] { run_hook(FULMEN_HOOK(on_after_backward)); },
               .before_step = [this] { run_hook(FULMEN_HOOK(on_before_optimizer_step)); },
               .after_step = [this] { run_hook(FULMEN_HOOK(on_after_optimizer_step)); },
               .clip =
                   [this](torch::optim::Optimizer& optimizer) {
                     hooks.call_model("configure_gradient_clipping", [&] {
                       participants.model().configure_gradient_clipping(optimizer, context);
                     });
                   },
               .as_part_of_step =
                   [this](const std::function<void()>& pass) { run_within_step(step_for_layers, pass); }}) {}

Run::ThreadScope Run::enter() const {
  const bool intercepts =
      options.channels_last || (options.sync_batchnorm && group.size() > 1) || !placement.device().is_cpu();
  return {.device = placement.use_device(),
          .runtime = placement.accelerator().enter(),
          .memory = BlockCache::Use(blocks),
          .kernels = KernelScope({.tuned_kernels = options.tuned_kernels,
                                  .fused_nodes = options.compile,
                                  .intercepts = intercepts})};
}

LoadedCheckpoint Run::find_checkpoint(const FitResult& last_fit) {
  const bool fitting = stage == Stage::fit;
  LoadedCheckpoint saved = checkpointer.open(
      [&] {
        const SourcePtr training = data.module == nullptr && data.training ? data.training(context) : nullptr;
        return RunRequest{.from = from,
                          .wanted = identity.describe_call(stage, from, training.get()),
                          .needs_folder = (!loggers.empty() && stage != Stage::predict) ||
                                          (fitting && !participants.savers().empty())};
      },
      last_fit);
  if (saved) on_rank_zero("the comparison of graphs", [&] { identity.expect_same_graph(saved); });
  if (saved) restore_before_setup(saved);
  if (!fitting) progress = {.epoch = last_fit.current_epoch, .global_step = last_fit.global_step};
  return saved;
}

LoadedCheckpoint Run::open(LoadedCheckpoint saved) {
  const bool fitting = stage == Stage::fit;
  from_value(from_rank_zero(group, "prepare_data", fitting ? global_seed : evaluation_seed), progress.seed);

  ranks_drew_apart = group.size() > 1 &&
                     !group.exchange("the comparison of seeds", {.claim = concat(global_seed())}).unanimous;

  if (group.place().local_rank == 0) {
    const PhaseGuard alone(phase, Scope::none);
    alone->alone_on_rank_zero = true;
    run_hook(FULMEN_HOOK(prepare_data));
  }
  group.exchange("the end of prepare_data", {.policy = WaitPolicy::while_rank_zero_works});
  run_hook(FULMEN_HOOK(setup));
  if (fitting) warn_of_shared_memory(participants.model());
  placement.move_module(participants.model(), options.precision, options.channels_last);
  Accelerator& accelerator = placement.accelerator();
  group.connect_device(
      placement.device(), accelerator.device_id(placement.device()).value_or(""),
      [&](const auto& store) { return accelerator.collective_backend(store, group.rank(), group.size()); });
  if (fitting && !options.save_frozen_weights && group.rank() == 0) model_state.note_base();
  if (!saved.left_out.is_none()) align_weights(group, participants.model());  // Only rank 0 needs the base.
  model_state.note_given_modes();
  if (saved) restore_after_setup(saved);
  step_for_layers.syncs_every_batch_norm = options.sync_batchnorm && !progress.older_defaults;
  align_weights(group, participants.model());
  part_generators(group, placement);
  return saved;
}

void Run::open_loaders() {
  // After a resume, the data module is asked as it last was before the checkpoint.
  const std::int64_t every = options.reload_dataloaders_every_n_epochs;
  const std::int64_t epoch = progress.epoch;
  if (stage == Stage::fit) progress.epoch = every > 0 ? epoch / every * every : 0;
  const std::uint64_t before = group.size() > 1 ? global_random_hash() : 0;
  const SourcePtr training = stage == Stage::fit && data.training ? data.training(context) : nullptr;
  const auto evaluation = data.evaluation ? data.evaluation(context) : std::vector<SourcePtr>();
  progress.epoch = epoch;
  loaders.open(training, evaluation);
  const auto may_differ = [](const SourcePtr& source) { return source && source->traits().may_differ; };
  const bool has_other_draws = may_differ(training) || std::ranges::any_of(evaluation, may_differ);
  if (group.size() > 1 &&
      on_any_rank(group, "the comparison of draws",
                  ranks_drew_apart || has_other_draws || global_random_hash() != before)) {
    expect_same_samples(group, training, evaluation);
  }
  if (group.rank() != 0 || stage != Stage::fit) return;
  if (data.module != nullptr) identity.note_data(training.get());
  if (every == 0) identity.note_validation(evaluation);
}

FitResult Run::close() {
  wait_for_saves();
  if (stage == Stage::fit) {
    compare_ranks();
    share_buffers();
    keep_final_state();
  }
  run_hook(FULMEN_HOOK(teardown));
  wait_for_saves();
  const std::optional<CheckpointInfo> best =
      stage == Stage::fit ? participants.best_checkpoint() : std::nullopt;
  sync_step();

  const Value shared = from_rank_zero(group, "the end of a Trainer call", [&] {
    const bool interrupted = stop.outcome() == StopReason::interrupted;
    loggers.close(interrupted ? RunStatus::interrupted : RunStatus::finished);
    if (options.profiler && stage == Stage::fit) rank_zero_info(profiler.report(progress.total_batches));
    update_record(interrupted ? "interrupted" : "finished", stop.message());
    if (const auto folder = checkpointer.folder(); folder && checkpointer.scores_its_run()) {
      RunRecord::add_metrics(*folder, metrics.latest().callback_metrics());
    }
    const std::optional<std::string> lacking = checkpointer.close();
    if (interrupted && stop.signal() == options.requeue_signal && slurm_job()) slurm_requeue();
    if (lacking) stage == Stage::fit ? throw Error(*lacking) : rank_zero_warn(*lacking);
    return Value::List{to_value(profiler.seconds()), placement.save_generators()};
  });
  // So that what the program draws next is the same on every rank.
  placement.load_generators(shared.as_list()[1]);

  return {.best = best,
          .current_epoch = progress.epoch,
          .global_step = progress.global_step,
          .log_dir = checkpointer.log_target().log_dir,
          .metrics = metrics.latest().callback_metrics(),
          .outputs = metrics.outputs(),
          .profile = from_value<Metrics>(shared.as_list()[0]),
          .stop_message = stop.message(),
          .stop_reason = stop.outcome().value_or(StopReason::skipped)};
}

void Run::tell_other_ranks(const std::exception_ptr& exception) noexcept {
  despite_failure([&] {
    try {
      std::rethrow_exception(exception);
    } catch (const JobError&) {  // NOLINT(bugprone-empty-catch): the others know already.
    } catch (...) {
      group.announce_failure(concat("failed in ", activity.name(), ": ", describe(exception)));
    }
  });
}

void Run::fail(const std::exception_ptr& exception) noexcept {
  tell_other_ranks(exception);
  phase = {.exception = exception};
  metrics.discard_step();
  checkpointer.note_failure();
  despite_failure([&] { weight_swap.swap_out(); });
  despite_failure([&] { run_hook(FULMEN_HOOK(on_exception)); });
  despite_failure([&] { checkpointer.wait_alone(); });
  while (!loggers.opened().empty()) despite_failure([&] { loggers.close(RunStatus::failed); });
  despite_failure([&] {
    // A fit that never began leaves the record of an earlier one alone.
    const std::optional<std::filesystem::path> folder = checkpointer.folder();
    if (folder && stage == Stage::fit && !record.has_begun() && !Manifest::exists(*folder)) {
      record.begin(folder, /*resumes=*/false, group.place());
    }
    update_record("failed", describe(exception));
  });
  despite_failure([&] {
    if (const std::optional<std::string> lacking = checkpointer.close()) throw Error(*lacking);
  });
}

void Run::on_rank_zero(std::string_view name, const std::function<void()>& work) {
  from_rank_zero(group, name, [&] {
    work();
    return Value();
  });
}

void Run::update_record(const char* status, std::string message) {
  if (!record.has_begun() || checkpointer.has_lost_folder()) return;
  record.write({.best = participants.best_checkpoint(),
                .epoch = progress.epoch,
                .global_step = progress.global_step,
                .hyperparameters = participants.model().hyperparameters(),
                .message = std::move(message),
                .metrics = metrics.latest().callback_metrics(),
                .seconds = stop.elapsed(),
                .status = status,
                .stop_reason = phase.exception ? std::nullopt : stop.outcome()});
}

void Run::run_hook(Hook hook, Audience audience) {
  hooks.call(hook, audience);
  save_requested();
}

void Run::call_step(const char* name, const std::function<void()>& step) {
  const std::string& exact = placement.unrounded_input();
  hooks.call_model(name, [&] {
    const Autocast autocast(exact.empty() ? options.precision : Precision::bf16_mixed,
                            placement.device().type(), true);
    try {
      placement.accelerator().run_step(step);
    } catch (c10::Error& error) {
      if (!exact.empty()) error.add_context(exact);
      throw;
    }
  });
}

std::optional<RankBatch> Run::next_batch(OpenLoader& loader) {
  const Profiler::Part part(profiler, phase.evaluating ? "evaluation" : "data");
  std::optional<RankBatch> next;
  activity.during("its loader", [&] { next = loader.next(); });
  if (next) transfer(next->batch);
  return next;
}

void Run::transfer(const AnyBatch& batch) {
  placement.begin_batch();
  activity.during("transfer_batch_to_device",
                  [&] { ModelAccess::transfer(participants.model(), batch, phase.evaluating, context); });
}

void Run::sync_step() {
  checkpointer.check();
  if (group.size() == 1) {
    stop.poll();
  } else {
    const Profiler::Part part(profiler, "communication");
    stop.agree(group, metrics.reduce_step(placement.device(), stop.report(group.rank())));
  }
  metrics.close_step();
  if (record.is_due()) update_record();
}

void Run::begin_collective(std::string_view name) {
  if (phase.alone_on_rank_zero) {
    throw Error(name,
                " is collective, and the other ranks are waiting for this one; call it before or after "
                "on_rank_zero or prepare_data");
  }
  if (phase.prediction != nullptr && phase.evaluating) {
    throw Error(
        name, " is collective, and each rank calls a stepper's predict alone; call it outside predict_step");
  }
  if (phase.scope == Scope::eval_batch) await_ranks_at_collective(group);
  if (phase.rank_on_standby) wake_standby_ranks(true);
}

Group& Run::group_for(std::string_view name) {
  begin_collective(name);
  learner.note_collective();
  return group;
}

void Run::compare_ranks() {
  if (group.size() == 1) return;
  const Profiler::Part part(profiler, "communication");
  expect_same_weights(group, with_unowned(participants.model().named_parameters(), *this),
                      progress.global_step);
  sample_counts.compare_ranks(group);
}

StateDict Run::all_weights() const {
  return with_unowned(flatten_tensors(weight_swap.training_weights()), *this);
}

std::int64_t Run::fingerprint() const {
  return fingerprint_of_tensors(weight_swap.evaluation_weights());
}

bool Run::is_validated() {
  if (progress.validated_at != progress.total_batches) return false;
  // Rank 0 decides, as a resume gives every rank the fingerprint that it has taken.
  const bool has_changed =
      group.rank() == 0 && progress.validated_weights != 0 && progress.validated_weights != fingerprint();
  return !on_any_rank(group, "the comparison with the validated weights", has_changed);
}

void Run::share_buffers() {
  if (!options.broadcast_buffers || group.size() == 1) return;
  const Profiler::Part part(profiler, "communication");
  broadcast_tensors(group, "the broadcast of buffers", participants.model().buffers());
}

void Run::fix_loss_weight(bool is_weighed) {
  if (metrics.has_default_weight() && (is_weighed || metrics.awaits_weight_for_a_mean())) {
    sample_counts.note(phase.evaluating ? phase.dataloader_idx : SampleCountCheck::training, *phase.batch);
  }
  metrics.fix_loss_weight();
}

bool Run::wake_standby_ranks(bool needed) {
  phase.rank_on_standby = false;
  return on_any_rank(group, "training_step", needed);
}

}  // namespace fulmen::detail
