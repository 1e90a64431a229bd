#pragma once

#include <fulmen/trainer/context.h>

#include "base/core/checkpoint.h"
#include "base/core/profiler.h"
#include "distributed/comm/group.h"
#include "train/progress.h"

namespace fulmen::detail {

/// A loader in use, with the limit that the options put on it.
class OpenLoader {
 public:
  /// `every_pass` has what all passes share: the device, the limit, the rank, the world size and whether to
  /// shuffle.
  OpenLoader(SourcePtr source, Pass every_pass)
      : source_(std::move(source)), every_pass_(std::move(every_pass)), reader_(source_->open()) {}

  SourceTraits traits() const { return source_->traits(); }
  /// This rank's batches in a pass that goes by way of `from`, if that is known.
  std::optional<std::int64_t> length(std::int64_t epoch = 0, const DataPosition& from = {}) const;

  /// Starts this rank's part of `pass`, within the lower of the two limits.
  void start(Pass pass) { reader_->start(own_part(std::move(pass))); }
  std::optional<RankBatch> next();
  /// For ranks whose own ranges differ in length: the length of their passes together.
  void set_common_length(std::optional<std::int64_t> length) { common_length_ = length; }

 private:
  Pass own_part(Pass pass) const;

  SourcePtr source_;
  Pass every_pass_;
  std::unique_ptr<Reader> reader_;
  std::optional<std::int64_t> common_length_;
};

/// The loaders of a run, and the places in the training data at which it validates.
class RunLoaders {
 public:
  RunLoaders(const TrainerOptions& options, Stage stage, Group& group, at::Device device,
             const Progress& progress, Profiler& profiler)
      : options_(options),
        stage_(stage),
        group_(group),
        device_(device),
        progress_(progress),
        profiler_(profiler) {}

  /// Checks the loaders against the options and across ranks. `training` may be null. Collective.
  void open(const SourcePtr& training, const std::vector<SourcePtr>& evaluation);

  /// Null outside a fit, and for a stepper.
  OpenLoader* training() { return training_ ? &*training_ : nullptr; }
  std::vector<OpenLoader>& evaluation() { return evaluation_; }
  /// The batches of the first epoch, on which estimates and fractions are based.
  std::optional<std::int64_t> training_length() const {
    return training_ ? training_->length() : std::nullopt;
  }
  /// Those of the epoch that is open, if there is one.
  std::optional<std::int64_t> epoch_length() const;

  /// A stepper's fit validates only when it is told to.
  bool validates_in_this_epoch() const;
  bool validates_once_per_epoch() const;
  /// Whether a validation is to follow the batch that comes next.
  bool validation_follows() const;
  /// Whether the clock asks for one now. All ranks have the same `elapsed` seconds.
  bool validation_is_overdue(double elapsed) const;

  /// Where the loader does not know it, asks the other ranks for the whole batch's size, and whether it is
  /// the `last`. Returns false at the end of the data. A rank whose own stream has ended gets a batch of no
  /// samples while others go on. Collective.
  bool agree_on_batch(std::optional<RankBatch>& batch, bool& last);

  /// Whether this rank's stream has ended in the present epoch, and must not be asked again.
  bool has_run_dry() const { return dry_since_ && *dry_since_ <= progress_.position.batches; }
  /// Keeps the first batch of a pass, for steps in which this rank has no samples.
  void keep_stand_in(const RankBatch& batch);
  /// Whether its stream has had batches in this epoch, all of them before a resume.
  bool lacks_stand_in() const {
    return has_run_dry() && !stand_in_ && progress_.position.batches > 0 && dry_since_ != 0;
  }
  void forget_pass();

  void save(Checkpoint& state) const;
  void restore(const LoadedCheckpoint& saved);
  /// Where the saved run goes on with today's batches. Warns if samples may then be repeated or missed.
  DataPosition resumed_position(const LoadedCheckpoint& saved) const;

 private:
  struct Limit;
  bool outlasts_streams(const SourceTraits& traits) const;
  OpenLoader open_one(const SourcePtr& source, const Limit& limit);
  void open_evaluation(const std::vector<SourcePtr>& sources);
  std::optional<std::int64_t> batches_between_validations() const;

  const TrainerOptions& options_;
  Stage stage_;
  Group& group_;
  at::Device device_;
  const Progress& progress_;
  Profiler& profiler_;
  std::optional<OpenLoader> training_;
  std::vector<OpenLoader> evaluation_;
  /// A batch of the epoch. An exception may take the run back to before it.
  std::optional<std::int64_t> dry_since_;
  std::optional<AnyBatch> stand_in_;
  /// Empty if validations are at the end of the epoch.
  std::optional<std::int64_t> validation_interval_;
};

}  // namespace fulmen::detail
