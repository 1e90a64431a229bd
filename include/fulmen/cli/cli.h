#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <fulmen/cli/binding.h>
#include <fulmen/fulmen.h>

// Link with fulmen::cli. docs/cli.md describes the options and the config files.
namespace fulmen::cli {

/// What the commands that ran have returned.
struct Results {
  /// That of the last `validate`, `test` or `predict`.
  std::optional<EvalResult> evaluation = std::nullopt;
  /// That of `fit`.
  std::optional<FitResult> fit = std::nullopt;
};

struct Options {
  /// Runs before the commands, to add callbacks of your own.
  std::function<void(Trainer&)> configure = {};
  /// What to run if the command line names nothing. An evaluation that follows a fit uses its best
  /// checkpoint.
  std::vector<Stage> default_commands = {};
  /// A config in YAML, on top of which files and flags go.
  std::string defaults = {};
  /// For `--help`.
  std::string description = {};
  /// Runs after the commands, on rank 0.
  std::function<void(const Results&)> report = {};
};

}  // namespace fulmen::cli

namespace fulmen::detail {

struct Program {
  Binding data;
  Binding model;
  std::function<void()> build;
  std::function<void(Trainer&, Stage, const RunOptions&, cli::Results&)> run;
  std::vector<Binding> more_sections = {};
  /// The sections that tell one run from another, unless the model and the data module say that themselves.
  std::vector<std::string> identifying_sections = {"model", "data"};
  /// Whether its data may depend on the seed.
  bool draws_data = true;
};

int run_cli(int argc, const char* const* argv, const Program& program, const cli::Options& options);

}  // namespace fulmen::detail

namespace fulmen::cli {

/// A whole `main`: it builds a model and a data module from the command line, and runs `fit`, `validate`,
/// `test`, `predict` or a `sweep`. Each of the two has an `Options` struct with `FULMEN_FIELDS`, and a
/// constructor that takes it. Returns 0, or 2 for a bad command line or config, or 1 for any other error,
/// after printing it.
template <class AnyModel, class Data>
int run(int argc, const char* const* argv, const Options& options = {}) {
  typename AnyModel::Options model_options{};
  typename Data::Options data_options{};
  std::unique_ptr<AnyModel> model;
  std::unique_ptr<Data> data;
  const auto build = [&] {
    model = std::make_unique<AnyModel>(model_options);
    data = std::make_unique<Data>(data_options);
  };
  const auto run_stage = [&](Trainer& trainer, Stage stage, const RunOptions& from, Results& results) {
    if (stage == Stage::fit) results.fit = trainer.fit(*model, *data, from);
    if (stage == Stage::validate) results.evaluation = trainer.validate(*model, *data, from);
    if (stage == Stage::test) results.evaluation = trainer.test(*model, *data, from);
    if (stage == Stage::predict) results.evaluation = trainer.predict(*model, *data, from);
  };
  return detail::run_cli(argc, argv,
                         {.data = detail::bind_option("data", data_options),
                          .model = detail::bind_option("model", model_options),
                          .build = build,
                          .run = run_stage},
                         options);
}

}  // namespace fulmen::cli
