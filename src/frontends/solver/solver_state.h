#pragma once

#include <map>

#include <fulmen/trainer/callback.h>

#include "frontends/solver/solver_array.h"

namespace fulmen::detail {

/// The blocks of memory that a solver has registered, in each rank's part of a checkpoint. A resume comes
/// before they are registered, so their contents wait here.
class SolverState final : public Callback {
 public:
  SolverState();

  /// Writes to the block what the checkpoint has for it. A known name only gets the new memory.
  void add(const std::string& name, const SolverArray& block);
  /// The fit goes on: warns of saved blocks that the solver has not asked for.
  void close();

  void on_load_checkpoint(Context& /*ctx*/) override { resumed_ = true; }

 private:
  Value save_blocks() const;

  std::map<std::string, SolverArray> blocks_;
  std::map<std::string, at::Tensor> unclaimed_;
  bool resumed_ = false;
  bool closed_ = false;
};

}  // namespace fulmen::detail
