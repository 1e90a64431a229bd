#include <iostream>

#include <fulmen/cli/cli.h>

#include "cli/arguments.h"
#include "cli/config.h"
#include "cli/config_file.h"
#include "core/text.h"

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

/// A flag without a value turns something on.
void apply_flag(const Config& config, const std::string& name, const std::string& value) {
  try {
    config.set(Value::Dict{{name, value}});
  } catch (const Error& first) {
    if (!value.empty()) throw;
    try {
      config.set(Value::Dict{{name, "true"}});
    } catch (const Error&) {
      throw first;
    }
  }
}

/// Returns the commands to run.
std::vector<Stage> configure(Config& config, int argc, const char* const* argv, const cli::Options& options) {
  config.set(parse_yaml(options.defaults));
  const Arguments arguments = parse_arguments(argc, argv, options.description, help_footer(config));
  if (arguments.help) {
    std::cout << *arguments.help;
    return {};
  }
  for (const std::string& file : arguments.configs) config.read(file);
  for (const auto& [name, value] : arguments.settings) apply_flag(config, name, value);

  std::vector<Stage> commands = options.default_commands;
  if (!arguments.command.empty()) {
    commands = {static_cast<Stage>(find_name(arguments.command, {"fit", "validate", "test", "predict"}, ""))};
  }
  const std::string text = yaml_text(config.values());
  if (arguments.print_config) {
    std::cout << text;
    return {};
  }
  const bool runs_again =
      config.trainer.strategy == Strategy::ddp && config.trainer.devices.count().value_or(1) != 1;
  for (const std::string& file : arguments.configs) {
    if (!runs_again || !std::filesystem::is_fifo(parse_path(file))) continue;
    throw Error("the config ", std::quoted(file),
                " is a pipe, which the other ranks would find empty; save it to a file");
  }
  if (commands.empty()) throw Error("name a command: fit, validate, test or predict; --help says more");
  return commands;
}

void run_commands(Trainer& trainer, Config& config, const std::vector<Stage>& commands,
                  const Program& program, const cli::Options& options) {
  const std::uint64_t seed = config.settle_seed(trainer, /*draws_data=*/true);
  trainer.options().strategy == Strategy::ddp_spawn ? seed_cpu(seed) : seed_everything(seed);
  program.build();
  if (options.configure) options.configure(trainer);

  cli::Results results;
  for (const Stage stage : commands) {
    if (!results.fit && stage != Stage::fit && config.run.ckpt_path.empty()) {
      rank_zero_warn("there is no --ckpt_path, so the model has the weights that it was built with");
    }
    program.run(trainer, stage,
                !results.fit ? config.run : RunOptions{.ckpt_path = results.fit->best ? "best" : ""},
                results);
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
    const std::vector<Stage> commands = configure(config, argc, argv, options);
    if (commands.empty()) return 0;
    Trainer trainer = config.make_trainer();
    status = 1;
    run_commands(trainer, config, commands, program, options);
    return 0;
  } catch (...) {
    report_once(std::current_exception());
    return status;
  }
}

}  // namespace fulmen::detail
