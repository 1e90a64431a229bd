#include "frontends/cli/arguments.h"

#include <filesystem>
#include <iomanip>

#include <CLI/CLI.hpp>

#include <fulmen/core/error.h>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

struct Help final : CLI::Formatter {
  std::string make_usage(const CLI::App* /*app*/, std::string program) const override {
    return "Usage: " + program +
           " [fit | validate | test | predict | sweep FILE] [--config FILE]... [--NAME=VALUE]...\n";
  }
};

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

}  // namespace

Arguments parse_arguments(int argc, const char* const* argv, const std::string& description,
                          const std::string& footer) {
  Arguments arguments;
  const std::string program = argc > 0 ? std::filesystem::path(argv[0]).filename() : "program";
  CLI::App app(description, program);
  app.formatter(std::make_shared<Help>());
  app.allow_extras();  // The names are known only to the config, which can also say which was meant.
  app.add_option("-c,--config", arguments.configs, "A YAML file. Later files and flags win.")
      ->type_name("FILE")
      ->allow_extra_args(false);
  app.add_flag("--print_config,--print-config", arguments.print_config, "Print the resolved config and exit");
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    arguments.help = app.help() + footer;
    return arguments;
  } catch (const CLI::ParseError& error) {
    throw Error(error.what());
  }

  const std::vector<std::string> rest = app.remaining();
  const auto is_command = [](const std::string& word) {
    return word == "fit" || word == "validate" || word == "test" || word == "predict" || word == "sweep";
  };
  for (auto word = rest.begin(); word != rest.end(); ++word) {
    if (!word->starts_with('-') && arguments.command == "sweep" && arguments.sweep_file.empty()) {
      arguments.sweep_file = *word;
      continue;
    }
    if (!word->starts_with("--")) {
      if (word->starts_with('-') || !arguments.command.empty()) {
        throw Error("cannot place ", std::quoted(*word), "; options look like --trainer.max_epochs=5");
      }
      arguments.command = lower_case(*word) == "sweep" ? "sweep" : *word;
      continue;
    }
    const std::size_t equals = word->find('=');
    const std::string name = word->substr(2, equals - 2);
    const auto next = std::next(word);
    if (equals != std::string::npos) {
      arguments.settings.emplace_back(name, word->substr(equals + 1));
    } else if (next == rest.end() || next->starts_with("--") ||
               (arguments.command.empty() && is_command(*next))) {
      arguments.settings.emplace_back(name, "");
    } else {
      arguments.settings.emplace_back(name, *++word);
    }
  }
  return arguments;
}

Value::Dict apply_arguments(Config& config, const Arguments& arguments) {
  for (const std::string& file : arguments.configs) config.read(file);
  if (!arguments.command.empty() && lower_case(arguments.command) != "fit" && arguments.command != "sweep")
    config.forget_origin_of_run();
  Value::Dict for_sweep;
  for (const auto& [name, value] : arguments.settings) {
    if (constexpr std::string_view own = "sweep."; arguments.command == "sweep" && name.starts_with(own)) {
      for_sweep.emplace_back(name.substr(own.size()), value.empty() ? "true" : value);
    } else {
      apply_flag(config, name, value);
    }
  }
  config.values();
  return for_sweep;
}

}  // namespace fulmen::detail
