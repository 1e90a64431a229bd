#pragma once

#include <map>

#include "frontends/sweep/sweep_plan.h"

namespace fulmen::detail {

/// What a sweep's scores depend on, by name.
using SweepIdentity = std::map<std::string, std::string>;

SweepIdentity identity_of(const SweepPlan& plan, const Value& config);
/// Without the other trials' settings.
SweepIdentity identity_of_trial(SweepIdentity identity, std::size_t trial);

/// Throws if the scores of `then` and `now` could not be compared. Trials that either lacks do not count.
void expect_same_sweep(const SweepIdentity& then, const SweepIdentity& now,
                       const std::filesystem::path& folder);

/// The fingerprint of each file or folder that a setting of the model or the data names, unless it holds the
/// sweep's `folder`.
std::map<std::string, std::string> input_files_of(const SweepPlan& plan, const Value& config,
                                                  const std::filesystem::path& folder);

}  // namespace fulmen::detail
