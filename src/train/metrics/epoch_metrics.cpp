#include "train/metrics/epoch_metrics.h"

#include <algorithm>

#include "distributed/comm/values.h"

namespace fulmen::detail {
namespace {

/// Totals that add up to those of all ranks, and whether every rank can compute them all. If the ranks have
/// the same kinds, those without samples go by all-reduce.
std::pair<std::vector<Value>, bool> gather_totals(Group& group, const MetricTotals& totals) {
  constexpr const char* name = "the reduction of epoch metrics";
  const Value own = totals.save();
  const auto [unable, alike] =
      group.exchange(name, {.claim = totals.signature(), .numbers = {totals.can_compute_all() ? 0. : 1.}});
  if (group.size() == 1 || !alike) return {gather_entries(group, name, own), false};
  Value::Dict summed;
  Value::Dict with_samples;
  for (auto [key, total] : own.as_dict()) {
    const bool has_samples = !total.at("samples").as_list().empty();
    total["sums"].for_each_tensor([&](at::Tensor& sum) {
      if (!has_samples)
        group.all_reduce(sum = sum.to(at::kCPU, sum.scalar_type(), false, /*copy=*/true), Reduce::sum);
    });
    (has_samples ? with_samples : summed).emplace_back(key, total);
  }
  std::vector<Value> all =
      with_samples.empty() ? std::vector<Value>() : gather_from_ranks(group, name, with_samples);
  if (!summed.empty()) all.emplace_back(summed);
  return {all, unable[0] == 0};
}

}  // namespace

Accumulators EpochMetrics::reduce(Group& group, MetricReducer& reducer, Outputs& others) {
  Accumulators results = std::exchange(values_, {});
  if (std::vector<double> none; group.size() > 1) results = reducer.reduce(results, at::kCPU, none);
  for (const auto& [name, result] : compute_totals(group, others)) {
    if (results.find(name) != nullptr) {
      throw Error("log: ", std::quoted(name),
                  " is logged both as a number and as a Metric; give each its own name");
    }
    results.put(name, result);
  }
  *this = {};
  return results;
}

Accumulators EpochMetrics::compute_totals(Group& group, Outputs& others) const {
  const auto [all, rank_zero_knows] = gather_totals(group, totals_);
  Accumulators results = carried_;
  if (all.empty()) return results;

  // A rank that had no batch does not know how to compute a metric, and gets the result from one that does.
  Accumulators scalars;
  Outputs tensors;
  totals_.compute(all, scalars, tensors);
  const Value own = Value::List{scalars.save(), to_value(tensors)};
  constexpr const char* name_of_call = "the sharing of epoch metrics";
  for (const Value& theirs : rank_zero_knows ? Value::List{broadcast_value(group, name_of_call, own)}
                                             : gather_from_ranks(group, name_of_call, own)) {
    for (const auto& [name, result] : Accumulators::load(theirs.as_list()[0])) results.put(name, result);
    for (const auto& [name, tensor] : theirs.as_list()[1].as_dict()) {
      others[name.as_string()] = tensor.as_tensor();
    }
  }
  return results;
}

void EpochMetrics::rewind(const Mark& mark) {
  values_ = mark.first;
  totals_.rewind(mark.second);
}

void EpochMetrics::save(Group& group, Checkpoint& state) const {
  Outputs unused;
  state.resume.carried_metrics = (group.healthy() ? compute_totals(group, unused) : Accumulators()).save();
  state.own_rank().epoch_metrics = values_.save();
  state.own_rank().metric_totals = totals_.save();
}

void EpochMetrics::restore(const LoadedCheckpoint& saved) {
  *this = {};
  carried_ = Accumulators::load(saved.resume.carried_metrics);
  for (const RankCheckpoint& rank : saved.inherited_ranks()) {
    values_.merge(rank.epoch_metrics);
    totals_.add_saved(rank.metric_totals);
  }
}

}  // namespace fulmen::detail
