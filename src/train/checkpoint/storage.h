#pragma once

#include <fulmen/trainer/context.h>

#include "base/formats/torch_file.h"
#include "train/runs/run_folder.h"

namespace fulmen::detail {

/// A checkpoint's weights, and what it takes to build a model for them.
Value without_resume_state(Value checkpoint);

/// The files that are to get one checkpoint. This is where a save meets the file system.
class PendingFiles {
 public:
  /// Reserves a name, which it returns: `path`, or a version of it if that must not be overwritten.
  std::filesystem::path add(const std::filesystem::path& path, SaveOptions options);
  bool weights_only() const;

  /// Writes all files, and then deletes those that they replace. A kill loses none that `folder`, if there is
  /// one, has listed.
  void write(const Value& checkpoint, std::int64_t step, RunFolder* folder,
             const FetchTensor& fetch = &at::Tensor::cpu);

 private:
  struct File {
    AtomicFile file;
    bool weights_only;
  };

  std::vector<File> files_;
  std::vector<std::filesystem::path> replaced_;
};

}  // namespace fulmen::detail
