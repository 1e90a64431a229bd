#include "metrics/board.h"

namespace fulmen::detail {

void Board::post(const Tallies& reduced, Tallies& row) {
  for (const auto& [name, tally] : reduced) {
    latest_.put(name, tally);
    if (!tally.route().alias.empty()) latest_.put(tally.route().alias, tally);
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

void Board::load(const Value& saved) {
  latest_ = Tallies::load(saved);
  stale_ = true;
}

}  // namespace fulmen::detail
