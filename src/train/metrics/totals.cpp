#include "train/metrics/totals.h"

#include <iomanip>
#include <span>

#include <torch/types.h>

#include <fulmen/core/convert.h>

#include "base/core/binary.h"

namespace fulmen::detail {
namespace {

/// The type of the same kind that has at least the precision of `real`.
at::ScalarType widened(const at::Tensor& sum, at::ScalarType real) {
  return is_fractional(sum) ? at::promote_types(sum.scalar_type(), real) : at::kLong;
}

}  // namespace

void MetricTotals::add(const std::string& name, Metric metric, const MetricRoute& route) {
  if (!metric.compute) throw Error("log: the Metric ", std::quoted(name), " has no compute function");
  add_parts(name, metric.sums, metric.samples, false);
  Total& total = totals_[name];
  total.types.clear();
  for (const at::Tensor& sum : metric.sums) total.types.push_back(widened(sum, at::kFloat));
  if (const auto* merging = metric.compute.target<MergingCompute>()) {
    for (Metric::Tensors& pieces : total.samples) {
      for (at::Tensor& piece : pieces) piece = piece.to(pieces.back().device());
      pieces = {merging->merge(torch::cat(pieces))};
    }
  }
  total.compute = std::move(metric.compute);
  total.route = route;
}

void MetricTotals::add_parts(const std::string& name, const Metric::Tensors& sums,
                             const Metric::Tensors& samples, bool may_lack_parts) {
  const auto [entry, is_new] = totals_.try_emplace(name);
  Total& total = entry->second;
  if (is_new || total.may_lack_parts) {
    for (std::size_t i = total.sums.size(); i < sums.size(); ++i) {
      total.sums.push_back(torch::zeros_like(sums[i].detach(), widened(sums[i], at::kDouble)));
    }
    total.samples.resize(std::max(total.samples.size(), samples.size()));
    total.may_lack_parts = may_lack_parts;
  }
  const auto same_count = [&](std::size_t given, std::size_t held) {
    return given == held || (may_lack_parts && given < held);
  };
  const auto same_shape = [](const at::Tensor& a, const at::Tensor& b) { return a.sizes() == b.sizes(); };
  if (!same_count(sums.size(), total.sums.size()) || !same_count(samples.size(), total.samples.size()) ||
      !std::ranges::equal(sums, std::span(total.sums).first(sums.size()), same_shape)) {
    throw Error("log: ", std::quoted(name),
                " is given two different kinds of Metric; give each its own name");
  }
  for (std::size_t i = 0; i < sums.size(); ++i) {
    total.sums[i] = total.sums[i].to(sums[i].device()) + sums[i].detach().to(widened(sums[i], at::kDouble));
  }
  for (std::size_t i = 0; i < samples.size(); ++i) total.samples[i].push_back(samples[i].detach().clone());
}

void MetricTotals::add_saved(const Value& saved) {
  for (const auto& [name, parts] : saved.as_dict()) {
    const Value* complete = parts.find("complete");
    add_parts(name.as_string(), from_value<Metric::Tensors>(parts.at("sums")),
              from_value<Metric::Tensors>(parts.at("samples")), complete == nullptr || !complete->as_bool());
  }
}

MetricTotals::Mark MetricTotals::mark() const {
  Mark mark;
  for (const auto& [name, total] : totals_) {
    Extent& extent = mark[name] = {.sums = total.sums, .first_pieces = {}};
    for (const Metric::Tensors& pieces : total.samples) {
      extent.first_pieces.push_back(pieces.front());
      extent.pieces = pieces.size();
    }
  }
  return mark;
}

void MetricTotals::rewind(const Mark& mark) {
  std::erase_if(totals_, [&](const auto& entry) { return !mark.contains(entry.first); });
  for (auto& [name, total] : totals_) {
    const Extent& extent = mark.at(name);
    total.sums = extent.sums;
    total.samples.resize(extent.first_pieces.size());
    for (std::size_t i = 0; i < total.samples.size(); ++i) {
      total.samples[i].resize(extent.pieces);
      total.samples[i].front() = extent.first_pieces[i];
    }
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
    saved.emplace_back(name, Value::Dict{{"sums", to_value(total.sums)},
                                         {"samples", to_value(joined_samples(total))},
                                         {"complete", !total.may_lack_parts}});
  }
  return saved;
}

std::string MetricTotals::signature() const {
  std::string text;
  for (const auto& [name, total] : totals_) {
    text += concat(std::quoted(name), to_value(total.sums), total.samples.size());
  }
  return text;
}

bool MetricTotals::can_compute_all() const {
  return std::ranges::all_of(totals_, [](const auto& entry) { return entry.second.compute != nullptr; });
}

void MetricTotals::compute(const std::vector<Value>& all_ranks, Accumulators& scalars,
                           Outputs& others) const {
  MetricTotals all;
  for (const Value& saved : all_ranks) all.add_saved(saved);
  for (const auto& [name, own] : totals_) {
    if (!own.compute) continue;
    const Total& total = all.totals_.at(name);
    Metric::Tensors sums;
    for (std::size_t i = 0; i < own.types.size(); ++i)
      sums.push_back(total.sums[i].to(at::kCPU, own.types[i]));
    const at::Tensor result = own.compute(sums, joined_samples(total)).cpu();
    if (result.numel() == 1) {
      scalars.open(name, own.route).add(result, 1);
    } else {
      others[name] = result;
    }
  }
}

}  // namespace fulmen::detail
