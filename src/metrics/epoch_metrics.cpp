#include "metrics/epoch_metrics.h"

#include <algorithm>

#include "comm/values.h"

namespace fulmen::detail {

Accumulators EpochMetrics::reduce(Group& group, Outputs& others) {
  Accumulators results = std::exchange(values_, {});
  if (group.size() > 1) {
    const Value own = std::exchange(results, {}).save();
    for (const Value& theirs : share_values(group, "the reduction of logged values", own))
      results.merge(theirs);
  }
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
  const std::vector<Value> all = share_values(group, "the reduction of epoch metrics", totals_.save());
  Accumulators results = carried_;
  if (std::ranges::all_of(all, [](const Value& theirs) { return theirs.as_dict().empty(); })) return results;

  // A rank that had no batch does not know how to compute a metric, and gets the result from one that does.
  Accumulators scalars;
  Outputs tensors;
  totals_.compute(all, scalars, tensors);
  for (const Value& theirs :
       share_values(group, "the sharing of epoch metrics", Value::List{scalars.save(), to_value(tensors)})) {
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

void EpochMetrics::save(Group& group, Snapshot& state) const {
  Outputs unused;
  state.resume["carried_metrics"] = (group.healthy() ? compute_totals(group, unused) : Accumulators()).save();
  state.rank["epoch_metrics"] = values_.save();
  state.rank["metric_totals"] = totals_.save();
}

void EpochMetrics::restore(const LoadedCheckpoint& saved) {
  *this = {};
  carried_ = Accumulators::load(saved.resume().at("carried_metrics"));
  for (const Value& rank : saved.inherited_ranks()) {
    values_.merge(rank.at("epoch_metrics"));
    totals_.add_saved(rank.at("metric_totals"));
  }
}

}  // namespace fulmen::detail
