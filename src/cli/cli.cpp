#include <fstream>
#include <iostream>

#include <ATen/CPUGeneratorImpl.h>

#include <fulmen/cli/cli.h>
#include <fulmen/core/files.h>
#include <fulmen/core/text.h>

#include "cli/arguments.h"
#include "cli/config_file.h"
#include "cli/sections.h"

namespace fulmen::detail {
namespace {

/// Everything that files and flags can set.
struct Config {
  explicit Config(const Program& program)
      : members{bind_option("seed", seed),
                bind_option("ckpt_path", run.ckpt_path),
                bind_trainer(trainer),
                program.model,
                program.data,
                bind_additions("callbacks", callback_kinds(), callbacks),
                bind_additions("loggers", logger_kinds(), loggers)} {}

  void set(const Value& given) const { apply_options(members, parse_map(given), ""); }
  std::string text() const { return yaml_text(show_members(members)); }

  std::optional<std::int64_t> seed;
  RunOptions run;
  TrainerOptions trainer;
  std::vector<Addition> callbacks;
  std::vector<Addition> loggers;
  std::vector<Binding> members;
};

class SaveConfig : public Callback {
 public:
  explicit SaveConfig(std::string text) : text_(std::move(text)) {}

  void on_train_start(Context& ctx) override {
    const bool has_folder = ctx.log_dir() != normal_path(ctx.options().default_root_dir);
    if (!ctx.is_global_zero() || !has_folder) return;
    const std::filesystem::path path = ctx.log_dir() / "config.yaml";
    std::string present;
    std::getline(std::ifstream(path), present, '\0');
    if (present == text_) return;
    set_aside(path);
    write_file(path, text_);
  }

 private:
  std::string text_;
};

void list_options(const Value& value, const std::string& name, std::string& text) {
  if (!value.is<Value::Dict>()) {
    text += concat("  --", name, '=', yaml_text(value));
    return;
  }
  for (const auto& [key, item] : value.as_dict()) {
    if (key.is<std::string>()) {
      list_options(item, name.empty() ? key.as_string() : concat(name, '.', key.as_string()), text);
    }
  }
}

std::string help_footer(const Config& config) {
  std::string text = "\nSETTINGS, with their defaults:\n";
  list_options(show_members(config.members), "", text);
  for (const auto& [section, kinds] :
       {std::pair("callbacks", callback_kinds()), std::pair("loggers", logger_kinds())}) {
    text += concat("\nAdd with --", section, ".NAME or --", section, ".NAME.OPTION=VALUE:\n");
    for (const Kind& one : kinds) text += concat("  ", one.name, '\n');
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
  for (const std::string& file : arguments.configs) {
    try {
      config.set(read_config(parse_path(file)));
    } catch (const Error& error) {
      throw Error("in the config ", std::quoted(file), ": ", error.what());
    }
  }
  for (const auto& [name, value] : arguments.settings) apply_flag(config, name, value);

  std::vector<Stage> commands = options.default_commands;
  if (!arguments.command.empty()) {
    commands = {static_cast<Stage>(find_name(arguments.command, {"fit", "validate", "test", "predict"}, ""))};
  }
  if (arguments.print_config) {
    std::cout << config.text();
    return {};
  }
  if (commands.empty()) throw Error("name a command: fit, validate, test or predict; --help says more");
  return commands;
}

void run_commands(Trainer& trainer, Config& config, const std::vector<Stage>& commands,
                  const Program& program, const cli::Options& options) {
  // The saved config must name the seed, also one that was left to chance.
  if (!config.seed) {
    config.seed =
        trainer.broadcast(static_cast<std::int64_t>(at::detail::getDefaultCPUGenerator().current_seed()));
  }
  seed_everything(static_cast<std::uint64_t>(*config.seed));
  trainer.add<SaveConfig>(config.text());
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
    Config config(program);
    const std::vector<Stage> commands = configure(config, argc, argv, options);
    if (commands.empty()) return 0;
    Trainer trainer(config.trainer);
    for (const auto* additions : {&config.callbacks, &config.loggers}) {
      for (const Addition& addition : *additions) addition.add(trainer);
    }
    status = 1;
    run_commands(trainer, config, commands, program, options);
    return 0;
  } catch (...) {
    report_once(std::current_exception());
    return status;
  }
}

}  // namespace fulmen::detail
