// The `fulmen` command trains a model from a file on data from files. docs/python-models.md describes it.
#include <iostream>

#include <torch/version.h>

#include <fulmen/cli/cli.h>

#include "base/core/files.h"
#include "frontends/command/compare.h"
#include "frontends/command/inspect.h"
#include "frontends/recipe/data/file_data.h"
#include "frontends/recipe/model/file_model.h"

namespace fulmen::detail {
namespace {

/// Predictions replace only earlier ones.
void expect_free_output(const std::filesystem::path& output,
                        std::initializer_list<std::filesystem::path> inputs) {
  const auto refusal = [](const std::filesystem::path& file) {
    return Error("the predictions would overwrite ", file, "; choose another --output");
  };
  for (const std::filesystem::path& input : inputs) {
    if (std::error_code missing; std::filesystem::equivalent(output, input, missing)) throw refusal(input);
  }
  if (!std::filesystem::is_regular_file(output) || std::filesystem::is_empty(output)) return;
  std::vector<std::string> names;
  try {
    names = read_npz(output).keys();
  } catch (const Error&) {
    throw refusal(output);
  }
  if (names.empty() ||
      !std::ranges::all_of(names, [](const std::string& name) { return name.starts_with("output"); }))
    throw refusal(output);
}

int run_command(int argc, const char* const* argv) {
  FileModel::Options model_options;
  DataOptions data_options;
  OptimizerConfig optimization;
  std::filesystem::path output = "predictions.npz";
  std::optional<FileModel> model;
  std::optional<FileData> data;

  const auto build = [&] {
    model.emplace(model_options, optimization);
    ModelNeeds needs{.inputs = model->input_names(),
                     .returns_loss = model_options.loss == Loss::output,
                     .target_is_class = model_options.loss == Loss::cross_entropy};
    if (const auto length = data_options.tokens.length;
        length > 0 && needs.returns_loss && needs.inputs.size() == 2) {
      needs.shifts_labels =
          model->shifts_labels(std::max<std::int64_t>(data_options.batch_size, 1), length.value_or(1));
    }
    data.emplace(data_options, std::move(needs));
  };
  const auto run = [&](Trainer& trainer, Stage stage, const RunOptions& from, cli::Results& results) {
    if (stage == Stage::fit) {
      model->save_hyperparameters(Value(Value::Dict{{"batch_size", data_options.batch_size}}));
      results.fit = trainer.fit(*model, *data, from);
    }
    if (stage == Stage::validate) results.evaluation = trainer.validate(*model, *data, from);
    if (stage == Stage::test) results.evaluation = trainer.test(*model, *data, from);
    if (stage != Stage::predict) return;
    expect_free_output(output, {data_options.predict, data_options.test, data_options.train, data_options.val,
                                model_options.file});
    if (trainer.is_global_zero()) expect_writable(normal_path(output).parent_path());
    const EvalResult predicted = trainer.predict(*model, *data, from);
    if (!trainer.is_global_zero()) return;
    StateDict arrays;
    for (const auto& [name, rows] : predicted.outputs) arrays.insert(name, rows);
    write_npz(arrays, output);
    rank_zero_info(concat("the predictions are in ", output));
  };
  const Program program{.data = bind_option("data", data_options),
                        .model = bind_option("model", model_options),
                        .build = build,
                        .run = run,
                        .more_sections = {optimization.bind_optimizer(), optimization.bind_scheduler(),
                                          bind_option("output", output)},
                        .identifying_sections = {}};
  return run_cli(
      argc, argv, program,
      {.description = "Trains a model that Python exported, on arrays, tables, images or tokens.\n"
                      "`fulmen runs [ROOT]` lists runs, and `fulmen report [ROOT]` draws them.\n"
                      "`fulmen inspect FILE` prints what a model, a checkpoint or an array file holds.\n"
                      "`fulmen --version` prints the release."});
}

}  // namespace
}  // namespace fulmen::detail

int main(int argc, char** argv) try {
  const std::string_view command = argc > 1 ? argv[1] : "";
  if (command == "runs" || command == "report") return fulmen::detail::compare_runs(argc - 1, argv + 1);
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
