#pragma once

#include "frontends/config/sections.h"

namespace fulmen::detail {

/// Everything that files and flags can set.
class Config {
 public:
  /// `sections` are those of the program, such as `model` and `data`.
  explicit Config(const std::vector<Binding>& sections);
  Config(const Config&) = delete;
  Config& operator=(const Config&) = delete;

  void set(const Value& given) const { apply_options(members_, parse_map(given), ""); }
  void read(const std::string& file) const;
  /// A section whose options depend on each other checks them here.
  Value values() const { return show_members(members_); }

  /// A Trainer with the callbacks and the loggers.
  Trainer make_trainer() const;
  /// Collective. Returns the seed, which all ranks choose alike if there is none, and has a fit save the
  /// config with it. `draws_data` says that the program's data may depend on it.
  std::uint64_t settle_seed(Trainer& made, bool draws_data);

  std::optional<std::int64_t> seed;
  RunOptions run;
  TrainerOptions trainer;
  std::vector<Component> callbacks;
  std::vector<Component> loggers;

 private:
  std::vector<Binding> members_;
};

}  // namespace fulmen::detail
