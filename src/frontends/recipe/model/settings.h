#pragma once

#include <optional>

#include <fulmen/cli/binding.h>

// What a fit has settled rules every later call on its weights.
namespace fulmen::detail {

/// `T()` means left out.
template <class T>
void fill_in(T& setting, const T& value) {
  if (setting == T()) setting = value;
}

/// Gives `setting` the checkpoint's value. Throws if the user has set it to another.
template <class T>
void take_settled(const char* name, T& setting, const T& settled) {
  if (setting != T() && setting != settled) {
    throw Error(name, " is ", show(setting), ", and the checkpoint's weights were trained with ",
                show(settled), "; leave it out, or start a new run");
  }
  setting = settled;
}

}  // namespace fulmen::detail
