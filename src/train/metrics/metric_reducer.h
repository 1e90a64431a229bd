#pragma once

#include <span>

#include "distributed/comm/group.h"
#include "train/metrics/accumulator.h"

namespace fulmen::detail {

/// Reduces logged values across ranks. The ranks agree on the names when one of them logs a new one. From
/// then on, the values are numbers in one exchange.
class MetricReducer {
 public:
  MetricReducer(Group& group, std::string name) : group_(group), name_(std::move(name)) {}

  /// Collective. Values are reduced on `device`, without waiting for it. `piggybacked_values` travel in the
  /// same exchange, and become their sums.
  Accumulators reduce(const Accumulators& own, const at::Device& device,
                      std::vector<double>& piggybacked_values);

 private:
  using Routes = std::map<std::string, MetricRoute, std::less<>>;

  bool has_news(const Accumulators& own) const;
  void agree_on_names(const Accumulators& own);
  /// Without `values`, only the weights count.
  void append_numbers(const Accumulators& own, bool values, std::vector<double>& numbers) const;
  Accumulators read_numbers(std::span<const double> sums) const;

  Group& group_;
  std::string name_;
  /// The same on every rank.
  Routes agreed_;
  /// What this rank has told the others. It may differ, as in who wants a progress bar.
  Routes told_;
};

}  // namespace fulmen::detail
