#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include <torch/nn/module.h>

#include "base/core/checkpoint.h"

// The weights that a fit starts from, such as a pretrained model's. A checkpoint may leave out those that are
// frozen and unchanged, since the program that resumes has them again. It then has their checksums.
namespace fulmen::detail {

class BaseWeights {
 public:
  BaseWeights() = default;
  explicit BaseWeights(const torch::nn::Module& model);

  /// Takes them out of `state_dict`, and out of any other dictionary that has them by name, such as an
  /// average.
  void leave_out(Checkpoint& checkpoint, const torch::nn::Module& model);

 private:
  /// What earlier checkpoints have left out, and is still frozen.
  std::set<std::string> left_out_;
  std::map<std::string, std::string> checksums_;
};

/// Fills the gaps in `contents` that `left_out` lists with the model's `weights`. Returns those that it could
/// not, as the model has other values or none, in words that end a message.
std::string put_back(Value& contents, const Value& left_out, const StateDict& weights);

}  // namespace fulmen::detail
