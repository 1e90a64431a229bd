#pragma once

#include <exception>

#include "trainer/run.h"

// What every call of the Trainer does first and last.
namespace fulmen::detail {

/// The checkpoint that a call starts from, on every rank.
struct Start {
  Value checkpoint = {};
  std::filesystem::path file = {};
  /// On rank 0.
  LogTarget logs = {};
  std::vector<IndexEntry> saved = {};
  /// Whether the run was cut off after the checkpoint, before a stop request could end it.
  bool stop_is_owed = false;

  bool resumed() const { return !checkpoint.is_none(); }
};

/// Picks the folder and the checkpoint, calls `prepare_data` and `setup`, restores the model, and makes the
/// ranks' models alike.
Start open_session(Run& run, const FitResult& last_fit);

/// Opens the loggers and enters the run in its folder. It comes after the checks, so that a call that was
/// bound to fail leaves the folder as it was.
void open_records(Run& run, const Start& start);

/// Calls `teardown`, closes the loggers and returns the result.
FitResult close_session(Run& run);

/// Tells the other ranks and the listeners that the call is ending with `exception`.
void fail_session(Run& run, const std::exception_ptr& exception) noexcept;

}  // namespace fulmen::detail
