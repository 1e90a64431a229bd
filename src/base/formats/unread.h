#pragma once

#include <functional>
#include <iomanip>
#include <string>

#include <fulmen/core/error.h>
#include <fulmen/core/value.h>

namespace fulmen::detail {

/// A part of a valid file that no `Value` can stand for.
struct Unread {
  /// Its place in the file, as a dotted name.
  std::string name;
  /// Its Python class, or the type of its elements.
  std::string kind;
  bool holds_tensors = false;
};

/// Gives the value to put in its place, or throws.
using OnUnread = std::function<Value(const Unread&)>;

[[noreturn]] inline Value refuse_unread(const Unread& part) {
  throw Error("its entry ", std::quoted(part.name), " is of the unknown kind ", part.kind);
}

}  // namespace fulmen::detail
