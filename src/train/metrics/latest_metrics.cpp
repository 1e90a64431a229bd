#include "train/metrics/latest_metrics.h"

namespace fulmen::detail {

void LatestMetrics::update(const Accumulators& reduced, std::int64_t batches, Accumulators& row) {
  for (const auto& [name, accumulator] : reduced) {
    for (const std::string* shown : {&name, &accumulator.route().alias}) {
      if (shown->empty()) continue;
      latest_.put(*shown, accumulator);
      measured_at_[*shown] = batches;
      validated_.erase(*shown);
    }
    if (accumulator.route().logger) row.put(name, accumulator);
    stale_ = true;
  }
}

void LatestMetrics::note_validated(const Accumulators& reduced) {
  for (const auto& [name, accumulator] : reduced) validated_.insert({name, accumulator.route().alias});
}

std::optional<Measurement> LatestMetrics::measurement(std::string_view name, std::int64_t batches) const {
  const Accumulator* found = latest_.find(name);
  if (found == nullptr) return std::nullopt;
  const std::int64_t measured_at = measured_at_.find(name)->second;
  return Measurement{.batches = measured_at, .current = measured_at == batches, .value = found->value()};
}

const Metrics& LatestMetrics::callback_metrics() const {
  if (std::exchange(stale_, false)) read_ = latest_.values();
  return read_;
}

Metrics LatestMetrics::progress_bar_metrics() const {
  Metrics shown;
  for (const auto& [name, accumulator] : latest_) {
    if (accumulator.route().prog_bar && name != accumulator.route().alias) shown[name] = accumulator.value();
  }
  return shown;
}

void LatestMetrics::save(Checkpoint& state) const {
  state.resume.metrics = latest_.save();
  state.resume.validated_metrics = validated_;
  state.resume.measured_at = to_value(measured_at_);
}

void LatestMetrics::restore(const LoadedCheckpoint& saved) {
  latest_ = Accumulators::load(saved.resume.metrics);
  validated_ = saved.resume.validated_metrics;
  from_value(saved.resume.measured_at, measured_at_);
  stale_ = true;
}

}  // namespace fulmen::detail
