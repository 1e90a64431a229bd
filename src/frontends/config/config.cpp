#include "frontends/config/config.h"

#include <regex>

#include <fulmen/core/messages.h>

#include "base/core/files.h"
#include "base/core/random.h"
#include "base/core/text.h"
#include "frontends/config/config_file.h"
#include "train/checkpoint/run_choice.h"
#include "train/runs/manifest.h"

namespace fulmen::detail {
namespace {

/// Keeps the config with which the run was trained in its folder.
class SaveConfig : public Callback {
 public:
  SaveConfig(Value config, Value identity, bool has_seed, bool draws_data)
      : config_(std::move(config)),
        identity_(std::move(identity)),
        has_seed_(has_seed),
        draws_data_(draws_data) {}

  Value run_identity() const override { return identity_; }

  void on_save_checkpoint(Context& ctx) override { ctx.checkpoint()["config_seed"] = config_.at("seed"); }

  void on_load_checkpoint(Context& ctx) override {
    const Value* seed = ctx.checkpoint().find("config_seed");
    if (seed == nullptr || *seed == config_.at("seed")) return;
    if (draws_data_ && ctx.stage() != Stage::predict) {
      throw Error("its seed is ", *seed, ", and with ", config_.at("seed"),
                  " the program may split its data otherwise; give --seed=", *seed);
    }
    if (has_seed_ && ctx.stage() == Stage::fit) {
      throw Error("its seed is ", *seed, ", and a resume cannot change that to ", config_.at("seed"),
                  "; leave seed out, or start a new run");
    }
    config_["seed"] = *seed;
  }

  void on_train_start(Context& ctx) override {
    const bool has_folder = ctx.log_dir() != normal_path(ctx.options().default_root_dir);
    if (!ctx.is_global_zero() || !has_folder) return;
    // The file is to train the run again, from where it began.
    const std::filesystem::path& from = ctx.ckpt_path();
    if (from.empty() || is_last_or_best(from) ||
        !leads_out(normal_path(from).lexically_relative(ctx.log_dir())))
      config_["ckpt_path"] = "";
    const std::filesystem::path path = ctx.log_dir() / "config.yaml";
    const std::string text = yaml_text(config_);
    if (contents_of(path) == text) return;
    set_aside(path);
    write_file(path, text);
  }

 private:
  Value config_;
  Value identity_;
  bool has_seed_;
  bool draws_data_;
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

void Config::read(const std::string& file) {
  try {
    set(read_config(parse_path(file)));
  } catch (const Error& error) {
    throw Error("in the config ", std::quoted(file), ": ", error.what());
  }
  const std::filesystem::path folder = normal_path(parse_path(file)).parent_path();
  if (!Manifest::exists(folder)) return;
  run_of_file_ = folder;
  branched_from_ = run.ckpt_path;
  if (normal_path(trainer.default_root_dir) != folder.parent_path())
    trainer.default_root_dir = folder.parent_path();
  trainer.run_name = folder.filename();
}

void Config::leave_run_of_file() {
  const std::filesystem::path& from = run.ckpt_path;
  const bool resumes =
      is_last_or_best(from) || (!from.empty() && !run_of_file_.empty() &&
                                Manifest(run_of_file_).has(normal_path(from)) && from != branched_from_);
  if (!resumes && !run_of_file_.empty() &&
      normal_path(trainer.default_root_dir / trainer.run_name) == run_of_file_)
    trainer.run_name.clear();
}

void Config::forget_origin_of_run() {
  if (run.ckpt_path == branched_from_ && !is_last_or_best(run.ckpt_path)) run.ckpt_path.clear();
}

void Config::keep_from_writing() {
  callbacks.clear();
  loggers.clear();
  trainer.enable_checkpointing = trainer.enable_model_summary = trainer.enable_progress_bar = trainer.logger =
      false;
  trainer.limit_predict_batches = batches(0);
}

Trainer Config::make_trainer() const {
  Trainer made(trainer);
  for (const auto* components : {&callbacks, &loggers}) {
    for (const Component& component : *components) add_plugin(made, component.make());
  }
  return made;
}

std::uint64_t Config::settle_seed(Trainer& made, const std::vector<std::string>& own_sections,
                                  std::optional<Stage> draws_data_for) {
  Value identity;
  for (const std::string& section : own_sections) identity["config"][section] = lookup(values(), section);
  const bool is_given = seed.has_value();
  if (!is_given && draws_data_for && made.is_global_zero()) {
    const bool fits = draws_data_for == Stage::fit;
    RunRequest request{.from = run, .wanted = {}, .needs_folder = fits};
    if (!fits && run.ckpt_path.empty()) request.from.ckpt_path = "best";
    add_facts(request.wanted.identity, "", identity);
    if (!fits) request.wanted.same_model.emplace();
    seed = stored_seed(made.options(), request);
  }
  if (!is_given) seed = made.broadcast(seed.value_or(static_cast<std::int64_t>(global_seed())));
  made.add<SaveConfig>(without_credentials(values()), identity, is_given, draws_data_for.has_value());
  return static_cast<std::uint64_t>(seed.value_or(0));
}

}  // namespace fulmen::detail
