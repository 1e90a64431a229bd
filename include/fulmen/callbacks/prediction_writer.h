#pragma once

#include <filesystem>
#include <functional>

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/context.h>

namespace fulmen {

struct PredictionWriterOptions {
  /// Each rank writes "loaderL-batchB-rankR.pt" there for each of its batches: a dictionary of what the batch
  /// collected, with the samples' places as "indices". Set this or `write`.
  std::filesystem::path dirpath = {};
  /// Gets the same, to store it in a way of your own.
  std::function<void(Context& ctx, const Outputs& rows, const at::Tensor& indices)> write = {};
};

/// Streams predictions out batch by batch, so that they take no memory and are not in the result.
class PredictionWriter : public Callback {
 public:
  using Options = PredictionWriterOptions;
  explicit PredictionWriter(Options options);

  void on_predict_start(Context& ctx) override;
  void on_predict_batch_end(Context& ctx) override;

 private:
  Options options_;
};

}  // namespace fulmen
