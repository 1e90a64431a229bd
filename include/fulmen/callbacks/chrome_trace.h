#pragma once

#include <memory>

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/context.h>

namespace fulmen {

struct ChromeTraceOptions {
  /// The batches to let pass first.
  Count skip_batches = 5;
  /// The batches to record.
  Count trace_batches = 5;
};

/// Records LibTorch's operators on rank 0 for a few batches, as "trace.json" in the run's folder. Perfetto
/// and chrome://tracing open it.
class ChromeTrace : public Callback {
 public:
  using Options = ChromeTraceOptions;
  explicit ChromeTrace(const Options& options = {});

  void on_train_start(Context& ctx) override;
  void on_train_batch_start(Context& ctx) override;
  void on_train_batch_end(Context& ctx) override;
  void on_train_end(Context& ctx) override;
  void on_exception(Context& ctx) override;

 private:
  Options options_;
  std::int64_t batches_ = 0;
  std::shared_ptr<void> recording_;
};

}  // namespace fulmen
