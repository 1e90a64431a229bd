#pragma once

#include "compute/exported/program_runner.h"

namespace fulmen::detail {

inline std::int64_t rows_in(const at::Tensor& tensor) {
  return tensor.dim() > 0 ? tensor.size(0) : 1;
}

/// Tells a model's outputs that have a row for each sample from its scalars. It serves one mode.
class OutputRoles {
 public:
  std::vector<at::Tensor> rows(const ProgramRunner::Results& results, std::int64_t samples);
  /// Those that the model has returned under a key.
  std::vector<std::pair<std::string, at::Tensor>> named_scalars(const ProgramRunner::Results& results,
                                                                std::int64_t samples);

 private:
  bool is_scalar(const ProgramRunner::Results& results, std::size_t index, std::int64_t samples);

  /// The outputs that have had rows in a batch of several samples.
  std::set<std::size_t> with_rows_;
};

}  // namespace fulmen::detail
