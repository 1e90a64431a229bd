#include "train/metrics/metric_reducer.h"

#include <cmath>
#include <limits>

#include <torch/types.h>

#include "compute/devices/numerics.h"
#include "distributed/comm/values.h"

namespace fulmen::detail {
namespace {

/// A name has three numbers: its weight, and its value in two parts. The first part has the bits of a float,
/// and the second the rest. Sums of such parts are not rounded, so the mean of equal values is that value.
constexpr std::size_t numbers_per_name = 3;
/// Past this, names that are not in use are forgotten when a new one comes.
constexpr std::size_t most_idle_names = 128;

bool is_additive(Reduce reduce) {
  return reduce == Reduce::mean || reduce == Reduce::sum;
}

/// Gives `all`, which has the names and the total weights, the values of the additive or of the other
/// reductions, by an all-reduce on `device`.
void reduce_as_tensor(Group& group, const at::Device& device, bool additive, const Accumulators& own,
                      Accumulators& all) {
  std::vector<std::string> names;
  std::vector<at::Tensor> parts;
  for (const auto& [name, total] : all) {
    const Reduce reduce = total.route().reduce;
    if (is_additive(reduce) != additive || std::isnan(total.value())) continue;
    Accumulator absent({});
    absent.add(additive ? 0 : -std::numeric_limits<double>::infinity(), 1);
    const Accumulator* mine = own.find(name);
    double factor = reduce == Reduce::min ? -1 : 1;  // The least is the greatest of the negatives.
    if (mine != nullptr && reduce == Reduce::mean) factor = mine->weight() / total.weight();
    names.push_back(name);
    const at::Tensor value = (mine != nullptr ? *mine : absent).value_on(device);
    parts.push_back(mine != nullptr ? value * varying_number(factor, value.options()) : value);
  }
  if (parts.empty()) return;
  const at::Tensor values = torch::stack(parts);
  group.all_reduce(values, additive ? Reduce::sum : Reduce::max);
  for (std::int64_t i = 0; const std::string& name : names) {
    Accumulator reduced(all.find(name)->route());
    reduced.add(reduced.route().reduce == Reduce::min ? -values[i++] : values[i++], 1);
    all.put(name, reduced);
  }
}

}  // namespace

Accumulators MetricReducer::reduce(const Accumulators& own, const at::Device& device,
                                   std::vector<double>& piggybacked_values) {
  const std::size_t first = piggybacked_values.size() + 1;
  std::vector<double> numbers = piggybacked_values;
  numbers.push_back(has_news(own) ? 1 : 0);
  append_numbers(own, device.is_cpu(), numbers);
  std::vector<double> sums = group_.exchange(name_, {.numbers = numbers}).sums;
  if (sums[first - 1] > 0) {
    agree_on_names(own);
    numbers.resize(first);
    append_numbers(own, device.is_cpu(), numbers);
    sums = group_.exchange(name_, {.numbers = numbers}).sums;
  }
  std::copy_n(sums.begin(), piggybacked_values.size(), piggybacked_values.begin());
  Accumulators all = read_numbers(std::span(sums).subspan(first));
  if (!device.is_cpu()) reduce_as_tensor(group_, device, /*additive=*/true, own, all);
  reduce_as_tensor(group_, device, /*additive=*/false, own, all);
  return all;
}

bool MetricReducer::has_news(const Accumulators& own) const {
  return std::ranges::any_of(own, [&](const auto& entry) {
    const auto& [name, accumulator] = entry;
    const auto told = told_.find(name);
    return told == told_.end() || told->second != accumulator.route() ||
           agreed_.at(name).reduce != accumulator.route().reduce;
  });
}

void MetricReducer::agree_on_names(const Accumulators& own) {
  Accumulators all;
  for (const Value& theirs : gather_from_ranks(group_, name_, own.save(/*values=*/false))) all.merge(theirs);
  if (agreed_.size() > static_cast<std::size_t>(std::distance(all.begin(), all.end())) + most_idle_names) {
    agreed_.clear();
    told_.clear();
  }
  for (const auto& [name, accumulator] : all) agreed_[name] = accumulator.route();
  for (const auto& [name, accumulator] : own) told_[name] = accumulator.route();
}

void MetricReducer::append_numbers(const Accumulators& own, bool values, std::vector<double>& numbers) const {
  for (const auto& [name, route] : agreed_) {
    const Accumulator* mine = own.find(name);
    const double weight = mine != nullptr ? mine->weight() : 0;
    double value = mine != nullptr && values ? mine->value() : 0;
    if (!is_additive(route.reduce) && !std::isnan(value)) value = 0;  // A backend's maximum may drop a NaN.
    const bool splits = std::abs(value) <= std::numeric_limits<float>::max();
    const double high = splits ? static_cast<float>(value) : value;
    const double factor = route.reduce == Reduce::mean ? weight : 1;
    numbers.insert(numbers.end(), {weight, high * factor, splits ? (value - high) * factor : 0});
  }
}

Accumulators MetricReducer::read_numbers(std::span<const double> sums) const {
  Accumulators all;
  for (const auto& [name, route] : agreed_) {
    const double divisor = route.reduce == Reduce::mean ? sums[0] : 1;
    if (sums[0] > 0) all.open(name, route).add((sums[1] / divisor) + (sums[2] / divisor), sums[0]);
    sums = sums.subspan(numbers_per_name);
  }
  return all;
}

}  // namespace fulmen::detail
