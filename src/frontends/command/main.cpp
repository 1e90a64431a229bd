// The `fulmen` command trains a model from a file on data from files. docs/python-models.md describes it.
#include <iomanip>
#include <iostream>

#include <torch/version.h>

#include <fulmen/cli/cli.h>

#include "base/core/files.h"
#include "base/core/table.h"
#include "base/core/text.h"
#include "frontends/command/compare.h"
#include "frontends/command/export.h"
#include "frontends/command/inspect.h"
#include "frontends/command/predictions.h"

namespace fulmen::detail {
namespace {

/// The progress bar does this if there is one.
void print_scores(const Metrics& metrics) {
  TableRows rows = {{"Metric", "Value"}};
  for (const auto& [name, value] : metrics) rows.push_back({name, concat(std::setprecision(5), value)});
  std::cout << table_text(rows);
}

int run_command(int argc, const char* const* argv) {
  FileModel::Options model_options;
  DataOptions data_options;
  OptimizerConfig optimization;
  std::filesystem::path output = "predictions.npz";

  const auto run = [&](Trainer& trainer, Stage stage, RunOptions from, cli::Results& results) {
    const bool fits = stage == Stage::fit;
    FileModel model(model_options, optimization, fits ? FileModel::Use::fit : FileModel::Use::evaluation);
    FileData data(data_options, model, fits ? FileData::Use::fit : FileData::Use::evaluation);
    if (fits) {
      model.save_hyperparameters(Value(Value::Dict{{"batch_size", data_options.batch_size}}));
      results.fit = trainer.fit(model, data, from);
      return;
    }
    const bool is_trained = !model_options.weights.empty() || !model.description().is_none();
    if (from.may_lack_run && is_trained && data_options.train.empty()) from = {};
    if (model_options.file.empty() && model_options.weights.empty())
      from.may_lack_run = false;  // It has no weights of its own.
    if (stage != Stage::predict) {
      const EvalResult& scored = results.evaluation.emplace(
          stage == Stage::test ? trainer.test(model, data, from) : trainer.validate(model, data, from));
      if (!trainer.options().enable_progress_bar && trainer.is_global_zero()) print_scores(scored.metrics);
      return;
    }
    expect_free_output(output, {data_options.predict, data_options.test, data_options.train, data_options.val,
                                model_options.file});
    if (trainer.is_global_zero()) expect_writable(normal_path(output).parent_path());
    const EvalResult predicted = trainer.predict(model, data, from);
    if (!trainer.is_global_zero()) return;
    write_predictions(predicted.outputs, model.options().loss, data, output);
    rank_zero_info(concat("the predictions are in ", output));
  };
  const Program program{.data = bind_option("data", data_options),
                        .model = bind_option("model", model_options),
                        .build = [] {},
                        .run = run,
                        .more_sections = {optimization.bind_optimizer(), optimization.bind_scheduler(),
                                          bind_option("output", output)},
                        .identifying_sections = {},
                        .draws_data = false};
  return run_cli(
      argc, argv, program,
      {.description =
           "Trains an MLP, or a model that Python exported, on arrays, tables, images, tokens or series.\n"
           "`fulmen runs [ROOT]` lists runs, and `fulmen report [ROOT]` draws them.\n"
           "`fulmen export --config FILE --output=FILE` writes a run's model or its weights.\n"
           "`fulmen inspect FILE` prints what a model, a checkpoint or an array file holds.\n"
           "`fulmen --version` prints the release."});
}

}  // namespace
}  // namespace fulmen::detail

int main(int argc, char** argv) try {
  const std::string_view command = argc > 1 ? argv[1] : "";
  if (command == "runs" || command == "report") return fulmen::detail::compare_runs(argc - 1, argv + 1);
  if (command == "export") return fulmen::detail::export_run(argc - 1, argv + 1);
  if (command == "inspect") return fulmen::detail::inspect({argv + 2, argv + argc});
  if (command == "--version") {
    std::cout << "fulmen " << fulmen::version() << " (LibTorch " TORCH_VERSION ")\n";
    fulmen::detail::expect_output_written();
    return 0;
  }
  return fulmen::detail::run_command(argc, argv);
} catch (...) {
  fulmen::detail::report_once(std::current_exception());
  return 1;
}
