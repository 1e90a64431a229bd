#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "core/files.h"

namespace fulmen::detail {

/// A run's folder, locked against other jobs. Its index lists the run's resumable checkpoints in the order
/// in which they were written, wherever they are.
class RunFolder {
 public:
  /// Creates the folder if need be.
  explicit RunFolder(const std::filesystem::path& path);
  /// The next free `version_N` under `root`.
  static RunFolder create_next(const std::filesystem::path& root);
  /// `name` under `root`, or else the first that is free of "name-2", "name-3" and so on.
  static RunFolder create_free(const std::filesystem::path& root, const std::string& name);

  /// Whether a fit has used the folder.
  static bool has_index(const std::filesystem::path& folder);
  /// The folder under `root` in which a fit last started or saved.
  static std::optional<std::filesystem::path> newest(const std::filesystem::path& root);
  /// The checkpoints in a run's folder that still exist, newest first.
  static std::vector<std::filesystem::path> checkpoints(const std::filesystem::path& folder);

  const std::filesystem::path& path() const { return path_; }

  /// Marks the start of a new run here. An earlier run's checkpoints stay listed until this one has its own.
  void begin_run();
  void record(const std::filesystem::path& checkpoint);

 private:
  void write_index(const std::vector<std::filesystem::path>& newest_first) const;

  std::filesystem::path path_;
  Descriptor lock_;
  bool lists_earlier_run_ = false;
};

}  // namespace fulmen::detail
