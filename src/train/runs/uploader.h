#pragma once

#include <condition_variable>
#include <thread>

#include "train/runs/manifest.h"
#include "train/runs/remote_run.h"

namespace fulmen::detail {

/// Keeps the copy of a run under `remote_dir`, on a thread. It has no queue: each round sends what the run
/// has by then, so a store that is slow or away costs neither memory nor disk.
class Uploader {
 public:
  /// The manifest's folder must be locked. From now on, the manifest may change only within `commit`.
  Uploader(std::string url, const Manifest& manifest);

  /// Runs `change` while no round is looking at the files, and starts a round.
  void commit(const std::function<void()>& change);
  /// Sends what is left. Returns what has not arrived and why, if anything.
  std::optional<std::string> finish();

 private:
  struct Change {
    std::string name;
    std::string version;
    InputFile contents;
  };
  /// What the copy lacks, and what it should no longer have.
  struct Round {
    /// In the order in which to send them.
    std::vector<Change> changes;
    /// Whether there were too many to hold open.
    bool has_more = false;
    std::vector<std::string> obsolete;
  };

  void keep_up(const std::stop_token& stop);
  /// Returns the store's error, if there is one.
  std::optional<std::string> try_round();
  /// Whether the copy is still this run's to write.
  bool claim_copy();
  /// The files that belong in the copy, by their names there.
  std::map<std::string, std::filesystem::path> local_files() const;
  Round plan_round();
  /// Returns whether all is there.
  bool send(const Round& round);
  /// Saves a file that someone has put into the copy, if there is one, under a name that the run now needs.
  void keep_foreign(const std::string& name);

  const std::string url_;
  const Manifest& manifest_;
  const std::filesystem::path folder_ = manifest_.folder();
  const std::string run_ = folder_.filename();
  const std::string history_ = contents_of(folder_ / history_name);
  std::mutex mutex_;
  std::condition_variable_any committed_;
  bool has_news_ = true;
  // Only the thread uses these, and `finish` after it.
  std::unique_ptr<RemoteStore> store_;
  Uploaded uploaded_ = read_uploaded(folder_);
  bool has_listed_copy_ = false;
  bool is_disowned_ = false;
  std::jthread thread_{[this](const std::stop_token& stop) { keep_up(stop); }};
};

}  // namespace fulmen::detail
