#include <iostream>
#include <ranges>

#include <fulmen/cli/cli.h>

#include "base/core/random.h"
#include "base/core/text.h"
#include "frontends/cli/arguments.h"
#include "frontends/config/config.h"
#include "frontends/config/config_file.h"
#include "frontends/sweep/sweep.h"
#include "frontends/sweep/sweep_trial.h"

namespace fulmen::detail {
namespace {

std::string help_footer(const Config& config) {
  std::string text = "\nSETTINGS, with their defaults:\n";
  for (const auto& [name, value] : flatten(config.values())) {
    text += concat("  --", name, '=', yaml_text(value));
  }
  for (const auto& [section, kinds] :
       {std::pair("callbacks", callback_kinds()), std::pair("loggers", logger_kinds())}) {
    text += concat("\nAdd with --", section, ".NAME or --", section, ".NAME.OPTION=VALUE:\n");
    for (const ComponentKind& one : kinds) text += concat("  ", one.name, '\n');
  }
  return text + "\nAdd one together with --print_config to see its options.\n";
}

void expect_files_that_can_be_read_again(const Config& config, const Arguments& arguments) {
  const bool has_ranks =
      config.trainer.strategy == Strategy::ddp && config.trainer.devices.count().value_or(1) != 1;
  if (!has_ranks && arguments.command != "sweep") return;
  std::vector<std::string> files = arguments.configs;
  if (!arguments.sweep_file.empty()) files.push_back(arguments.sweep_file);
  for (const std::string& file : files) {
    if (!std::filesystem::is_fifo(parse_path(file))) continue;
    throw Error("the config ", std::quoted(file), " is a pipe, which the ",
                has_ranks ? "other ranks" : "trials", " would find empty; save it to a file");
  }
}

std::vector<Stage> commands_of(const Arguments& arguments, const cli::Options& options) {
  if (!arguments.command.empty()) {
    // A sweep's trial is a fit.
    const std::size_t place =
        find_name(arguments.command, {"fit", "validate", "test", "predict", "sweep"}, "");
    return {static_cast<Stage>(place % 4)};
  }
  if (!options.default_commands.empty()) return options.default_commands;
  throw Error("name a command: fit, validate, test, predict or sweep; --help says more");
}

void run_commands(Trainer& trainer, Config& config, const std::vector<Stage>& commands,
                  const Program& program, const cli::Options& options) {
  const std::uint64_t seed =
      config.settle_seed(trainer, program.identifying_sections,
                         program.draws_data ? std::optional(commands.front()) : std::nullopt);
  trainer.options().strategy == Strategy::ddp_spawn ? seed_cpu(seed) : seed_everything(seed);
  program.build();
  if (options.configure) options.configure(trainer);

  const at::Tensor generator = global_random_state();
  cli::Results results;
  for (const Stage stage : commands) {
    set_global_random_state(generator);  // A data module's `setup` draws the same split for each.
    RunOptions from = config.run;
    if (results.fit) {
      from.ckpt_path = results.fit->best ? "best" : "";
    } else if (from.ckpt_path == "none") {
      from.ckpt_path.clear();
    } else if (from.ckpt_path.empty() && stage != Stage::fit) {
      from = {.ckpt_path = "best", .may_lack_run = true};
    }
    program.run(trainer, stage, from, results);
  }
  if (options.report && trainer.is_global_zero()) options.report(results);
}

}  // namespace

int run_cli(int argc, const char* const* argv, const Program& program, const cli::Options& options) {
  int status = 2;
  try {
    std::vector<Binding> sections = {program.model, program.data};
    std::ranges::copy(program.more_sections, std::back_inserter(sections));
    Config config(sections);
    config.set(parse_yaml(options.defaults));
    const Arguments arguments = parse_arguments(argc, argv, options.description, help_footer(config));
    if (arguments.help) {
      std::cout << *arguments.help;
      status = 1;
      expect_output_written();
      return 0;
    }
    if (std::ranges::count(arguments.settings | std::views::keys, "sweep.as_trial") > 0)
      status = sweep_has_changed;
    const Value::Dict sweep_flags = apply_arguments(config, arguments);
    if (arguments.print_config) {
      std::cout << yaml_text(config.values());
      status = 1;
      expect_output_written();
      return 0;
    }
    const std::vector<Stage> commands = commands_of(arguments, options);
    expect_files_that_can_be_read_again(config, arguments);

    cli::Options own_options = options;
    if (arguments.command == "sweep") {
      const SweepPlan plan(arguments.sweep_file, sweep_flags);
      const SweepFolder folder = open_sweep(plan, config);
      status = 1;
      if (!plan.as_trial) {
        run_sweep(plan, folder, std::max(1, static_cast<int>(config.trainer.devices.count().value_or(1))));
        expect_output_written();
        return 0;
      }
      own_options = as_trial(plan, folder, config, options);
    }
    if (commands.front() == Stage::fit) config.leave_run_of_file();
    Trainer trainer = config.make_trainer();
    status = 1;
    run_commands(trainer, config, commands, program, own_options);
    return 0;
  } catch (...) {
    report_once(std::current_exception());
    return status;
  }
}

}  // namespace fulmen::detail
