#pragma once

#include <map>
#include <string>
#include <vector>

#include <fulmen/metrics/metric.h>

#include "metrics/tally.h"

namespace fulmen::detail {

/// The running totals of each `Metric` that a rank has logged in an epoch.
class MetricTotals {
 public:
  void add(const std::string& name, Metric metric, const MetricRoute& route);
  /// Adds totals that `save` gave, here or on another rank. They bring no way to compute a result.
  void add_saved(const Value& saved);
  Value save() const;

  /// How far each total has come: its sums, and the number of its pieces of samples.
  using Mark = std::map<std::string, std::pair<Metric::Tensors, std::size_t>>;
  Mark mark() const;
  void rewind(const Mark& mark);

  /// Computes, from the totals of all ranks, each metric that this rank knows how to compute.
  void compute(const std::vector<Value>& all_ranks, Tallies& scalars, Outputs& others) const;

 private:
  struct Total {
    decltype(Metric::compute) compute;
    MetricRoute route;
    Metric::Tensors sums;
    /// For each tensor of samples, the pieces so far.
    std::vector<Metric::Tensors> samples;
  };

  void add_parts(const std::string& name, const Metric::Tensors& sums, const Metric::Tensors& samples);
  static Metric::Tensors joined_samples(const Total& total);

  std::map<std::string, Total> totals_;
};

}  // namespace fulmen::detail
