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
  /// A file within a run's folder names that run.
  void read(const std::string& file);
  /// Before a fit that resumes nothing: it must not take the place of the run whose config it has.
  void leave_run_of_file();
  /// Before the flags of an evaluation: it is of the run itself, and not of the checkpoint that this began
  /// from.
  void forget_origin_of_run();
  /// For a Trainer whose `predict` only loads weights.
  void keep_from_writing();
  /// A section whose options depend on each other checks them here.
  Value values() const { return show_members(members_); }

  /// A Trainer with the callbacks and the loggers.
  Trainer make_trainer() const;
  /// Collective. Returns the seed, which all ranks choose alike if there is none, and has a fit save the
  /// config with it. The `own_sections` go into the run's identity. If the program's data may depend on
  /// the seed, `draws_data_for` is its first call, and the seed of that call's run comes back.
  std::uint64_t settle_seed(Trainer& made, const std::vector<std::string>& own_sections,
                            std::optional<Stage> draws_data_for);

  std::optional<std::int64_t> seed;
  RunOptions run;
  TrainerOptions trainer;
  std::vector<Component> callbacks;
  std::vector<Component> loggers;

 private:
  std::vector<Binding> members_;
  std::filesystem::path run_of_file_;
  /// The `ckpt_path` in that file.
  std::filesystem::path branched_from_;
};

}  // namespace fulmen::detail
