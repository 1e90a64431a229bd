#include <ostream>

#include <fulmen/core/options.h>

namespace fulmen {

std::ostream& operator<<(std::ostream& out, const BatchAmount& amount) {
  if (const auto count = amount.count()) return out << "batches(" << *count << ')';
  return out << "fraction(" << amount.share().value_or(0) << ')';
}

}  // namespace fulmen
