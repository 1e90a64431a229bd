#include "frontends/config/config.h"

#include <regex>

#include <fulmen/core/messages.h>

#include "base/core/files.h"
#include "base/core/random.h"
#include "base/core/text.h"
#include "frontends/config/config_file.h"

namespace fulmen::detail {
namespace {

class SaveConfig : public Callback {
 public:
  SaveConfig(std::string text, bool data_is_random)
      : text_(std::move(text)), data_is_random_(data_is_random) {}

  void on_train_start(Context& ctx) override {
    if (data_is_random_ && ctx.global_step() > 0) {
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
  bool data_is_random_;
};

/// A run's folder is shared and uploaded, so it must not hold the password in a server's address.
Value without_credentials(Value config) {
  const Value loggers = config.at("loggers");
  for (const auto& [name, options] : loggers.as_dict()) {
    if (const Value* uri = options.find("tracking_uri")) {
      config["loggers"][name.as_string()]["tracking_uri"] =
          std::regex_replace(uri->as_string(), std::regex("://[^/]*@"), "://");
    }
  }
  return config;
}

}  // namespace

Config::Config(const std::vector<Binding>& sections)
    : members_{bind_option("seed", seed), bind_option("ckpt_path", run.ckpt_path), bind_trainer(trainer),
               bind_components("callbacks", callback_kinds(), callbacks),
               bind_components("loggers", logger_kinds(), loggers)} {
  members_.insert(members_.end() - 2, sections.begin(), sections.end());
}

void Config::read(const std::string& file) const {
  try {
    set(read_config(parse_path(file)));
  } catch (const Error& error) {
    throw Error("in the config ", std::quoted(file), ": ", error.what());
  }
}

Trainer Config::make_trainer() const {
  Trainer made(trainer);
  for (const auto* components : {&callbacks, &loggers}) {
    for (const Component& component : *components) component.add(made);
  }
  return made;
}

std::uint64_t Config::settle_seed(Trainer& made, bool draws_data) {
  const bool is_random = !seed;
  if (is_random) seed = made.broadcast(static_cast<std::int64_t>(global_seed()));
  made.add<SaveConfig>(yaml_text(without_credentials(values())), is_random && draws_data);
  return static_cast<std::uint64_t>(*seed);
}

}  // namespace fulmen::detail
