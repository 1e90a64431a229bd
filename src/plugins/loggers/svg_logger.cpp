#include <cmath>

#include <fulmen/loggers/svg_logger.h>

#include "base/core/files.h"
#include "plugins/loggers/chart.h"
#include "plugins/loggers/worker.h"

namespace fulmen {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t most_points = 400;
constexpr std::size_t most_curves = 48;
constexpr std::chrono::seconds redraw_interval(5);

void halve(std::vector<double>& numbers) {
  for (std::size_t i = 0; i < numbers.size() / 2; ++i) {
    numbers[i] = (numbers[2 * i] + numbers[(2 * i) + 1]) / 2;
  }
  numbers.resize(numbers.size() / 2);
}

}  // namespace

void detail::Curve::add(double step, double value) {
  if (steps.empty() || values.empty() || filled >= stride) {
    if (steps.size() >= most_points) {
      halve(steps);
      halve(values);
      stride *= 2;
    }
    steps.push_back(0);
    values.push_back(0);
    filled = 0;
  }
  const auto count = static_cast<double>(++filled);
  steps.back() += (step - steps.back()) / count;
  values.back() += (value - values.back()) / count;
}

SVGLogger::SVGLogger() {
  register_state("curves", curves_);
  register_state("best_step", best_step_);
}

SVGLogger::~SVGLogger() = default;

void SVGLogger::open(const LogTarget& target) {
  if (target.mode == LogMode::append) return;  // An evaluation has no curves.
  path_ = target.log_dir / "metrics.svg";
  if (target.previous_dir != target.log_dir) detail::set_aside(path_);
  if (target.mode == LogMode::start) {
    curves_.clear();
    best_step_.reset();
  }
  next_draw_ = Clock::now() + redraw_interval;
  worker_ = std::make_unique<detail::Worker>();
}

void SVGLogger::log_metrics(const Metrics& metrics, std::int64_t step) {
  if (!worker_) return;
  for (const auto& [name, value] : metrics) {
    const bool has_space = curves_.size() < most_curves || curves_.contains(name);
    if (name != "epoch" && std::abs(value) < 1e100 && has_space) {
      curves_[name].add(static_cast<double>(step + 1), value);
    }
  }
  if (Clock::now() >= next_draw_) draw();
}

void SVGLogger::log_best(const CheckpointInfo& best) {
  if (!std::isnan(best.score)) best_step_ = best.step;
}

void SVGLogger::draw() {
  next_draw_ = Clock::now() + redraw_interval;
  if (curves_.empty()) return;
  worker_->post([path = path_, curves = curves_, best = best_step_] {
    detail::write_file(path, detail::draw_chart(curves, best));
  });
}

void SVGLogger::close(RunStatus /*status*/) {
  if (!worker_) return;
  draw();
  std::exchange(worker_, nullptr)->drain();
}

}  // namespace fulmen
