#include "metrics/board.h"

namespace fulmen::detail {

void Board::post(const Tallies& reduced, std::int64_t batches, Tallies& row) {
  for (const auto& [name, tally] : reduced) {
    for (const std::string* shown : {&name, &tally.route().alias}) {
      if (shown->empty()) continue;
      latest_.put(*shown, tally);
      measured_at_[*shown] = batches;
    }
    if (tally.route().logger) row.put(name, tally);
    stale_ = true;
  }
}

const Metrics& Board::callback_metrics() const {
  if (std::exchange(stale_, false)) read_ = latest_.values();
  return read_;
}

Metrics Board::progress_bar_metrics() const {
  Metrics shown;
  for (const auto& [name, tally] : latest_) {
    if (tally.route().prog_bar && name != tally.route().alias) shown[name] = tally.value();
  }
  return shown;
}

void Board::load(const Value& saved, const Value* ages, std::int64_t otherwise) {
  latest_ = Tallies::load(saved);
  if (ages != nullptr) from_value(*ages, measured_at_);
  for (const auto& entry : latest_) measured_at_.try_emplace(entry.first, otherwise);
  stale_ = true;
}

}  // namespace fulmen::detail
