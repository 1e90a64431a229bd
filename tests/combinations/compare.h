#pragma once

#include "support/subjects.h"

namespace fulmen::testing {

/// What a run has left under `folder`, by name: the rows of its logs, each checkpoint's step and weights,
/// and nothing for any other file.
Value files_under(const fs::path& folder);

/// A line for each part in which the two differ, or nothing. A tolerance of 0 asks for the same bits.
std::string differences(const Value& got, const Value& wanted, double tolerance,
                        const std::string& where = {});

}  // namespace fulmen::testing
