// Context's calls that record something.
#include <iomanip>

#include <torch/types.h>

#include "core/text.h"
#include "trainer/run.h"

namespace fulmen {
namespace {

using detail::Run;
using detail::Scope;

bool in_batch(const Run& run) {
  return run.now.scope == Scope::train_batch || run.now.scope == Scope::eval_batch;
}

std::string loader_suffix(const Run& run) {
  if (run.now.scope != Scope::eval_batch || run.eval_feeds.size() < 2) return {};
  return detail::concat("/dataloader_idx_", run.now.dataloader_idx);
}

detail::EpochBook& epoch_book(Run& run) {
  return run.now.evaluating ? run.journal.evaluation : run.journal.training;
}

/// Returns whether the value is to be recorded.
bool admit(const Run& run, const std::string& name, const LogOptions& options) {
  if (name.empty()) throw Error("log: the name is empty");
  if (run.now.scope == Scope::none || run.stage == Stage::predict) {
    throw Error("log: ", std::quoted(name), " cannot be logged from ", run.where,
                "; log from a step, or from the batch and epoch hooks of training, validation or testing");
  }
  detail::OptionCheck("log").at_least(1, "batch_size", options.batch_size);
  return !run.now.muted && (!in_batch(run) || run.now.share->samples > 0);
}

template <class Number>
void record(Run& run, const std::string& name, const Number& value, const LogOptions& options) {
  if (!admit(run, name, options)) return;
  const bool training_batch = run.now.scope == Scope::train_batch;
  const bool on_step = options.on_step.value_or(training_batch);
  const bool on_epoch = options.on_epoch.value_or(!training_batch);
  if (on_step && !in_batch(run)) {
    throw Error("log: ", std::quoted(name), " has on_step set, but ", run.where, " has no step");
  }
  if (!on_step && !on_epoch) {
    throw Error("log: ", std::quoted(name), " has neither on_step nor on_epoch set; set one");
  }

  const auto weight =
      static_cast<double>(options.batch_size.value_or(in_batch(run) ? run.now.share->samples : 1));
  const std::string suffix = options.add_dataloader_idx ? loader_suffix(run) : "";
  const bool both = on_step && on_epoch;
  const detail::MetricRoute route{.alias = both ? name + suffix : "",
                                  .logger = options.logger,
                                  .prog_bar = options.prog_bar,
                                  .reduce = options.reduce_fx};
  if (on_step) {
    detail::Tallies& step = training_batch
                                ? run.journal.step
                                : run.journal.evaluation_steps[{run.now.dataloader_idx, run.now.batch_idx}];
    step.open(name + (both ? "_step" : "") + suffix, route).add(value, weight);
  }
  if (on_epoch) {
    epoch_book(run).tallies.open(name + (both ? "_epoch" : "") + suffix, route).add(value, weight);
  }
}

/// The loggers that should get data other than metrics, and the step to give them.
template <class Give>
void to_loggers(const Run& run, const Give& give) {
  if (run.now.sanity_checking || run.now.muted) return;
  for (Logger* logger : run.open_loggers) give(*logger, run.progress.global_step);
}

}  // namespace

void Context::log(const std::string& name, const at::Tensor& value, const LogOptions& options) {
  if (!value.defined() || value.numel() != 1) {
    throw Error("log: ", std::quoted(name), " is ", detail::tensor_text(value),
                "; it must have one element, such as its mean()");
  }
  record(run_, name, value, options);
}

void Context::log(const std::string& name, double value, const LogOptions& options) {
  record(run_, name, value, options);
}

void Context::log(const std::string& name, Metric metric, const LogOptions& options) {
  if (options.on_step.value_or(false) || !options.on_epoch.value_or(true)) {
    throw Error("log: the Metric ", std::quoted(name),
                " is computed on epoch only; for a step, log its value()");
  }
  if (!admit(run_, name, options)) return;
  epoch_book(run_).totals.add(name + (options.add_dataloader_idx ? loader_suffix(run_) : ""),
                              std::move(metric), {.logger = options.logger, .prog_bar = options.prog_bar});
}

void Context::log_dict(const Metrics& values, const LogOptions& options) {
  for (const auto& [name, value] : values) log(name, value, options);
}

void Context::log_histogram(const std::string& name, const at::Tensor& values) {
  if (!values.defined()) throw Error("log_histogram: ", std::quoted(name), " is an undefined tensor");
  to_loggers(run_, [&](Logger& logger, std::int64_t step) {
    logger.log_histogram(name, values.detach().cpu(), step);
  });
}

void Context::log_image(const std::string& name, const at::Tensor& image) {
  const at::Tensor planes = image.defined() && image.dim() == 2 ? image.unsqueeze(0) : image;
  if (!planes.defined() || planes.dim() != 3 || planes.numel() == 0 || planes.size(0) == 2 ||
      planes.size(0) > 4) {
    throw Error("log_image: ", std::quoted(name), " is ", detail::tensor_text(image),
                "; it must be [height, width], or [channels, height, width] with 1, 3 or 4 channels");
  }
  to_loggers(run_, [&](Logger& logger, std::int64_t step) {
    at::Tensor pixels = planes.detach().cpu();
    if (pixels.scalar_type() != at::kByte) {
      pixels = pixels.to(at::kFloat).nan_to_num().clamp(0, 1).mul(255).round().to(at::kByte);
    }
    logger.log_image(name, pixels.permute({1, 2, 0}).contiguous(), step);
  });
}

void Context::log_text(const std::string& name, const std::string& text) {
  to_loggers(run_, [&](Logger& logger, std::int64_t step) { logger.log_text(name, text, step); });
}

void Context::collect(const std::string& name, const at::Tensor& rows) {
  if (run_.now.scope != Scope::eval_batch) {
    throw Error("collect: ", std::quoted(name), " cannot be collected from ", run_.where,
                "; collect in validation, test or predict steps");
  }
  if (!rows.defined()) throw Error("collect: ", std::quoted(name), " is an undefined tensor");
  run_.journal.collected[name + loader_suffix(run_)].push_back(
      {.dataloader_idx = run_.now.dataloader_idx,
       .batch_idx = run_.now.batch_idx,
       .rows = torch::atleast_1d(rows.detach()).clone()});
}

Outputs Context::take_collected() {
  Outputs taken;
  for (auto& [name, pieces] : run_.journal.collected) {
    std::vector<at::Tensor> rows;
    for (; !pieces.empty() && pieces.back().dataloader_idx == run_.now.dataloader_idx &&
           pieces.back().batch_idx == run_.now.batch_idx;
         pieces.pop_back()) {
      rows.insert(rows.begin(), pieces.back().rows);
    }
    if (!rows.empty()) {
      taken[name.substr(0, name.size() - loader_suffix(run_).size())] = torch::cat(rows).cpu();
    }
  }
  return taken;
}

}  // namespace fulmen
