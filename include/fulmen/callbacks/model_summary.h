#pragma once

#include <string>

#include <torch/nn/module.h>

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/context.h>

namespace fulmen {

struct ModelSummaryOptions {
  /// The levels of submodules to list; -1 is all.
  Count max_depth = 1;
};

/// A table of a module's layers and their parameters, with totals.
std::string summarize(const torch::nn::Module& module, const ModelSummaryOptions& options = {});

/// Prints that on rank 0 when a fit starts.
class ModelSummary : public Callback {
 public:
  using Options = ModelSummaryOptions;
  explicit ModelSummary(const Options& options = {});

  void on_fit_start(Context& ctx) override;

 private:
  Options options_;
};

}  // namespace fulmen
