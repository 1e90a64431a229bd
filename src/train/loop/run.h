#pragma once

#include "base/core/block_cache.h"
#include "compute/devices/device_placement.h"
#include "compute/devices/process_settings.h"
#include "compute/kernels/kernel_scope.h"
#include "distributed/launch/job_plan.h"
#include "distributed/parallel/running_step.h"
#include "train/checkpoint/checkpointer.h"
#include "train/checkpoint/model_state.h"
#include "train/loop/hook_dispatch.h"
#include "train/loop/phase.h"
#include "train/loop/run_identity.h"
#include "train/loop/run_loaders.h"
#include "train/loop/sample_count_check.h"
#include "train/loop/stop_rule.h"
#include "train/optim/sharded_optimizer.h"
#include "train/runs/run_record.h"
#include "train/step/buffer_copies.h"
#include "train/step/finite_check.h"
#include "train/step/step_rewind.h"
#include "train/step/weight_swap.h"

namespace fulmen::detail {

/// What the caller gives to one call of the Trainer.
struct Call {
  Stage stage;
  TrainerOptions options;
  Participants participants;
  DataPlan data;
  RunOptions from;
  /// Whether the caller has the loop, and so no loaders.
  bool is_stepper = false;
};

/// A fit as it has ended, for `Trainer::save_checkpoint`. It shares its tensors with their owners.
struct FinalState {
  /// A checkpoint's dictionary, without the `state_dict` and what `on_save_checkpoint` adds.
  Value checkpoint;
  /// Why it lacks what a resume needs, if it does.
  std::string fault;
  /// Whether `ResumePoint::apply_to` has failed on it.
  bool lost_resume_point = false;
  FULMEN_FIELDS(checkpoint, fault, lost_resume_point)

  /// Shows whether the weights or the registered tensors have changed since.
  std::int64_t fingerprint(const torch::nn::Module& model) const;
};

/// One rank's part in a call: the owners of its state, wired together. Its functions are those that need
/// several owners in a certain order. Only the loops and `Context` see it.
struct Run : Call {
  Run(Call call, const JobPlan& plan, Group& ranks);

  Group& group;
  ProcessSettings settings{options, group};
  Profiler profiler{options.profiler};
  Activity activity;
  DevicePlacement placement;
  BlockCache blocks{placement.device().is_cpu()};

  // The loops' own.
  Progress progress;
  Phase phase;

  Context context{*this};
  RunningStep step_for_layers{
      .group_for = [this](std::string_view name) -> Group& { return group_for(name); },
      .batch_size = [this] { return context.batch_size(); },
      .loss_weight = [this] { return context.loss_weight(); },
      .name_of = [this](const at::Tensor& tensor) { return model_state.name_of(tensor); }};
  HookDispatch hooks{participants, context, profiler, activity};
  RunLoaders loaders{options, stage, group, placement.device(), progress, profiler};
  LoggerSet loggers{participants.loggers()};
  MetricLog metrics{stage, group, progress, loggers, profiler};
  ModelState model_state{participants.model(), stage};
  SampleCountCheck sample_counts;
  WeightSwap weight_swap{participants.model()};
  std::unique_ptr<Parallelism> parallelism = options.shard == Shard::optimizer && group.size() > 1
                                                 ? make_sharded_optimizer(group)
                                                 : make_replicated(group);
  OptimizerSet optimizers{participants.model(), options, *parallelism, progress};
  Accumulation accumulation{options};
  Learner learner;
  StepRewind step_rewind{group, placement, progress, accumulation, learner, metrics};
  /// There if a batch may have to be taken back.
  std::optional<BufferCopies> buffer_copies;
  FiniteCheck finite{options, progress};
  StopRule stop{options, progress, accumulation};
  Checkpointer checkpointer{options, stage, group};
  /// Whether the ranks came to this call with different seeds.
  bool ranks_drew_apart = false;
  RunIdentity identity{participants, options};
  RunRecord record;
  /// What `Trainer::save_checkpoint` needs, once a fit has closed.
  FinalState final_state;

