#pragma once

#include <condition_variable>
#include <optional>
#include <thread>
#include <vector>

#include "train/runs/remote_run.h"

namespace fulmen::detail {

/// Keeps the copy of a run's folder under `remote_dir`, on a thread. It has no queue: each round sends what
/// the folder has by then, so a store that is slow or away costs neither memory nor disk.
class Uploader {
 public:
  /// The folder must be locked.
  Uploader(std::string url, std::filesystem::path folder);

  /// Sends what is left, and warns of what has not arrived.
  void finish();

 private:
  struct Change {
    std::string name;
    std::string version;
    InputFile contents;
  };
  /// The folder between two saves.
  struct View {
    Uploaded versions;
    /// If one of these is lost here, the copy keeps it.
    std::set<std::string> live;
    /// In the order in which to send them.
    std::vector<Change> changes;
    /// Whether there were too many to hold open.
    bool has_more = false;
  };

  void keep_up(const std::stop_token& stop);
  /// Returns the store's error, if there is one.
  std::optional<std::string> try_round();
  /// Returns whether all is there.
  bool send_changes();
  /// Whether the copy is still this run's to write.
  bool claim_copy();
  Uploaded local_versions() const;
  View take_view() const;
  void warn_of_outside_files();

  const std::string url_;
  const std::filesystem::path folder_;
  const std::string run_;
  const std::string history_;
  // Only the thread uses these, and `finish` after it.
  std::unique_ptr<RemoteStore> store_;
  /// What the copy has, once that has been asked.
  std::optional<Uploaded> uploaded_;
  bool is_disowned_ = false;
  bool has_warned_of_outside_ = false;
  std::jthread thread_;
};

}  // namespace fulmen::detail
