#pragma once

#include <string>
#include <vector>

#include "base/core/checkpoint.h"
#include "base/core/files.h"

namespace fulmen::detail {

/// The run as it was when a stop cut an epoch short. The hooks that end an epoch run all the same, and a
/// resume must go on from before them.
class ResumePoint {
 public:
  /// `checkpoint` is of that moment, and need not have the optimizers. The states of the callbacks among
  /// `savers` are never taken back, as they must remember the files that they write. Large weights are not
  /// kept in memory. If a save is expected, they go to a file without a name in the `scratch` folder.
  ResumePoint(const Checkpoint& checkpoint, const std::vector<std::string>& savers,
              const std::optional<std::filesystem::path>& scratch);

  /// Makes a later checkpoint say that the epoch goes on. Its `state_dict` stays as the hooks have left it.
  /// Returns false if the hooks have changed weights that were not kept.
  bool apply_to(Checkpoint& checkpoint) const;

 private:
  /// A copy, or else a hash.
  Value trained_;
  std::optional<InputFile> spilled_;
  ResumeState resume_;
  Value model_state_;
  Value::Dict callbacks_;
};

}  // namespace fulmen::detail
