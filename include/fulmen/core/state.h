#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <fulmen/core/convert.h>
#include <fulmen/core/value.h>

namespace fulmen {

struct StateOptions {
  /// Whether ranks are meant to differ in it, as in a replay buffer. Otherwise each save compares them.
  bool per_rank = false;
};

namespace detail {
struct RankState;
struct Lifetime;
}  // namespace detail

/// Something whose members go into checkpoints and come back from `ddp_spawn`: a model, a callback, a
/// logger, or an optimizer of your own. It cannot be copied, as it refers to those members.
class Stateful {
 public:
  Stateful() = default;
  Stateful(const Stateful&) = delete;
  Stateful& operator=(const Stateful&) = delete;
  virtual ~Stateful() = default;

  /// Saves and restores `member`, which must live as long as this object. `to_value` lists the types.
  template <class T>
  void register_state(const std::string& name, T& member, StateOptions options = {}) {
    register_state(
        name, [&member] { return to_value(member); },
        [&member](const Value& value) { from_value(value, member); }, options);
  }
  /// The same for state that must be locked, or converted, as it is saved.
  void register_state(const std::string& name, std::function<Value()> save,
                      std::function<void(const Value&)> load, StateOptions options = {}) {
    add_state({.load = std::move(load), .name = name, .per_rank = options.per_rank, .save = std::move(save)});
  }

  /// The registered state that is not per rank. Override this pair to save something in a form of your own.
  virtual Value save_state() const;
  /// Takes what `save_state` has given.
  virtual void load_state(const Value& state);

  /// The name under which the state is saved: by default, that of the class.
  virtual std::string state_key() const;

 private:
  friend struct detail::Lifetime;
  friend struct detail::RankState;

  struct Entry {
    std::function<void(const Value&)> load;
    std::string name;
    bool per_rank;
    std::function<Value()> save;
  };

  void add_state(Entry entry);
  Value save_entries(bool per_rank) const;
  void load_entries(const Value& state, bool per_rank);

  std::vector<Entry> entries_;
  std::shared_ptr<const bool> lifetime_ = std::make_shared<bool>();
};

namespace detail {

struct Lifetime {
  /// It expires when `owner` is destroyed.
  static std::weak_ptr<const bool> of(const Stateful& owner) { return owner.lifetime_; }
};

/// Reaches the state that was registered per rank.
struct RankState {
  static Value save(const Stateful& owner) { return owner.save_entries(true); }
  static void load(Stateful& owner, const Value& state) { owner.load_entries(state, true); }
};

}  // namespace detail
}  // namespace fulmen
