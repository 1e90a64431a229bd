#include <cmath>
#include <numeric>

#include <fulmen/callbacks/guards.h>
#include <fulmen/core/messages.h>
#include <fulmen/trainer/model.h>

#include "base/core/files.h"

namespace fulmen {

SpikeDetection::SpikeDetection(const Options& options) : options_(options) {
  const detail::OptionCheck check("SpikeDetection");
  check.at_least(0, "atol", options.atol);
  check.at_least(0, "rtol", options.rtol);
  check.at_least(1, "warmup", options.warmup);
  check.at_least(1, "window", options.window);
  register_state("recent", recent_);
  register_state("batches", batches_);
}

void SpikeDetection::setup(Context& ctx) {
  if (ctx.stage() != Stage::fit) return;
  recent_.clear();
  batches_ = 0;
}

void SpikeDetection::on_train_batch_start(Context& /*ctx*/) {
  checked_ = false;
}

void SpikeDetection::on_after_backward(Context& ctx) {
  if (ctx.model().automatic_optimization) check(ctx);
}

void SpikeDetection::on_train_batch_end(Context& ctx) {
  check(ctx);
}

void SpikeDetection::check(Context& ctx) {
  if (std::exchange(checked_, true)) return;
  const std::optional<double> measured = ctx.mean_loss();
  if (!measured) return;
  const double loss = *measured;
  const std::string place = detail::concat("SpikeDetection: the loss is ", loss, " in batch ",
                                           ctx.batch_idx(), " of epoch ", ctx.current_epoch());
  if (!std::isfinite(loss)) throw Error(place, "; check that batch, or lower the learning rate");
  if (batches_ >= options_.warmup && (options_.atol || options_.rtol)) {
    const double mean =
        std::accumulate(recent_.begin(), recent_.end(), 0.0) / static_cast<double>(recent_.size());
    if (loss - mean > std::max(options_.atol.value_or(0), options_.rtol.value_or(0) * std::abs(mean))) {
      throw Error(place, ", against a recent mean of ", mean, "; check that batch, or raise rtol");
    }
  }
  ++batches_;
  recent_.push_back(loss);
  if (std::ssize(recent_) > options_.window) recent_.pop_front();
}

OnExceptionCheckpoint::OnExceptionCheckpoint(Options options) : options_(std::move(options)) {
  detail::OptionCheck("OnExceptionCheckpoint")
      .that(!options_.filename.empty() && options_.filename.find('/') == std::string::npos, "filename",
            std::quoted(options_.filename), "one name; put folders in dirpath");
  detail::expect_local(options_.dirpath);
}

void OnExceptionCheckpoint::setup(Context& /*ctx*/) {
  first_step_.reset();
}

void OnExceptionCheckpoint::on_train_start(Context& ctx) {
  first_step_ = ctx.global_step();
}

void OnExceptionCheckpoint::on_exception(Context& ctx) {
  if (!first_step_ || first_step_ == ctx.global_step()) {
    return;  // Before a step, there is nothing to lose, and a resume may be half done.
  }
  const std::filesystem::path folder =
      options_.dirpath.empty() ? ctx.log_dir() / "checkpoints" : options_.dirpath;
  rank_zero_info(detail::concat("saved ", ctx.save_checkpoint(folder / (options_.filename + ".ckpt"))));
}

}  // namespace fulmen
