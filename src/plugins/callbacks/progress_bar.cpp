#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>

#include <fulmen/callbacks/progress_bar.h>

#include "base/core/environment.h"
#include "base/core/text.h"
#include "plugins/callbacks/terminal.h"

namespace fulmen {
namespace {

using namespace std::chrono_literals;
using detail::concat;
using detail::display_width;
using detail::styled;

constexpr std::size_t spark_length = 6;

std::string clock_text(double seconds) {
  const auto whole = std::llround(std::min(seconds, 1e9));
  const std::string tail = concat(':', std::setfill('0'), std::setw(2), whole % 60);
  return whole < 3600 ? concat(whole / 60, tail)
                      : concat(whole / 3600, ':', std::setfill('0'), std::setw(2), whole / 60 % 60, tail);
}

std::string rate_text(double rate) {
  return concat(std::fixed, std::setprecision(rate >= 10 ? 0 : 1), rate >= 1 ? rate : 1 / rate,
                rate >= 1 ? "/s" : " s each");
}

std::string bar(double share, int width) {
  std::array<std::string, 2> parts;
  const bool unicode = detail::terminal_has_unicode();
  for (int i = 0; i < width; ++i) {
    const bool filled = i < std::lround(share * width);
    parts.at(filled ? 0 : 1) += filled ? (unicode ? "━" : "#") : (unicode ? "─" : ".");
  }
  return styled("36", parts[0]) + styled("2", parts[1]);
}

/// The whole history, as the means of a few equal stretches.
std::string sparkline(const std::vector<double>& values) {
  if (values.size() < spark_length || !detail::terminal_has_unicode()) return {};
  std::array<double, spark_length> means{};
  for (std::size_t i = 0; i < spark_length; ++i) {
    const std::size_t first = i * values.size() / spark_length;
    const std::size_t end = (i + 1) * values.size() / spark_length;
    for (std::size_t k = first; k < end; ++k) means.at(i) += values[k] / static_cast<double>(end - first);
  }
  const auto [low, high] = std::ranges::minmax(means);
  constexpr std::array<const char*, 8> blocks = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  std::string line;
  for (const double mean : means) {
    line +=
        blocks.at(high > low ? static_cast<std::size_t>(std::lround(7 * (mean - low) / (high - low))) : 0);
  }
  return line;
}

}  // namespace

ProgressBar::ProgressBar(const Options& options)
    : refresh_rate_(options.refresh_rate.value_or(detail::variable("COLAB_GPU") ? 20 : 1)) {
  detail::OptionCheck("ProgressBar").at_least(0, "refresh_rate", refresh_rate_);
}

void ProgressBar::setup(Context& ctx) {
  active_ = ctx.is_global_zero() && refresh_rate_ > 0;
  terminal_ = active_ && detail::stdout_is_terminal();
  next_draw_ = Clock::now() + (terminal_ ? 0s : 30s);
  losses_.clear();
}

bool ProgressBar::advance(const Context& ctx, Phase& phase) {
  if (!active_) return false;
  phase.done = ctx.batch_idx() + 1;
  phase.total = ctx.num_batches();
  if (++phase.timed % refresh_rate_ != 0 && phase.done != phase.total) return false;
  phase.latest = Clock::now();
  return phase.latest >= next_draw_;
}

void ProgressBar::draw(const Context& ctx, const Phase& phase, bool final) {
  next_draw_ = Clock::now() + (terminal_ ? 100ms : 30s);
  const double seconds = std::chrono::duration<double>(phase.latest - phase.start).count();
  const double rate = static_cast<double>(phase.timed) / seconds;
  const std::string total = phase.total ? concat('/', *phase.total) : "";
  std::string status =
      concat(std::setw(terminal_ ? std::max(static_cast<int>(total.size()) - 1, 0) : 0), phase.done, total);
  if (seconds > 0) {
    status += " " + rate_text(rate) + " ";
    status += phase.total && !final
                  ? clock_text(static_cast<double>(*phase.total - phase.done) / rate) + " left"
                  : clock_text(seconds);
  }
  std::string metrics;
  for (const auto& [name, value] : ctx.progress_bar_metrics()) {
    if (&phase == &training_) {
      metrics += concat("  ", detail::printable(name), ' ', std::showpoint, std::setprecision(3), value);
    }
  }
  if (!terminal_) {
    detail::print(concat(phase.title, ": ", status, metrics, '\n'));
    return;
  }

  // What matters least goes first when the window is narrow: the sparkline, the bar, and then the metrics.
  const int columns = detail::terminal_columns() - 1;
  int room = columns - display_width(phase.title) - 1 - display_width(status) - display_width(metrics);
  std::string spark = &phase == &training_ && !final ? sparkline(losses_) : "";
  spark = spark.empty() || room < display_width(spark) + 1 + 7 ? "" : " " + spark;
  room -= display_width(spark);
  std::string line =
      detail::shorten(concat(phase.title, ' ', status, metrics), columns, detail::terminal_ellipsis());
  if (room >= 7 && phase.total > 0) {
    const double share = static_cast<double>(phase.done) / static_cast<double>(phase.total.value_or(1));
    line = concat(styled("1", phase.title), ' ', bar(share, std::min((room - 1) / 6 * 6, 24)), ' ', status,
                  styled("36", spark), metrics);
  }
  // The cursor waits at the start of the line, so that whatever else is printed is written over the bar.
  detail::print(concat("\r", line, "\033[K", final ? "\n" : "\r"));
}

void ProgressBar::on_train_start(Context& ctx) {
  on_train_epoch_start(ctx);  // A resume may enter an epoch in the middle.
}

void ProgressBar::on_train_epoch_start(Context& ctx) {
  const std::int64_t epochs = ctx.options().max_epochs.value_or(-1);
  training_ = {.title = concat("Epoch ", ctx.current_epoch() + 1, epochs > 0 ? concat('/', epochs) : "")};
}

void ProgressBar::on_train_batch_end(Context& ctx) {
  if (!advance(ctx, training_)) return;
  if (terminal_ && ctx.loss().defined()) {
    if (const auto loss = ctx.loss().item<double>(); std::abs(loss) < 1e100) losses_.push_back(loss);
    if (losses_.size() > 1024) losses_.erase(losses_.begin());
  }
  draw(ctx, training_, false);
}

void ProgressBar::on_train_epoch_end(Context& ctx) {
  if (training_.timed > 0) draw(ctx, training_, true);
}

void ProgressBar::on_train_end(Context& /*ctx*/) {
  if (terminal_) detail::print("\033[K");
}

void ProgressBar::on_exception(Context& ctx) {
  on_train_end(ctx);
}

void ProgressBar::on_validation_start(Context& ctx) {
  evaluation_ = {.title = ctx.sanity_checking() ? "Sanity check" : "Validating"};
}

void ProgressBar::on_test_start(Context& /*ctx*/) {
  evaluation_ = {.title = "Testing"};
}

void ProgressBar::on_predict_start(Context& /*ctx*/) {
  evaluation_ = {.title = "Predicting"};
}

void ProgressBar::evaluation_batch(const Context& ctx) {
  if (advance(ctx, evaluation_)) draw(ctx, evaluation_, false);
}

void ProgressBar::end_evaluation(const Context& ctx) {
  if (!active_) return;
  if (ctx.stage() == Stage::fit) {
    if (terminal_) detail::print("\033[K");
    if (training_.done != training_.total) {
      training_.start += Clock::now() - evaluation_.start;  // It is no part of the rate.
    }
    return;
  }
  draw(ctx, evaluation_, true);
  detail::TableRows rows = {{ctx.stage() == Stage::test ? "Test metric" : "Validation metric", "Value"}};
  for (const auto& [name, value] : ctx.callback_metrics()) {
    rows.push_back({name, concat(std::setprecision(5), value)});
  }
  if (rows.size() > 1) detail::print('\n' + detail::terminal_table(rows) + '\n');
}

void ProgressBar::on_validation_batch_end(Context& ctx) {
  evaluation_batch(ctx);
}

void ProgressBar::on_test_batch_end(Context& ctx) {
  evaluation_batch(ctx);
}

void ProgressBar::on_predict_batch_end(Context& ctx) {
  evaluation_batch(ctx);
}

void ProgressBar::on_validation_end(Context& ctx) {
  end_evaluation(ctx);
}

void ProgressBar::on_test_end(Context& ctx) {
  end_evaluation(ctx);
}

void ProgressBar::on_predict_end(Context& ctx) {
  end_evaluation(ctx);
}

}  // namespace fulmen
