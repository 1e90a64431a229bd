#pragma once

#include <map>
#include <string>
#include <vector>

#include <fulmen/metrics/metric.h>

#include "train/metrics/accumulator.h"

namespace fulmen::detail {

/// A `Metric::compute` whose samples merge as they arrive, so that they take no more room as the epoch goes
/// on.
struct MergingCompute {
  decltype(Metric::compute) compute;
  /// Gives a tensor of samples with fewer rows and the same result.
  at::Tensor (*merge)(const at::Tensor& samples);

  at::Tensor operator()(const Metric::Tensors& sums, const Metric::Tensors& samples) const {
    return compute(sums, samples);
  }
};

/// The running totals of each `Metric` that a rank has logged in an epoch.
class MetricTotals {
 public:
  void add(const std::string& name, Metric metric, const MetricRoute& route);
  /// Adds totals that `save` gave, here or on another rank. They bring no way to compute a result.
  void add_saved(const Value& saved);
  Value save() const;
  /// The names, with the shapes of their sums.
  std::string signature() const;
  bool can_compute_all() const;

  /// How far a total has come. Of its pieces of samples, only the first is ever replaced, by merging.
  struct Extent {
    Metric::Tensors sums;
    Metric::Tensors first_pieces;
    std::size_t pieces = 0;
  };
  using Mark = std::map<std::string, Extent>;
  Mark mark() const;
  void rewind(const Mark& mark);

  /// Computes, from the totals of all ranks, each metric that this rank knows how to compute.
  void compute(const std::vector<Value>& all_ranks, Accumulators& scalars, Outputs& others) const;

 private:
  struct Total {
    decltype(Metric::compute) compute;
    MetricRoute route;
    /// In 64 bits, as a sum in half precision soon stops growing.
    Metric::Tensors sums;
    /// The types in which `compute` gets the sums.
    std::vector<at::ScalarType> types;
    /// For each tensor of samples, the pieces so far.
    std::vector<Metric::Tensors> samples;
    /// Whether it all comes from a checkpoint of before the built-in metrics gained parts at their end.
    bool may_lack_parts = false;
  };

  void add_parts(const std::string& name, const Metric::Tensors& sums, const Metric::Tensors& samples,
                 bool may_lack_parts);
  static Metric::Tensors joined_samples(const Total& total);

  std::map<std::string, Total> totals_;
};

}  // namespace fulmen::detail
