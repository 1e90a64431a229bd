#include "train/checkpoint/saved_progress.h"

#include <algorithm>

namespace fulmen::detail {
namespace {

Value counts(std::int64_t started, std::int64_t processed, std::int64_t completed) {
  return Value::Dict{
      {"ready", started}, {"completed", completed}, {"started", started}, {"processed", processed}};
}

Value both(const Value& total, const Value& current) {
  return Value::Dict{{"total", total}, {"current", current}};
}

Value lightning_loops(const Progress& at) {
  const bool open = at.due != Due::epoch_start;
  const bool ended = at.due == Due::epoch_wrap_up;
  const Value epochs = counts(at.epoch + (open ? 1 : 0), at.epoch + (ended ? 1 : 0), at.epoch);

  const std::int64_t in_epoch = at.position.batches;
  Value batches = both(counts(at.total_batches, at.total_batches, at.total_batches),
                       counts(in_epoch, in_epoch, in_epoch));
  batches["is_last_batch"] = at.exhausted;

  const Value steps = Value::Dict{{"ready", at.global_step}, {"completed", at.global_step}};
  const Value no_steps = Value::Dict{{"ready", 0}, {"completed", 0}};
  const Value no_zeroings = Value::Dict{{"ready", 0}, {"completed", 0}, {"started", 0}};
  const Value optimizer =
      Value::Dict{{"step", both(steps, no_steps)}, {"zero_grad", both(no_zeroings, no_zeroings)}};
  const Value stateless = Value::Dict{{"state_dict", Value::Dict()}};
  const Value fit =
      Value::Dict{{"state_dict", Value::Dict()},
                  {"epoch_loop.state_dict", Value::Dict{{"_batches_that_stepped", at.global_step}}},
                  {"epoch_loop.batch_progress", batches},
                  {"epoch_loop.automatic_optimization.state_dict", Value::Dict()},
                  {"epoch_loop.automatic_optimization.optim_progress", Value::Dict{{"optimizer", optimizer}}},
                  {"epoch_loop.manual_optimization.state_dict", Value::Dict()},
                  {"epoch_loop.manual_optimization.optim_step_progress", both(no_steps, no_steps)},
                  {"epoch_loop.val_loop.state_dict", Value::Dict()},
                  {"epoch_progress", both(epochs, epochs)}};
  return Value::Dict{
      {"fit_loop", fit}, {"validate_loop", stateless}, {"test_loop", stateless}, {"predict_loop", stateless}};
}

void read_lightning_loops(const Checkpoint& checkpoint, Progress& at) {
  const Value& fit = checkpoint.loops.at("fit_loop");
  const Value& epochs = fit.at("epoch_progress").at("current");
  const Value& batches = fit.at("epoch_loop.batch_progress");
  at.epoch = epochs.at("processed").as_int();
  at.global_step = fit.at("epoch_loop.state_dict").at("_batches_that_stepped").as_int();
  at.total_batches = batches.at("total").at("processed").as_int();
  if (epochs.at("started").as_int() > at.epoch) {
    at.due = Due::batch;
    at.position.batches = std::max<std::int64_t>(batches.at("current").at("processed").as_int(), 0);
    at.exhausted = batches.at("is_last_batch").as_bool();
    at.global_step = checkpoint.global_step;  // The other count lags within a batch's hooks.
  }
}

}  // namespace

void save_progress(const Progress& at, Checkpoint& state) {
  state.epoch = at.epoch;
  state.global_step = at.global_step;
  state.loops = lightning_loops(at);
  state.older_defaults = at.older_defaults;
  state.resume.progress = to_value(at);
}

void restore_progress(const LoadedCheckpoint& saved, Progress& at) {
  at.older_defaults = saved.older_defaults;
  saved.resumes_exactly() ? from_value(saved.resume.progress, at) : read_lightning_loops(saved, at);
  if (at.due > Due::epoch_wrap_up || std::min({at.epoch, at.global_step, at.position.batches,
                                               at.position.samples, at.position.rank_batches}) < 0) {
    throw Error("its progress makes no sense");
  }
}

}  // namespace fulmen::detail
