#include <fulmen/callbacks/monitors.h>
#include <fulmen/core/messages.h>

namespace fulmen {
namespace {

using Clock = std::chrono::steady_clock;
using detail::concat;

void log_rates(Context& ctx) {
  const Optimizers& optimizers = ctx.optimizers();
  for (std::size_t i = 0; i < optimizers.size(); ++i) {
    const auto& groups = optimizers[i].param_groups();
    for (std::size_t k = 0; k < groups.size(); ++k) {
      std::string name = "lr";
      if (optimizers.size() > 1) name += concat("/optimizer", i);
      if (groups.size() > 1) name += concat("/group", k);
      ctx.log(name, groups[k].options().get_lr());
    }
  }
}

bool row_is_due(const Context& ctx) {
  const std::int64_t every = ctx.options().log_every_n_steps;
  return every > 0 && !ctx.accumulating() && ctx.global_step() % every == 0;
}

}  // namespace

void LearningRateMonitor::on_train_epoch_start(Context& ctx) {
  if (options_.logging_interval == Interval::epoch) log_rates(ctx);
}

void LearningRateMonitor::on_before_optimizer_step(Context& ctx) {
  if (options_.logging_interval == Interval::step) log_rates(ctx);
}

void DeviceStatsMonitor::on_train_batch_end(Context& ctx) {
  if (!row_is_due(ctx)) return;
  const Metrics stats = ctx.accelerator().device_stats(ctx.device());
  if (stats.empty() && !std::exchange(told_of_none_, true)) {
    rank_zero_debug(concat("the device ", ctx.device(), " has no statistics"));
  }
  for (const auto& [name, value] : stats) ctx.log("device/" + name, value, {.reduce_fx = Reduce::max});
}

void ThroughputMonitor::on_train_start(Context& /*ctx*/) {
  mark_ = Clock::now();
  time_ = {};
  samples_ = batches_ = 0;
}

void ThroughputMonitor::on_train_epoch_start(Context& /*ctx*/) {
  mark_ = Clock::now();
}

void ThroughputMonitor::on_validation_end(Context& /*ctx*/) {
  mark_ = Clock::now();
}

void ThroughputMonitor::on_train_batch_end(Context& ctx) {
  const auto now = Clock::now();
  time_ += now - std::exchange(mark_, now);
  samples_ += ctx.batch_size();
  ++batches_;
  if (!row_is_due(ctx)) return;
  ctx.log("throughput/samples_per_second", ctx.all_reduce(static_cast<double>(samples_)) / time_.count());
  ctx.log("throughput/batches_per_second", static_cast<double>(batches_) / time_.count());
  on_train_start(ctx);
}

}  // namespace fulmen
