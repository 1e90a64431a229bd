#include <iostream>

#include <ATen/CPUGeneratorImpl.h>

#include <fulmen/cli/cli.h>

#include "cli/arguments.h"
#include "cli/config_file.h"
#include "cli/sections.h"
#include "core/files.h"
#include "core/text.h"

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
                bind_components("callbacks", callback_kinds(), callbacks),
                bind_components("loggers", logger_kinds(), loggers)} {
    members.insert(members.end() - 2, program.more_sections.begin(), program.more_sections.end());
  }

  void set(const Value& given) const { apply_options(members, parse_map(given), ""); }
  std::string text() const { return yaml_text(show_members(members)); }

  std::optional<std::int64_t> seed;
  RunOptions run;
  TrainerOptions trainer;
  std::vector<Component> callbacks;
  std::vector<Component> loggers;
  std::vector<Binding> members;
};

class SaveConfig : public Callback {
 public:
  SaveConfig(std::string text, bool seed_is_random)
      : text_(std::move(text)), seed_is_random_(seed_is_random) {}

  void on_train_start(Context& ctx) override {
    if (seed_is_random_ && ctx.global_step() > 0) {
      rank_zero_warn(
          "this resume has no --seed, so data that the program draws at random differs from before; set one, "
          "or pass the run's config.yaml");
    }
    const bool has_folder = ctx.log_dir() != normal_path(ctx.options().default_root_dir);
    if (!ctx.is_global_zero() || !has_folder) return;
    const std::filesystem::path path = ctx.log_dir() / "config.yaml";
    if (contents_of(path) == text_) return;
    set_aside(path);
    write_file(path, text_);
  }

 private:
  std::string text_;
  bool seed_is_random_;
};

std::string help_footer(const Config& config) {
  std::string text = "\nSETTINGS, with their defaults:\n";
  for (const auto& [name, value] : flatten(show_members(config.members))) {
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
  const std::string text = config.text();  // A section whose options depend on each other checks them here.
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
  // The saved config must name the seed, also one that was left to chance.
  const bool seed_is_random = !config.seed;
  if (!config.seed) {
    config.seed =
        trainer.broadcast(static_cast<std::int64_t>(at::detail::getDefaultCPUGenerator().current_seed()));
  }
  const auto seed = static_cast<std::uint64_t>(*config.seed);
  trainer.options().strategy == Strategy::ddp_spawn ? seed_cpu(seed) : seed_everything(seed);
  trainer.add<SaveConfig>(config.text(), seed_is_random);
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
    for (const auto* components : {&config.callbacks, &config.loggers}) {
      for (const Component& component : *components) component.add(trainer);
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
