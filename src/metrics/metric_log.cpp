#include "metrics/metric_log.h"

#include <iomanip>
#include <limits>

#include <torch/types.h>

#include "comm/values.h"

namespace fulmen::detail {
namespace {

void add_number(Accumulator& accumulator, const MetricLog::Number& number, double weight) {
  std::visit([&](const auto& value) { accumulator.add(value, weight); }, number);
}

/// One that stays as it is, whatever then happens to the user's tensor.
MetricLog::Number own_copy(const MetricLog::Number& number) {
  const auto* tensor = std::get_if<at::Tensor>(&number);
  if (tensor == nullptr) return number;
  if (tensor->is_cpu()) return tensor->item<double>();
  return tensor->detach().clone();
}

/// Reduces values that are on an accelerator without waiting for it. `all` has the names and total weights.
Accumulators reduce_on_device(Group& group, const at::Device& device, const Accumulators& own,
                              const Accumulators& all) {
  Accumulators reduced;
  for (const bool additive : {true, false}) {
    std::vector<std::string> names;
    std::vector<at::Tensor> parts;
    for (const auto& [name, total] : all) {
      const Reduce reduce = total.route().reduce;
      if ((reduce == Reduce::mean || reduce == Reduce::sum) != additive) continue;
      Accumulator absent({});
      absent.add(additive ? 0 : -std::numeric_limits<double>::infinity(), 1);
      const Accumulator* mine = own.find(name);
      double factor = reduce == Reduce::min ? -1 : 1;  // The least is the greatest of the negatives.
      if (mine != nullptr && reduce == Reduce::mean) factor = mine->weight() / total.weight();
      names.push_back(name);
      parts.push_back(mine != nullptr ? mine->value_on(device) * factor : absent.value_on(device));
    }
    if (parts.empty()) continue;
    const at::Tensor values = torch::stack(parts);
    group.all_reduce(values, additive ? Reduce::sum : Reduce::max);
    for (std::int64_t i = 0; const std::string& name : names) {
      const MetricRoute& route = all.find(name)->route();
      reduced.open(name, route).add(route.reduce == Reduce::min ? -values[i++] : values[i++], 1);
    }
  }
  return reduced;
}

}  // namespace

void MetricLog::log(const LogSite& site, const std::string& name, const Number& value,
                    const LogOptions& options) {
  const bool training_batch = site.in_batch && !site.evaluating;
  const bool on_step = options.on_step.value_or(training_batch);
  const bool on_epoch = options.on_epoch.value_or(!training_batch);
  if (!on_step && !on_epoch) {
    throw Error("log: ", std::quoted(name), " has neither on_step nor on_epoch set; set one");
  }

  const std::string suffix = options.add_dataloader_idx ? site.suffix : "";
  const bool both = on_step && on_epoch;
  const MetricRoute route{.alias = both ? name + suffix : "",
                          .logger = options.logger,
                          .prog_bar = options.prog_bar,
                          .reduce = options.reduce_fx};
  const auto add = [&](Accumulators& target, const char* ending) {
    std::string full_name = name + (both ? ending : "") + suffix;
    if (site.in_batch && route.reduce == Reduce::mean && !options.batch_size) {
      waiting_.push_back({&target, std::move(full_name), route, own_copy(value)});
    } else {
      add_number(target.open(full_name, route), value, static_cast<double>(options.batch_size.value_or(1)));
    }
  };
  if (on_step) add(training_batch ? step_ : evaluation_.steps[site.batch], "_step");
  if (on_epoch) add(epoch_of(site).values(), "_epoch");
  if (weight_is_fixed_) fix_loss_weight();
}

void MetricLog::log_metric(const LogSite& site, const std::string& name, Metric metric,
                           const LogOptions& options) {
  epoch_of(site).totals().add(options.add_dataloader_idx ? name + site.suffix : name, std::move(metric),
                              {.logger = options.logger, .prog_bar = options.prog_bar});
}

void MetricLog::open_loss_weight(std::int64_t samples) {
  weight_ = static_cast<double>(samples);
  weight_is_fixed_ = false;
}

void MetricLog::fix_loss_weight() {
  weight_is_fixed_ = true;
  for (const WaitingMean& mean : waiting_) {
    if (weight_ > 0) add_number(mean.target->open(mean.name, mean.route), mean.value, weight_);
  }
  waiting_.clear();
}

void MetricLog::reduce_step(const std::vector<Value>& reports, const at::Device& device) {
  Accumulators all;
  for (const Value& report : reports) all.merge(report);
  step_ = device.is_cpu() ? std::move(all) : reduce_on_device(group_, device, step_, all);
}

Accumulators MetricLog::reduce(EpochMetrics& epoch, Accumulators& row) {
  const Profiler::Part part(profiler_, group_.size() > 1 ? "communication" : "trainer");
  Accumulators results = epoch.reduce(group_, outputs_);
  latest_.update(results, progress_.total_batches, row);
  return results;
}

void MetricLog::reduce_evaluation_batches() {
  evaluation_.earlier_outputs = {};
  evaluation_.collected.join(group_, outputs_);
  Value::Dict own;
  for (const auto& [batch, values] : std::exchange(evaluation_.steps, {})) {
    own.emplace_back(to_value(batch), values.save());
  }
  std::map<BatchPlace, Accumulators> steps;
  for (const Value& theirs : share_values(group_, "the reduction of evaluation steps", own)) {
    for (const auto& [batch, values] : theirs.as_dict()) steps[from_value<BatchPlace>(batch)].merge(values);
  }
  for (const auto& step : steps) {
    Accumulators row;
    latest_.update(step.second, progress_.total_batches, row);
    if (!before_sanity_check_) write_row(row, evaluation_steps_++);
  }
  reduce_evaluation();
}

void MetricLog::reduce_evaluation() {
  for (const auto& [name, result] : reduce(evaluation_.epoch, evaluation_.row)) {
    evaluation_.results.put(name, result);
  }
}

Metrics MetricLog::end_evaluation() {
  if (!before_sanity_check_) write_row(evaluation_.row);
  return std::exchange(evaluation_, {}).results.values();
}

void MetricLog::end_sanity_check() {
  sanity_check_metrics_ = latest_.callback_metrics();
  latest_ = *std::exchange(before_sanity_check_, std::nullopt);
  outputs_ = {};
}

void MetricLog::write_row(Accumulators& row, std::optional<std::int64_t> step) {
  const Accumulators written = std::exchange(row, {});
  if (written.empty() || loggers_.opened().empty()) return;
  const Profiler::Part part(profiler_, "loggers");
  const std::int64_t latest_step = progress_.global_step - (stage_ == Stage::fit ? 1 : 0);
  loggers_.write_row(written, progress_.epoch, step.value_or(std::max<std::int64_t>(latest_step, 0)));
}

void MetricLog::save(Snapshot& state) const {
  latest_.save(state);
  training_.save(group_, state);
  state.resume["progress"]["evaluation_steps"] = evaluation_steps_;
  state.resume["step_row"] = step_row_.save();
  state.resume["epoch_row"] = epoch_row_.save();
  state.resume["outputs"] = to_value(outputs_);
  state.rank["step_metrics"] = step_.save();
}

void MetricLog::restore(const LoadedCheckpoint& saved) {
  const Value& resume = saved.resume();
  latest_.restore(saved, std::max<std::int64_t>(progress_.validated_at, 0));
  training_.restore(saved);
  from_value(resume.at("progress").at("evaluation_steps"), evaluation_steps_);
  step_row_ = Accumulators::load(resume.at("step_row"));
  epoch_row_ = Accumulators::load(resume.at("epoch_row"));
  from_value(resume.at("outputs"), outputs_);
  step_ = {};
  for (const Value& rank : saved.inherited_ranks()) step_.merge(rank.at("step_metrics"));
}

}  // namespace fulmen::detail
