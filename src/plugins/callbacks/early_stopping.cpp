#include <cmath>

#include <fulmen/callbacks/early_stopping.h>

#include "plugins/callbacks/lightning_keys.h"

namespace fulmen {
namespace {

using detail::concat;
using Reason = EarlyStoppingReason;

}  // namespace

EarlyStopping::EarlyStopping(Options options)
    : options_(std::move(options)),
      monitor_(detail::required_monitor("EarlyStopping", options_.monitor)),
      state_{.best_score = monitor_.worst()} {
  const detail::OptionCheck check("EarlyStopping");
  check.at_least(0, "min_delta", options_.min_delta);
  check.at_least(0, "patience", options_.patience);
}

std::string EarlyStopping::state_key() const {
  return concat("EarlyStopping{", detail::monitor_key(monitor_), '}');
}

Value EarlyStopping::save_state() const {
  Value saved = to_value(state_);
  saved["best_score"] = detail::score_tensor(state_.best_score);
  saved["patience"] = to_value(options_.patience);
  return saved;
}

void EarlyStopping::load_state(const Value& state) {
  from_value(state, state_);
}

void EarlyStopping::setup(Context& ctx) {
  if (ctx.stage() == Stage::fit) state_ = {.best_score = monitor_.worst()};
}

void EarlyStopping::on_load_checkpoint(Context& ctx) {
  detail::keep_state_of_fit(ctx, state_key());
}

void EarlyStopping::on_train_start(Context& ctx) {
  if (ctx.has_new_validation()) {
    state_ = {.best_score = monitor_.worst()};
    ctx.withdraw_stop();
  }
  // A run that had stopped stays so when it is resumed, unless it has been given more patience.
  if (state_.stopping_reason == Reason::patience_exhausted && state_.wait_count < options_.patience) {
    state_.stopping_reason = Reason::not_stopped;
    ctx.withdraw_stop();
  }
  if (state_.stopping_reason != Reason::not_stopped) {
    ctx.request_stop(state_.stopping_reason_message.value_or("it had stopped early"));
  }
}

bool EarlyStopping::checks_at_epoch_end(const Context& ctx) const {
  return options_.check_on_train_epoch_end.value_or(ctx.validates_once_per_epoch());
}

void EarlyStopping::on_validation_end(Context& ctx) {
  if (ctx.stage() == Stage::fit && !ctx.sanity_checking() && !checks_at_epoch_end(ctx)) check(ctx);
}

void EarlyStopping::on_train_epoch_end(Context& ctx) {
  if (checks_at_epoch_end(ctx)) check(ctx);
}

void EarlyStopping::on_train_end(Context& ctx) {
  // No validation has come that could show a misspelt name.
  const bool had_checks = ctx.global_step() > 0 && checks_at_epoch_end(ctx);
  if (had_checks && ctx.stop_reason() != StopReason::interrupted) latest(ctx);
}

std::optional<Measurement> EarlyStopping::latest(Context& ctx) const {
  const std::string& name = monitor_.name();
  const std::optional<Measurement> measured = ctx.measurement(name);
  if (!measured && options_.strict && !ctx.awaits_validation_for(name)) {
    ctx.callback_metrics().at(name, "EarlyStopping");
  }
  return measured;
}

void EarlyStopping::check(Context& ctx) {
  const std::string& name = monitor_.name();
  const std::optional<Measurement> measured = latest(ctx);
  if (!measured || std::exchange(state_.checked_at, measured->batches) == measured->batches) return;
  const double score = measured->value;
  const auto stop = [&](Reason reason, const std::string& why) {
    state_.stopping_reason = reason;
    state_.stopping_reason_message = why;
    state_.stopped_epoch = ctx.current_epoch();
    ctx.request_stop(why);
  };

  if (options_.check_finite && !std::isfinite(score)) {
    stop(Reason::non_finite_metric, concat(name, " is ", score));
  } else if (const auto goal = options_.stopping_threshold; goal && monitor_.better(score, *goal)) {
    stop(Reason::stopping_threshold, concat(name, " is ", score, ", past the stopping_threshold of ", *goal));
  } else if (const auto limit = options_.divergence_threshold; limit && monitor_.better(*limit, score)) {
    stop(Reason::divergence_threshold,
         concat(name, " is ", score, ", past the divergence_threshold of ", *limit));
  } else if (monitor_.better(score, state_.best_score, options_.min_delta)) {
    state_ = {.stopped_epoch = state_.stopped_epoch, .best_score = score, .checked_at = state_.checked_at};
    ctx.withdraw_stop();
  } else if (++state_.wait_count >= options_.patience) {
    stop(Reason::patience_exhausted,
         concat(name, " has not improved on ", state_.best_score, " in ", state_.wait_count, " checks"));
  }
}

}  // namespace fulmen
