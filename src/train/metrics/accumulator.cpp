#include "train/metrics/accumulator.h"

#include <cmath>
#include <iomanip>
#include <limits>

#include <torch/types.h>

#include <fulmen/core/convert.h>

#include "compute/devices/numerics.h"

namespace fulmen::detail {

void Accumulator::add(double value, double weight) {
  if (weight_ == 0 || std::isnan(value)) {
    value_ = value;
  } else if (route_.reduce == Reduce::sum) {
    value_ += value;
  } else if (route_.reduce == Reduce::min) {
    value_ = std::min(value_, value);
  } else if (route_.reduce == Reduce::max) {
    value_ = std::max(value_, value);
  } else if (value != value_) {  // The mean of equal values is that value, to the bit.
    value_ = ((value_ * weight_) + (value * weight)) / (weight_ + weight);
  }
  weight_ += weight;
}

void Accumulator::add(const at::Tensor& value, double weight) {
  if (value.is_cpu()) {
    add(value.item<double>(), weight);
    return;
  }
  const at::Tensor part = value.detach().reshape({}).to(value.is_mps() ? at::kFloat : at::kDouble);
  // The first value takes the same operators as later ones, so that a lazy device has one program for both.
  const auto so_far_or = [&](double neutral) {
    return on_device_.defined() ? on_device_ : varying_number(neutral, part.options());
  };
  if (route_.reduce == Reduce::min) {
    on_device_ = at::minimum(part, so_far_or(std::numeric_limits<double>::infinity()));
  } else if (route_.reduce == Reduce::max) {
    on_device_ = at::maximum(part, so_far_or(-std::numeric_limits<double>::infinity()));
  } else {
    on_device_ =
        (route_.reduce == Reduce::mean ? part * varying_number(weight, part.options()) : part) + so_far_or(0);
  }
  weight_on_device_ += weight;
}

void Accumulator::fetch() const {
  if (!on_device_.defined()) return;
  const auto fetched = on_device_.item<double>();
  Accumulator all(route_);
  if (weight_ > 0) all.add(value_, weight_);
  all.add(route_.reduce == Reduce::mean ? fetched / weight_on_device_ : fetched, weight_on_device_);
  value_ = all.value_;
  weight_ = all.weight_;
  on_device_.reset();
  weight_on_device_ = 0;
}

double Accumulator::value() const {
  fetch();
  return value_;
}

at::Tensor Accumulator::value_on(const at::Device& device) const {
  const auto options = at::TensorOptions(device).dtype(device.is_mps() ? at::kFloat : at::kDouble);
  if (weight_ > 0 || !on_device_.defined())
    return torch::zeros({}, options) + varying_number(value(), options);
  if (route_.reduce != Reduce::mean) return on_device_.to(options);
  return (on_device_ / varying_number(weight_on_device_, on_device_.options())).to(options);
}

double Accumulator::weight() const {
  return weight_ + weight_on_device_;
}

Accumulator& Accumulators::open(const std::string& name, const MetricRoute& route) {
  Accumulator& accumulator = by_name_.try_emplace(name, route).first->second;
  if (accumulator.route().reduce != route.reduce) {
    throw Error("log: ", std::quoted(name),
                " is logged with two different reduce_fx; give each its own name");
  }
  return accumulator;
}

const Accumulator* Accumulators::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &found->second;
}

Value Accumulators::save(bool values) const {
  Value::Dict saved;
  for (const auto& [name, accumulator] : by_name_) {
    const MetricRoute& route = accumulator.route();
    saved.emplace_back(name, to_value(std::tuple(values ? accumulator.value() : 0, accumulator.weight(),
                                                 route.alias, route.logger, route.prog_bar, route.reduce)));
  }
  return saved;
}

void Accumulators::merge(const Value& saved) {
  for (const auto& [name, entry] : saved.as_dict()) {
    double value = 0;
    double weight = 0;
    MetricRoute route;
    auto parts = std::tie(value, weight, route.alias, route.logger, route.prog_bar, route.reduce);
    from_value(entry, parts);
    open(name.as_string(), route).add(value, weight);
  }
}

Accumulators Accumulators::load(const Value& saved) {
  Accumulators loaded;
  loaded.merge(saved);
  return loaded;
}

Metrics Accumulators::values() const {
  Metrics metrics;
  for (const auto& [name, accumulator] : by_name_) metrics[name] = accumulator.value();
  return metrics;
}

}  // namespace fulmen::detail