  // run.cpp: what every call does first, last and in between.

  /// What a thread has in force while it works for the run. Afterwards it is as it was.
  struct ThreadScope {
    c10::OptionalDeviceGuard device;
    std::shared_ptr<void> runtime;
    BlockCache::Use memory;
    KernelScope kernels;
  };
  ThreadScope enter() const;
  /// Picks the folder and the checkpoint, and hands out what that knows of the data.
  LoadedCheckpoint find_checkpoint(const FitResult& last_fit);
  /// Calls `prepare_data` and `setup`, restores the model, and makes the ranks' models alike.
  LoadedCheckpoint open(LoadedCheckpoint saved);
  void open_loaders();
  /// Calls `teardown`, closes the loggers and returns the result.
  FitResult close();
  /// Tells the other ranks and the listeners that the call is ending with `exception`.
  void fail(const std::exception_ptr& exception) noexcept;
  void tell_other_ranks(const std::exception_ptr& exception) noexcept;

  /// Collective. Every rank throws what `work` throws.
  void on_rank_zero(std::string_view name, const std::function<void()>& work);
  /// Writes run.json, on rank 0 of a fit that has a folder.
  void update_record(const char* status = "running", std::string message = {});

  /// A hook, and then the saves that it has put off until "after the hook".
  void run_hook(Hook hook, Audience audience = Audience::all);
  /// One of the model's steps, in the run's precision.
  void call_step(const char* name, const std::function<void()>& step);
  /// The next batch of a loader that has been started, on the run's device.
  std::optional<RankBatch> next_batch(OpenLoader& loader);
  void transfer(const AnyBatch& batch);
  /// The one small exchange between steps: the step's metrics, stop requests, signals and the time.
  void sync_step();
  /// Throws where the ranks might not all reach a collective that the user's code asks for.
  void begin_collective(std::string_view name);
  /// The same for one that the backward pass may answer.
  Group& group_for(std::string_view name);
  /// Collective. Throws if the ranks have drifted apart, in their weights or in the shapes of their batches.
  void compare_ranks();
  /// What is trained and saved, by name.
  StateDict all_weights() const;
  /// Of the weights that a validation or a checkpoint would now get.
  std::int64_t fingerprint() const;
  /// Collective. Whether the latest validation has scored just those.
  bool is_validated();
  /// Collective. Gives every rank the buffers of rank 0, if the options say so.
  void share_buffers();
  /// Ends a step's `set_loss_weight`. `is_weighed` says whether its gradient is averaged with others.
  void fix_loss_weight(bool is_weighed);
  /// Tells a rank that has no samples whether the step needs it. Returns whether any rank says so.
  bool wake_standby_ranks(bool needed);

  // run_state.cpp: the lists of what goes into a checkpoint, and of what comes back when.

  /// `Context::save_checkpoint`.
  std::filesystem::path save_checkpoint(const std::filesystem::path& path, const SaveOptions& how);
  void save_requested();
  void wait_for_saves();
  /// Keeps what a resume needs to go on from here, although the hooks that end an epoch are about to run.
  void mark_resume_point();
  void keep_final_state();
  /// `Trainer::save_checkpoint`, in a run that is made for nothing else.
  std::filesystem::path save_final_state(const FinalState& kept, std::int64_t fingerprint,
                                         const FitResult& fit, const std::filesystem::path& path,
                                         const SaveOptions& how);

  // A resume has four parts, since hooks that run on every start lie between them.
  void restore_before_setup(const LoadedCheckpoint& saved) const;
  void restore_after_setup(LoadedCheckpoint& saved);
  void restore_after_fit_start(const LoadedCheckpoint& saved);
  void restore_after_train_start(const LoadedCheckpoint& saved);

 private:
  Checkpoint snapshot();
  /// A snapshot with the optimizers and the best checkpoint.
  Checkpoint whole_snapshot();
  /// Runs `call` with the checkpoint as `Context::checkpoint`.
  void let_hooks_edit(Checkpoint& checkpoint, const std::function<void()>& call);
};

}  // namespace fulmen::detail
