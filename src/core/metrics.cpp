#include <limits>
#include <utility>

#include <fulmen/core/metrics.h>

namespace fulmen {

Monitor::Monitor(std::string name, bool maximizes) : name_(std::move(name)), maximizes_(maximizes) {
  if (name_.empty()) throw Error("minimize and maximize need the name of a logged metric, not \"\"");
}

bool Monitor::better(double score, double other, double margin) const {
  return maximizes_ ? score - margin > other : score + margin < other;
}

double Monitor::worst() const {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  return maximizes_ ? -infinity : infinity;
}

Monitor minimize(std::string name) {
  return {std::move(name), false};
}

Monitor maximize(std::string name) {
  return {std::move(name), true};
}

}  // namespace fulmen
