#pragma once

#include <string>
#include <vector>

#include <fulmen/core/value.h>

namespace fulmen::detail {

/// The run as it was when a stop cut an epoch short. The hooks that end an epoch run all the same, and a
/// resume must go on from before them.
///
/// The weights are copied on write, so on the CPU they take memory only if one of those hooks changes them.
class EpochCut {
 public:
  /// `checkpoint` is of that moment, and need not have the optimizers. The states of the callbacks among
  /// `savers` are never taken back, as they must remember the files that they write.
  EpochCut(const Value& checkpoint, const Value& param_groups, const std::vector<std::string>& savers);
  EpochCut(const EpochCut&) = delete;
  EpochCut& operator=(const EpochCut&) = delete;
  ~EpochCut();

  /// Makes a later checkpoint say that the epoch goes on. Its `state_dict` stays as the hooks have left it.
  void apply_to(Value& checkpoint) const;

 private:
  struct SharedMemory {
    at::Storage live;
    at::Storage copy;
    const void* address;
  };

  at::Tensor copy_on_write(const at::Tensor& weight);

  Value weights_;
  std::vector<SharedMemory> shared_;
  Value resume_;
  Value model_state_;
  Value::Dict callbacks_;
};

}  // namespace fulmen::detail
