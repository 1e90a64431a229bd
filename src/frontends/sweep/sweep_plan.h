#pragma once

#include "frontends/config/config.h"

namespace fulmen::detail {

struct HalvingOptions {
  /// Each rung keeps one trial in this many, and trains it this many times as long.
  std::int64_t factor = 3;
  /// The first rung's length, in one of the two.
  std::optional<std::int64_t> min_epochs;
  std::optional<std::int64_t> min_steps;
  FULMEN_FIELDS(factor, min_epochs, min_steps)
};

/// The exit status of a trial that cannot use the files which its sweep has accepted.
inline constexpr int sweep_has_changed = 78;

/// Why a trial has stopped, if it has not got into the next rung.
inline constexpr const char* pause_reason = "the trial has reached the end of its rung";

/// What a sweep's file asks for. docs/sweeps.md describes it.
class SweepPlan {
 public:
  /// `flags` change the file's entries.
  SweepPlan(const std::string& file, const Value::Dict& flags);

  /// Each trial's settings: dotted names, and values as a config has them.
  const std::vector<Value::Dict>& trials() const { return trials_; }
  /// "trial_007".
  static std::string name_of(std::size_t trial);

  std::optional<HalvingOptions> halving;
  std::optional<Monitor> monitor;
  /// Its folder under the root.
  std::string name;
  std::int64_t parallel = 1;
  bool retry_failed = false;
  std::int64_t seed = 0;
  /// The settings that name files which the program writes.
  std::vector<std::string> written;

  /// Set by the sweep in the command line of a trial: its number, its rung's length or 0, and the sweep's
  /// process.
  std::optional<std::tuple<std::size_t, std::int64_t, int>> as_trial;

 private:
  void check(const Value& grid, const Value& random, std::optional<std::int64_t> draws) const;
  void list_trials(const Value& grid, const Value& random, std::int64_t draws);

  std::vector<Value::Dict> trials_;
};

/// A setting's value in one line, without quotes.
std::string setting_text(const Value& value);

}  // namespace fulmen::detail
