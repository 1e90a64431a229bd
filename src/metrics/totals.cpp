#include "metrics/totals.h"

#include <iomanip>

#include <torch/types.h>

#include <fulmen/core/convert.h>

namespace fulmen::detail {

void MetricTotals::add(const std::string& name, Metric metric, const MetricRoute& route) {
  if (!metric.compute) throw Error("log: the Metric ", std::quoted(name), " has no compute function");
  add_parts(name, metric.sums, metric.samples);
  totals_[name].compute = std::move(metric.compute);
  totals_[name].route = route;
}

void MetricTotals::add_parts(const std::string& name, const Metric::Tensors& sums,
                             const Metric::Tensors& samples) {
  const auto [entry, is_new] = totals_.try_emplace(name);
  Total& total = entry->second;
  if (is_new) {
    for (const at::Tensor& sum : sums) total.sums.push_back(torch::zeros_like(sum.detach()));
    total.samples.resize(samples.size());
  }
  const auto same_shape = [](const at::Tensor& a, const at::Tensor& b) { return a.sizes() == b.sizes(); };
  if (!std::ranges::equal(sums, total.sums, same_shape) || samples.size() != total.samples.size()) {
    throw Error("log: ", std::quoted(name),
                " is given two different kinds of Metric; give each its own name");
  }
  for (std::size_t i = 0; i < sums.size(); ++i) {
    total.sums[i] = total.sums[i].to(sums[i].device()) + sums[i].detach();
  }
  for (std::size_t i = 0; i < samples.size(); ++i) total.samples[i].push_back(samples[i].detach().clone());
}

void MetricTotals::add_saved(const Value& saved) {
  for (const auto& [name, parts] : saved.as_dict()) {
    add_parts(name.as_string(), from_value<Metric::Tensors>(parts.at("sums")),
              from_value<Metric::Tensors>(parts.at("samples")));
  }
}

MetricTotals::Mark MetricTotals::mark() const {
  Mark mark;
  for (const auto& [name, total] : totals_) {
    mark[name] = {total.sums, total.samples.empty() ? 0 : total.samples.front().size()};
  }
  return mark;
}

void MetricTotals::rewind(const Mark& mark) {
  std::erase_if(totals_, [&](const auto& entry) { return !mark.contains(entry.first); });
  for (auto& [name, total] : totals_) {
    total.sums = mark.at(name).first;
    for (Metric::Tensors& pieces : total.samples) pieces.resize(mark.at(name).second);
  }
}

Metric::Tensors MetricTotals::joined_samples(const Total& total) {
  Metric::Tensors joined;
  for (Metric::Tensors pieces : total.samples) {
    for (at::Tensor& piece : pieces) piece = piece.cpu();
    joined.push_back(torch::cat(pieces));
  }
  return joined;
}

Value MetricTotals::save() const {
  Value::Dict saved;
  for (const auto& [name, total] : totals_) {
    saved.emplace_back(
        name, Value::Dict{{"sums", to_value(total.sums)}, {"samples", to_value(joined_samples(total))}});
  }
  return saved;
}

void MetricTotals::compute(const std::vector<Value>& all_ranks, Tallies& scalars, Outputs& others) const {
  MetricTotals all;
  for (const Value& saved : all_ranks) all.add_saved(saved);
  for (const auto& [name, own] : totals_) {
    if (!own.compute) continue;
    const Total& total = all.totals_.at(name);
    const at::Tensor result = own.compute(total.sums, joined_samples(total)).cpu();
    if (result.numel() == 1) {
      scalars.open(name, own.route).add(result, 1);
    } else {
      others[name] = result;
    }
  }
}

}  // namespace fulmen::detail
