#pragma once

#include <arrow/result.h>

#include <fulmen/core/error.h>

#include "base/core/text.h"

namespace fulmen::detail {

inline void expect_ok(const arrow::Status& status) {
  if (!status.ok()) throw Error("Arrow reports: ", printable(status.message()));
}

template <class T>
T value_of(arrow::Result<T> result) {
  expect_ok(result.status());
  return std::move(result).ValueUnsafe();
}

}  // namespace fulmen::detail
