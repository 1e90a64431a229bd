#include <limits>
#include <ostream>
#include <utility>

#include <fulmen/core/metrics.h>
#include <fulmen/core/options.h>

namespace fulmen {

std::ostream& operator<<(std::ostream& out, const BatchAmount& amount) {
  if (const auto count = amount.count()) return out << "batches(" << *count << ')';
  return out << "fraction(" << amount.share().value_or(0) << ')';
}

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

Monitor detail::required_monitor(const std::string& owner, const std::optional<Monitor>& monitor) {
  if (!monitor) throw Error(owner, ": monitor is not set; give it minimize(name) or maximize(name)");
  return *monitor;
}

}  // namespace fulmen
