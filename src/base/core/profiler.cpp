#include "base/core/profiler.h"

#include <algorithm>
#include <iomanip>
#include <vector>

namespace fulmen::detail {

void Profiler::restart() {
  seconds_ = {};
  since_ = std::chrono::steady_clock::now();
}

std::string_view Profiler::switch_to(std::string_view name) {
  const auto now = std::chrono::steady_clock::now();
  seconds_[std::string(current_)] += std::chrono::duration<double>(now - std::exchange(since_, now)).count();
  return std::exchange(current_, name);
}

std::string Profiler::report(std::int64_t batches) const {
  std::vector<std::pair<std::string, double>> parts(seconds_.begin(), seconds_.end());
  std::ranges::stable_sort(parts, std::greater(), &std::pair<std::string, double>::second);
  double total = 0;
  for (const auto& part : parts) total += part.second;

  std::string text = concat("where the time went, over ", batches, " training batches:\n  ", std::left,
                            std::setw(36), "part", std::right, std::setw(10), "seconds", std::setw(12),
                            "ms a batch", std::setw(8), "share");
  for (const auto& [name, time] : parts) {
    text += concat("\n  ", std::left, std::setw(36), name.substr(0, 35), std::right, std::fixed,
                   std::setprecision(3), std::setw(10), time, std::setw(12),
                   1e3 * time / static_cast<double>(std::max<std::int64_t>(batches, 1)), std::setprecision(1),
                   std::setw(7), 100 * time / total, '%');
  }
  if (!parts.empty() && parts.front().first == "data") {
    text += "\nThe loader is the bottleneck: raise num_workers or prefetch, or use tensor_loader.";
  }
  return text;
}

}  // namespace fulmen::detail
