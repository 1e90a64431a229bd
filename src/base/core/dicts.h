#pragma once

#include <algorithm>
#include <set>
#include <string>

#include <fulmen/core/error.h>
#include <fulmen/core/value.h>

namespace fulmen::detail {

/// The entry called `key`, or nothing if there is none, so that look-ups can be chained.
inline const Value& lookup(const Value& dict, std::string_view key) {
  static const Value nothing;
  const Value* found = dict.find(key);
  return found != nullptr ? *found : nothing;
}

inline Value without(const Value& dict, std::initializer_list<Value> keys) {
  Value::Dict kept = dict.as_dict();
  std::erase_if(kept, [&](const auto& entry) { return std::ranges::count(keys, entry.first) > 0; });
  return kept;
}

/// Makes keys of names that may repeat: "Name", "Name#2" and so on.
class UniqueKeys {
 public:
  std::string next(const std::string& name) {
    const std::size_t count = names_.count(*names_.insert(name));
    return count == 1 ? name : concat(name, '#', count);
  }

 private:
  std::multiset<std::string> names_;
};

}  // namespace fulmen::detail
