#pragma once

#include <future>

#include "base/core/checkpoint.h"
#include "distributed/comm/sharded_value.h"
#include "train/checkpoint/resume_point.h"
#include "train/checkpoint/run_choice.h"
#include "train/runs/uploader.h"

namespace fulmen::detail {

/// Owns the run's folder and its manifest, the saves that have been asked for, and the threads that write and
/// upload them. Rank 0 does the work, and tells the others.
class Checkpointer {
 public:
  Checkpointer(const TrainerOptions& options, Stage stage, Group& group)
      : options_(options), stage_(stage), group_(group) {}

  /// Picks the folder, and the checkpoint that the call starts from, if any. Only rank 0 makes the `request`.
  /// Collective.
  LoadedCheckpoint open(const std::function<RunRequest()>& request, const FitResult& last_fit);
  /// Replaces `open` for a save after the fit in `log_dir` has returned. If that save is to be `listed`
  /// there, rank 0 locks the folder again. Collective.
  void reopen(const std::filesystem::path& log_dir, bool listed);
  /// On other ranks than 0, only its `log_dir` is set.
  const LogTarget& log_target() const { return choice_.logs; }
  /// On rank 0: see `RunChoice`.
  bool was_picked() const { return choice_.was_picked; }
  bool scores_its_run() const { return choice_.scores_its_run; }
  /// `Context::saved_files`.
  const std::vector<SavedFile>& saved_files() const { return saved_files_; }
  /// Before `record_start`: leaves the run's files to the user, as their scores can no longer be compared.
  void release_files();
  bool has_released_files() const { return has_released_files_; }
  /// Enters a fit in its folder. It `pins` a checkpoint that was given by its path.
  void record_start(const Identity& identity, const LoadedCheckpoint& saved, bool pins);
  /// Notes that a stop request has ended the fit.
  void record_stop(std::int64_t step);
  /// On rank 0, the run's folder, if the call has one.
  std::optional<std::filesystem::path> folder() const;
  bool has_lost_folder() const { return choice_.folder && choice_.folder->is_lost(); }
  /// Completes the copy under `remote_dir`, and unlocks the folder. Returns what the copy lacks, if anything.
  [[nodiscard]] std::optional<std::string> close();

  /// The saves that are to get the state of one moment.
  struct Request {
    Manifest::Commit files;
    /// The most urgent of theirs. Empty if there is no save.
    std::optional<SaveTiming> timing;
    bool weights_only = true;
    /// Whether it only lets a broken run go on, and so is none of the files that the run ends with.
    bool is_emergency = true;
  };

  /// Adds a save to the request, and returns the name that it will have. Collective.
  std::filesystem::path request(const std::filesystem::path& path, const SaveOptions& options,
                                bool is_breaking_off = false);
  bool has_request() const { return request_.timing.has_value(); }
  /// `Context::is_saved`, for the weights that have this `fingerprint`.
  bool has_saved(std::int64_t step, std::int64_t fingerprint, bool weights_only) const;
  Request take_request() { return std::exchange(request_, {}); }
  /// Writes now, or starts to write a copy. With `sharded` tensors, no rank has room for one. Collective.
  void write(Request request, Checkpoint checkpoint, const ShardedTensors& sharded);

  /// Throws if a background save has failed.
  void check();
  /// Returns once every file is on the disk. Collective, unless it is for this rank alone.
  void wait();
  void wait_alone();
  /// The run has failed: drops the request, and lets rank 0 save even if another rank has died.
  void note_failure();

  /// Gives rank 0's checkpoint the state of every rank. Collective.
  void gather_ranks(Checkpoint& checkpoint);
  /// From now on, `apply_resume_point` makes a checkpoint resume from `state`: see `ResumePoint`. Collective.
  void set_resume_point(Checkpoint state, const std::vector<std::string>& savers);
  [[nodiscard]] bool apply_resume_point(Checkpoint& checkpoint) const {
    return !resume_point_ || resume_point_->apply_to(checkpoint);
  }
  bool has_resume_point() const { return has_resume_point_; }
  void drop_resume_point() {
    resume_point_.reset();
    has_resume_point_ = false;
  }

 private:
  void expect_own_folder() const;
  Value on_rank_zero(const std::function<Value()>& work);
  void read_manifest();
  void write_files(Manifest::Commit files, const Checkpoint& checkpoint, const FetchTensor& fetch);

  const TrainerOptions& options_;
  Stage stage_;
  Group& group_;
  RunChoice choice_;
  Manifest manifest_;
  std::vector<SavedFile> saved_files_;
  bool has_released_files_ = false;
  /// What a branch takes over from its run, which may delete it.
  std::filesystem::path inherited_best_;
  Request request_;
  /// The step and the fingerprint of the latest file, and of the latest one to resume from.
  std::pair<std::int64_t, std::int64_t> latest_{-1, 0}, latest_resumable_{-1, 0};
  /// Only rank 0 holds it.
  std::optional<ResumePoint> resume_point_;
  bool has_resume_point_ = false;
  /// On rank 0, the folder of the latest save.
  std::optional<std::filesystem::path> saved_in_;
  bool failed_ = false;
  // Last, so that their threads end before the folder is unlocked.
  std::optional<Uploader> uploader_;
  std::future<void> writing_;
};

}  // namespace fulmen::detail
