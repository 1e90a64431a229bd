// Context's calls that record something.
#include <iomanip>

#include <torch/types.h>

#include "core/text.h"
#include "trainer/exchange.h"
#include "trainer/journal.h"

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
void add_value(Run& run, detail::Tallies& target, std::string name, const detail::MetricRoute& route,
               const Number& value, const LogOptions& options) {
  detail::Journal& journal = run.journal;
  if (options.batch_size || !in_batch(run) || route.reduce != Reduce::mean) {
    target.open(name, route).add(value, static_cast<double>(options.batch_size.value_or(1)));
    return;
  }
  auto& mean = journal.waiting.emplace_back(&target, std::move(name), route, 0, at::Tensor());
  if constexpr (std::same_as<Number, double>) {
    mean.number = value;
  } else if (value.is_cpu()) {
    mean.number = value.template item<double>();
  } else {
    mean.on_device = value.detach().clone();
  }
  if (journal.weight_is_final) close_loss_weight(run);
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
    add_value(run, step, name + (both ? "_step" : "") + suffix, route, value, options);
  }
  if (on_epoch) {
    add_value(run, epoch_book(run).tallies, name + (both ? "_epoch" : "") + suffix, route, value, options);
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

void Context::set_loss_weight(double weight) {
  detail::OptionCheck("set_loss_weight")
      .that(weight >= 0 && std::isfinite(weight), "the weight", weight, "a finite number, 0 or more");
  if (run_.now.muted) return;  // A step that is run again keeps its weight.
  if (!in_batch(run_) || run_.journal.weight_is_final) {
    throw Error("set_loss_weight cannot be called from ", run_.where, "; call it in the step");
  }
  if (run_.training.total_weight && !run_.now.evaluating) {
    throw Error("set_loss_weight was called after a ctx.backward without sync; call it before the first");
  }
  if (batch_size() > 0) run_.journal.weight = weight;
}

void Context::set_loss_weight(const at::Tensor& weight) {
  if (!weight.defined() || weight.numel() != 1) {
    throw Error("set_loss_weight: the weight is ", detail::tensor_text(weight),
                "; it must have one element, such as a mask's sum()");
  }
  set_loss_weight(weight.item<double>());
}

double Context::loss_weight() const {
  return run_.journal.weight;
}

std::optional<Measurement> Context::measurement(std::string_view name) {
  if (run_.now.scope == Scope::train_batch && run_.progress.due == detail::Due::step_wrap_up) {
    group_for("measurement");
    settle(run_);
  }
  return latest_measurement(run_, name);
}

bool Context::awaits_validation_for(std::string_view name) const {
  const detail::Progress& at = run_.progress;
  const bool by_stepper = !run_.train_feed;
  if (at.validated_at >= 0 || (!by_stepper && run_.eval_feeds.empty())) return false;
  if (!run_.stop.reason) return true;
  // The fit is over. What the sanity check logged, or a stepper's whole epochs, must stand in for a
  // validation.
  const std::optional<Metrics>& seen = run_.journal.sanity_check;
  return by_stepper ? at.epoch <= 1 : !seen || seen->contains(name);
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
