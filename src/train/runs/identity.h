#pragma once

#include "base/core/checkpoint.h"

// What tells one run from another. docs/reference/resuming.md lists it.
namespace fulmen::detail {

/// Adds the leaves of a dictionary, with dotted names that start with `name`.
void add_facts(Identity& identity, const std::string& name, const Value& facts);
/// The names and the shapes of the weights.
std::string layout_of_weights(const Value& state_dict);

/// The first value that the identity has for `name`.
std::optional<std::string> fact_of(const Identity& identity, const std::string& name);

/// The first fact in which `now` differs from `then`, in words, among those whose names start with `prefix`.
/// One that either lacks is no difference, and of several values one has to match.
std::optional<std::string> first_difference(const Identity& now, const Identity& then,
                                            std::string_view prefix = {});

/// The run that "last" and "best" mean, if it has no name: the newest of those that fit best.
struct WantedRun {
  enum class Fit : std::uint8_t { same_run, same_model, none };

  Identity identity;
  /// An evaluation need not repeat the options of training, so a run with these facts will do.
  std::optional<Identity> same_model = std::nullopt;

  Fit fit_of(const Identity& run) const;
};

}  // namespace fulmen::detail
