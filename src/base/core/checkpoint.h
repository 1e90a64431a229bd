#pragma once

#include <filesystem>
#include <map>
#include <vector>

#include <fulmen/core/convert.h>

#include "base/core/dicts.h"

// A saved run. Each owner of state writes its own members, and reads them back. A `Value` that is nothing is
// a part that the checkpoint lacks. docs/reference/formats.md describes them all.
namespace fulmen::detail {

inline constexpr std::int64_t format_version = 2;

using NameSet = std::set<std::string>;
/// What a run is, as names and values. One that has changed in `setup` has both its values.
using Identity = std::set<std::pair<std::string, std::string>>;

/// What an exact resume needs of one rank.
struct RankCheckpoint {
  /// What was registered per rank, and the other registered entries in which this rank differs from rank 0.
  Value state, differing_state;
  Value generators, prediction_generators;
  Value::List gradients;
  Value group;
  Value epoch_metrics, metric_totals, step_metrics, loop_metrics;
  std::map<std::string, std::string> stop_requests, all_stop_requests;
  /// Whether its stream has ended in the open epoch.
  bool has_run_dry = false;
  FULMEN_FIELDS(has_run_dry, state, differing_state, generators, prediction_generators, gradients, group,
                epoch_metrics, metric_totals, step_metrics, loop_metrics, stop_requests, all_stop_requests)
};

/// What it needs of all ranks.
struct ResumeState {
  Value progress, accumulation, loggers;
  double elapsed = 0;
  std::int64_t world_size = 0, batch_checksum = 0;
  std::optional<std::int64_t> samples;

  Value metrics, measured_at = Value::Dict(), carried_metrics, step_row, epoch_row, outputs;
  NameSet validated_metrics;
  std::vector<std::string> unsaved_outputs;
  bool outputs_are_read_later = false;
  std::int64_t evaluation_steps = 0;

  Value gradients;
  std::vector<std::vector<std::string>> optimized_parameters;
  std::map<std::size_t, std::int64_t> observed_at;

  NameSet evaluating_modules, frozen_parameters;

  // As the program gave them, which shows what a later one has changed.
  Value configured_groups;
  std::vector<double> scheduled_rates;
  std::optional<NameSet> given_evaluating, given_frozen;

  /// These stand in for the checkpoint's own, where they are there: see `ResumePoint`.
  Value weights, local_buffers, unowned, param_groups, lr_schedulers;

  /// After a signal or an exception: the step and the fingerprint of the run's latest file before this one,
  /// and of the latest to resume from.
  std::vector<std::pair<std::int64_t, std::int64_t>> latest_saves;

  /// While a checkpoint is made, only this rank's.
  std::vector<RankCheckpoint> ranks;
  FULMEN_FIELDS(progress, accumulation, loggers, elapsed, world_size, batch_checksum, samples, metrics,
                measured_at, carried_metrics, step_row, epoch_row, outputs, validated_metrics,
                unsaved_outputs, outputs_are_read_later, evaluation_steps, gradients, optimized_parameters,
                observed_at, evaluating_modules, frozen_parameters, configured_groups, scheduled_rates,
                given_evaluating, given_frozen, weights, local_buffers, unowned, param_groups, lr_schedulers,
                latest_saves, ranks)
};

/// One that is being saved shares the live tensors.
struct Checkpoint {
  // Lightning has these too. `state_dict` has the weights to evaluate with.
  std::int64_t epoch = 0, global_step = 0;
  Value state_dict, training_weights, loops, hyperparameters;
  Value callbacks, optimizer_states, lr_schedulers, scaler;
  /// What hooks and other programs have added.
  Value::Dict other_entries;

  Identity identity;
  /// Of the `state_dict`, or 0.
  std::int64_t fingerprint = 0;
  /// The run's folder, and the path of its best checkpoint from there.
  std::filesystem::path folder, best;
  Value model_state, local_buffers, unowned;
  /// `Hooks::save_schema`, by the listener's key.
  Value schemas;
  /// The checksums of the tensors that the file lacks, under the keys where they would be.
  Value left_out;
  bool resized = false;
  /// Whether the run goes on under the defaults of release 0.2.
  bool older_defaults = false;
  FULMEN_FIELDS(identity, fingerprint, folder, best, model_state, local_buffers, unowned, schemas, left_out,
                resized, older_defaults)

  ResumeState resume;

  /// Lightning's checkpoints have optimizers, but not this.
  bool resumes_exactly() const { return !resume.progress.is_none(); }
  RankCheckpoint& own_rank() { return resume.ranks.front(); }
  /// Leaves the weights, the identity, and what it takes to build a model for them.
  void drop_resume_state();

  /// The dictionary that a file holds and that hooks see.
  Value to_dict() const;
  /// `file` must be of today's version. Anything but a checkpoint counts as a `state_dict`.
  static Checkpoint from_dict(const Value& file);
  /// Lets `change` edit that dictionary.
  void edit(const std::function<void(Value&)>& change);
};

/// Visits the tensors of a checkpoint's dictionary that ranks may hold in shards: the optimizers' state, and
/// gradients that are the same on all ranks.
void for_each_shardable(Value& file, const std::function<void(at::Tensor&)>& visit);

/// The checkpoint that a call starts from, if there is one, as one rank sees it.
struct LoadedCheckpoint : Checkpoint {
  std::filesystem::path path = {};
  /// Whether the run was cut off after the checkpoint, before a stop request could end it.
  bool stop_is_pending = false;
  int reader_rank = 0;
  int readers = 1;

  explicit operator bool() const { return !path.empty(); }
  /// Null if the run had no such rank.
  const RankCheckpoint* rank() const;
  /// That one and, if the run had more ranks than it now has, those from which this rank takes over.
  std::vector<RankCheckpoint> inherited_ranks() const;
};

}  // namespace fulmen::detail
