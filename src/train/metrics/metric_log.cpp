#include "train/metrics/metric_log.h"

#include <iomanip>

#include <torch/types.h>

#include "base/core/messages.h"
#include "base/core/text.h"
#include "distributed/comm/values.h"

namespace fulmen::detail {
namespace {

constexpr std::size_t always_saved_output_bytes = 64U << 10U;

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
      waiting_.push_back(
          {&target, std::move(full_name), route, own_copy(value), on_epoch || group_.size() > 1});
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

const Outputs& MetricLog::outputs(bool between_evaluations) {
  outputs_are_read_later_ = outputs_are_read_later_ || between_evaluations;
  std::erase_if(outputs_.lost, [&](const std::string& name) { return outputs_.kept.contains(name); });
  if (const auto lost = std::exchange(outputs_.lost, {});
      !lost.empty() && (between_evaluations || group_.rank() == 0)) {
    report(
        MessageLevel::warning,
        concat("the outputs lack ", join(lost),
               ", as checkpoints leave large ones out and no validation has run since the resume; validate "
               "to get them again"));
  }
  return outputs_.kept;
}

void MetricLog::open_loss_weight(std::int64_t samples) {
  weight_ = static_cast<double>(samples);
  has_default_weight_ = true;
  weight_is_fixed_ = false;
}

void MetricLog::set_loss_weight(double weight) {
  weight_ = weight;
  has_default_weight_ = false;
}

bool MetricLog::awaits_weight_for_a_mean() const {
  return std::ranges::any_of(waiting_, &WaitingMean::spans_batches);
}

void MetricLog::fix_loss_weight() {
  weight_is_fixed_ = true;
  for (const WaitingMean& mean : waiting_) {
    if (weight_ > 0) add_number(mean.target->open(mean.name, mean.route), mean.value, weight_);
  }
  waiting_.clear();
}

std::vector<double> MetricLog::reduce_step(const at::Device& device, std::vector<double> piggybacked_values) {
  piggybacked_values.push_back(between_steps_.empty() ? 0 : 1);
  step_ = step_reducer_.reduce(step_, device, piggybacked_values);
  if (std::vector<double> none; piggybacked_values.back() > 0) {
    between_steps_ = loop_reducer_.reduce(between_steps_, at::kCPU, none);
  }
  piggybacked_values.pop_back();
  return piggybacked_values;
}

void MetricLog::close_step() {
  if (!between_steps_.empty()) {
    Accumulators row;
    latest_.update(std::exchange(between_steps_, {}), progress_.total_batches, row);
    write_row(row);
  }
  latest_.update(std::exchange(step_, {}), progress_.total_batches, step_row_);
}

Accumulators MetricLog::reduce(EpochMetrics& epoch, Accumulators& row) {
  const Profiler::Part part(profiler_, group_.size() > 1 ? "communication" : "trainer");
  Accumulators results = epoch.reduce(group_, epoch_reducer_, outputs_.kept);
  latest_.update(results, progress_.total_batches, row);
  return results;
}

void MetricLog::reduce_evaluation_batches() {
  evaluation_.earlier_outputs = {};
  evaluation_.collected.join(group_, outputs_.kept);
  Value::Dict own;
  for (const auto& [batch, values] : std::exchange(evaluation_.steps, {})) {
    own.emplace_back(to_value(batch), values.save());
  }
  std::map<BatchPlace, Accumulators> steps;
  for (const Value& theirs : gather_entries(group_, "the reduction of evaluation steps", own)) {
    for (const auto& [batch, values] : theirs.as_dict()) steps[from_value<BatchPlace>(batch)].merge(values);
  }
  for (const auto& step : steps) {
    Accumulators row;
    latest_.update(step.second, progress_.total_batches, row);
    latest_.note_validated(step.second);
    if (!before_sanity_check_) write_row(row, evaluation_steps_++);
  }
  reduce_evaluation();
}

void MetricLog::reduce_evaluation() {
  for (const auto& [name, result] : reduce(evaluation_.epoch, evaluation_.row)) {
    evaluation_.results.put(name, result);
  }
  latest_.note_validated(evaluation_.results);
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

void MetricLog::save(Checkpoint& state) const {
  latest_.save(state);
  training_.save(group_, state);
  ResumeState& resume = state.resume;
  resume.evaluation_steps = evaluation_steps_;
  resume.step_row = step_row_.save();
  resume.epoch_row = epoch_row_.save();
  resume.outputs = Value::Dict();
  resume.unsaved_outputs = outputs_.lost;
  for (const auto& [name, rows] : outputs_.kept) {
    const bool needed = outputs_are_read_later_ || rows.nbytes() <= always_saved_output_bytes;
    needed ? void(resume.outputs[name] = rows) : resume.unsaved_outputs.push_back(name);
  }
  resume.outputs_are_read_later = outputs_are_read_later_;
  state.own_rank().step_metrics = step_.save();
  if (!between_steps_.empty()) state.own_rank().loop_metrics = between_steps_.save();
}

void MetricLog::restore(const LoadedCheckpoint& saved) {
  const ResumeState& resume = saved.resume;
  latest_.restore(saved);
  training_.restore(saved);
  evaluation_steps_ = resume.evaluation_steps;
  step_row_ = Accumulators::load(resume.step_row);
  epoch_row_ = Accumulators::load(resume.epoch_row);
  from_value(resume.outputs, outputs_.kept);
  outputs_.lost = resume.unsaved_outputs;
  outputs_are_read_later_ = resume.outputs_are_read_later;
  step_ = {};
  for (const RankCheckpoint& rank : saved.inherited_ranks()) {
    step_.merge(rank.step_metrics);
    if (!rank.loop_metrics.is_none()) between_steps_.merge(rank.loop_metrics);
  }
}

}  // namespace fulmen::detail
