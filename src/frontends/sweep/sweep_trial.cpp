#include "frontends/sweep/sweep_trial.h"

#include "base/core/dicts.h"
#include "base/core/text.h"
#include "distributed/launch/children.h"
#include "distributed/launch/rerun.h"

namespace fulmen::detail {
namespace {

/// Pauses a trial at the end of its rung. The Trainer's limits stay those of the whole run, so that a
/// schedule does not depend on the rungs.
class SweepTrial final : public Callback {
 public:
  SweepTrial(Value settings, std::int64_t rung, bool counts_epochs)
      : settings_(std::move(settings)), rung_(rung), counts_epochs_(counts_epochs) {
    register_state("epochs", epochs_);
  }

  void on_train_start(Context& ctx) override {
    if (ctx.is_global_zero()) write_file(ctx.log_dir() / "trial.yaml", yaml_text(settings_));
    ctx.withdraw_stop();  // That of an earlier rung.
    pause_at(counts_epochs_ ? epochs_ : ctx.global_step(), ctx);
  }
  void on_step_end(Context& ctx) override {
    if (!counts_epochs_) pause_at(ctx.global_step(), ctx);
  }
  void on_train_epoch_end(Context& ctx) override {
    epochs_ = ctx.current_epoch() + 1;
    if (counts_epochs_) pause_at(epochs_, ctx);
  }

 private:
  void pause_at(std::int64_t done, Context& ctx) const {
    if (rung_ > 0 && done >= rung_) ctx.request_stop(pause_reason);
  }

  Value settings_;
  std::int64_t rung_;
  bool counts_epochs_;
  std::int64_t epochs_ = 0;
};

/// Keeps a trial from resuming another sweep's checkpoint. On a new disk, nothing else knows of that sweep.
class SameSweep final : public Callback {
 public:
  explicit SameSweep(SweepIdentity identity) : identity_(std::move(identity)) {}

  void on_save_checkpoint(Context& ctx) override { ctx.checkpoint()["sweep"] = to_value(identity_); }
  void on_load_checkpoint(Context& ctx) override {
    const Value& then = lookup(ctx.checkpoint(), "sweep");
    if (!then.is_none())
      expect_same_sweep(from_value<SweepIdentity>(then), identity_, ctx.options().default_root_dir);
  }

 private:
  SweepIdentity identity_;
};

/// Puts first a `ModelCheckpoint` that ranks by the sweep's monitor, and keeps a file to resume from.
void rank_checkpoints(const Monitor& monitor, Config& config) {
  const auto ranks_alike = [&](const Component& callback) {
    if (!callback.key.starts_with("ModelCheckpoint")) return false;
    const Value set = show_members(callback.options);
    return set.at("monitor") == show(monitor) && set.at("save_weights_only") == Value(false) &&
           set.at("save_top_k") != Value(0);
  };
  const auto own = std::ranges::find_if(config.callbacks, ranks_alike);
  const std::string key = own != config.callbacks.end() ? own->key : "ModelCheckpoint#sweep";
  Value options = Value::Dict{{"monitor", show(monitor)}, {"save_last", "true"}};
  if (own == config.callbacks.end()) options["filename"] = "best";
  config.set(Value::Dict{{"callbacks", Value::Dict{{key, options}}}});
  std::ranges::stable_partition(config.callbacks,
                                [&](const Component& callback) { return callback.key == key; });
}

/// Those of release 0.2, so that a trial that starts now can be compared with those that it ran.
void set_older_defaults(Config& config) {
  config.trainer.sync_batchnorm = false;
  const Value values = config.values();
  if (lookup(values, "model").find("derive_evaluation") != nullptr) {
    config.set(Value::Dict{{"model.derive_evaluation", "true"}, {"model.loss_weight", "samples"}});
  }
  const Value& scheduler = lookup(values, "scheduler");
  if (scheduler.find("warmup_epochs") == nullptr || scheduler.at("warmup_steps") == Value(0)) return;
  const Value& interval = scheduler.at("interval");
  if (interval == Value("step") || (interval.is_none() && scheduler.at("name") == Value("OneCycleLR")))
    return;
  config.set(Value::Dict{{"scheduler.warmup_epochs", plain_text(scheduler.at("warmup_steps"))},
                         {"scheduler.warmup_steps", "0"}});
}

std::string with_folder(std::string url, const std::string& name) {
  const std::size_t end = std::min(url.find('?'), url.size());
  return url.insert(end, (url[end - 1] == '/' ? "" : "/") + name);
}

}  // namespace

cli::Options as_trial(const SweepPlan& plan, const SweepFolder& folder, Config& config,
                      cli::Options options) {
  const auto [trial, rung, sweep_process] = plan.as_trial.value();
  if (!origin().place) die_with_parent(sweep_process, nullptr);
  const Value::Dict& settings = plan.trials().at(trial);
  config.set(settings);
  if (folder.has_older_defaults()) set_older_defaults(config);
  config.run.ckpt_path = "last";
  config.trainer.default_root_dir = folder.path();
  config.trainer.run_name = SweepPlan::name_of(trial);
  if (std::string& url = config.trainer.remote_dir; !url.empty()) url = with_folder(url, plan.name);
  rank_checkpoints(plan.monitor.value(), config);
  for (const Component& callback : config.callbacks) {  // Each trial gets a folder of its own there.
    const Value shared = lookup(show_members(callback.options), "dirpath");
    if (shared.is_none() || shared == "") continue;
    const std::filesystem::path own =
        std::filesystem::path(shared.as_string()) / plan.name / SweepPlan::name_of(trial);
    apply_options(callback.options, Value::Dict{{"dirpath", own.string()}}, "");
  }

  const bool counts_epochs = plan.halving && plan.halving->min_epochs;
  options.configure = [settings, length = rung, counts_epochs, own = options.configure,
                       identity = identity_of_trial(folder.identity(), trial)](Trainer& trainer) {
    trainer.add<SameSweep>(identity);
    trainer.add<SweepTrial>(settings, length, counts_epochs);
    if (own) own(trainer);
  };
  options.report = [folder, number = trial, length = rung,
                    name = plan.monitor->name()](const cli::Results& results) {
    const FitResult& fit = results.fit.value();
    if (fit.stop_reason == StopReason::interrupted)
      throw Error("the trial was stopped by SIGTERM or its like");
    if (!fit.best || std::isnan(fit.best->score)) {
      throw Error("the trial has no value of ", name, " by step ", fit.global_step,
                  "; log it, and let a validation come within the first rung and the config's limits");
    }
    if (!std::isfinite(fit.best->score))
      throw Error("the trial has no finite value of ", name,
                  "; look for a NaN in the validation data, or lower the learning rate");
    folder.record(number, length,
                  {.checkpoint = fit.best->path.lexically_proximate(folder.path()),
                   .paused = fit.stop_message == pause_reason,
                   .score = fit.best->score,
                   .step = fit.global_step,
                   .metrics = fit.metrics});
  };
  return options;
}

}  // namespace fulmen::detail
