#include <sstream>

#include <torch/csrc/autograd/profiler_legacy.h>

#include <fulmen/callbacks/chrome_trace.h>
#include <fulmen/core/messages.h>

#include "base/core/files.h"

namespace fulmen {
namespace {

// This profiler is in every build of LibTorch, and Kineto's is not.
struct Recording {
  std::ostringstream json;
  std::optional<torch::autograd::profiler::RecordProfile> profile{std::in_place, json};
};

}  // namespace

ChromeTrace::ChromeTrace(const Options& options) : options_(options) {
  const detail::OptionCheck check("ChromeTrace");
  check.at_least(0, "skip_batches", options.skip_batches);
  check.at_least(1, "trace_batches", options.trace_batches);
}

void ChromeTrace::on_train_start(Context& /*ctx*/) {
  batches_ = 0;
}

void ChromeTrace::on_train_batch_start(Context& ctx) {
  if (batches_++ == options_.skip_batches && ctx.is_global_zero()) recording_ = std::make_shared<Recording>();
}

void ChromeTrace::on_train_batch_end(Context& ctx) {
  if (batches_ == options_.skip_batches + options_.trace_batches) on_train_end(ctx);
}

void ChromeTrace::on_train_end(Context& ctx) {
  const auto recording = std::static_pointer_cast<Recording>(std::exchange(recording_, nullptr));
  if (!recording) return;
  recording->profile.reset();
  detail::write_file(ctx.log_dir() / "trace.json", recording->json.view());
  rank_zero_info(detail::concat("wrote the trace ", ctx.log_dir() / "trace.json"));
}

void ChromeTrace::on_exception(Context& ctx) {
  on_train_end(ctx);
}

}  // namespace fulmen
