#pragma once

#include <fulmen/callbacks/lambda.h>

#include "combinations/choices.h"
#include "support/subjects.h"

namespace fulmen::testing {

/// Builds the run and fits it in the current folder, from "last". The hooks of `watch` run both before
/// and after the checkpoint callbacks. It returns "weights", "history" and "result".
Value fit_drawn(const Choices& choices, const LambdaCallbackOptions& watch);

}  // namespace fulmen::testing
