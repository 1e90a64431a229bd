#pragma once

#include <map>
#include <string>
#include <string_view>

#include <fulmen/core/metrics.h>
#include <fulmen/core/value.h>

namespace fulmen::detail {

/// How a metric is reduced, and who gets it.
struct MetricRoute {
  /// A second name in `callback_metrics`: "loss" for "loss_step" and "loss_epoch".
  std::string alias = {};
  bool logger = true;
  bool prog_bar = false;
  Reduce reduce = Reduce::mean;
  bool operator==(const MetricRoute&) const = default;
};

/// One metric's running reduction. Values on an accelerator stay there until `value` is called.
class Accumulator {
 public:
  explicit Accumulator(MetricRoute route) : route_(std::move(route)) {}

  void add(double value, double weight);
  void add(const at::Tensor& value, double weight);

  double value() const;
  /// The value as a scalar on `device`, without waiting for it.
  at::Tensor value_on(const at::Device& device) const;
  double weight() const;
  const MetricRoute& route() const { return route_; }

 private:
  void fetch() const;

  MetricRoute route_;
  mutable double value_ = 0;
  mutable double weight_ = 0;
  mutable at::Tensor on_device_;  // For a mean, the weighted sum.
  mutable double weight_on_device_ = 0;
};

/// Accumulators by name.
class Accumulators {
 public:
  /// The accumulator called `name`, which starts here if it is new. Throws if it has another reduction.
  Accumulator& open(const std::string& name, const MetricRoute& route);
  void put(const std::string& name, const Accumulator& accumulator) {
    by_name_.insert_or_assign(name, accumulator);
  }
  const Accumulator* find(std::string_view name) const;

  /// Adds what `save` gave, here or on another rank.
  void merge(const Value& saved);

  /// Without `values`, every value is given as 0 and none is waited for.
  Value save(bool values = true) const;
  static Accumulators load(const Value& saved);

  Metrics values() const;
  bool empty() const { return by_name_.empty(); }
  auto begin() const { return by_name_.begin(); }
  auto end() const { return by_name_.end(); }

 private:
  std::map<std::string, Accumulator, std::less<>> by_name_;
};

}  // namespace fulmen::detail
