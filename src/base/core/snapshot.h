#pragma once

#include <algorithm>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include <fulmen/core/convert.h>

// The parts of a checkpoint, to which each owner of state writes its own, and from which it reads it back.
// docs/formats.md lists the keys.
namespace fulmen::detail {

inline constexpr std::int64_t format_version = 1;

/// The key of the training weights in a checkpoint whose `state_dict` has others, as in Lightning.
inline constexpr const char* training_weights_key = "current_model_state";

inline const Value& nothing() {
  static const Value none;
  return none;
}

/// The entry called `key`, or nothing if there is none, so that look-ups can be chained.
inline const Value& lookup(const Value& dict, std::string_view key) {
  const Value* found = dict.find(key);
  return found != nullptr ? *found : nothing();
}

inline Value without(const Value& dict, std::initializer_list<Value> keys) {
  Value::Dict kept = dict.as_dict();
  std::erase_if(kept, [&](const auto& entry) { return std::ranges::count(keys, entry.first) > 0; });
  return kept;
}

/// Whether a checkpoint is from a run that release 0.2 or 0.1 began, which goes on under that one's defaults.
inline bool has_older_defaults(const Value& checkpoint) {
  const Value& own = lookup(checkpoint, "fulmen");
  return !own.is_none() && lookup(own, "older_defaults") != Value(false);
}

/// Visits the tensors of a checkpoint that ranks may hold in shards: the optimizers' state, and gradients
/// that are the same on all ranks.
inline void for_each_shardable(Value& checkpoint, const std::function<void(at::Tensor&)>& visit) {
  if (checkpoint.find("optimizer_states") != nullptr) checkpoint["optimizer_states"].for_each_tensor(visit);
  if (lookup(lookup(checkpoint, "fulmen"), "resume").find("gradients") != nullptr) {
    checkpoint["fulmen"]["resume"]["gradients"].for_each_tensor(visit);
  }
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

/// A checkpoint in the making. It shares the live tensors.
struct Snapshot {
  /// The keys that Lightning has too.
  Value file;
  /// "fulmen": what every checkpoint has beyond those.
  Value own;
  /// "fulmen.resume": what an exact resume needs, and is the same on every rank.
  Value resume;
  /// This rank's entry in "fulmen.resume.ranks".
  Value rank;
};

/// The checkpoint that a call starts from, as one rank sees it. A part that it lacks is nothing.
struct LoadedCheckpoint {
  Value file = {};
  std::filesystem::path path = {};
  /// Whether the run was cut off after the checkpoint, before a stop request could end it.
  bool stop_is_pending = false;
  int reader_rank = 0;
  int readers = 1;

  explicit operator bool() const { return !file.is_none(); }
  const Value& own() const { return lookup(file, "fulmen"); }
  const Value& resume() const { return lookup(own(), "resume"); }
  const Value::List& ranks() const { return resume().at("ranks").as_list(); }

  const Value& rank() const {
    if (resume().is_none() || reader_rank >= std::ssize(ranks())) return nothing();
    return ranks()[static_cast<std::size_t>(reader_rank)];
  }

  /// That entry and, if the run had more ranks than it now has, those from which this rank takes over.
  Value::List inherited_ranks() const {
    Value::List inherited;
    for (int rank = 0; const Value& entry : ranks()) {
      if (rank++ % readers == reader_rank) inherited.push_back(entry);
    }
    return inherited;
  }
};

}  // namespace fulmen::detail
