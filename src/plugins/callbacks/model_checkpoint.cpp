#include <algorithm>
#include <cmath>
#include <limits>

#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/core/messages.h>

#include "base/core/files.h"
#include "base/core/random.h"
#include "plugins/callbacks/file_name.h"
#include "plugins/callbacks/lightning_keys.h"
#include "plugins/callbacks/retention.h"

namespace fulmen {
namespace {

namespace fs = std::filesystem;
using detail::concat;

constexpr std::chrono::minutes stepper_save_interval{10};

/// Metrics that are there must not be noted as due: a stop may have cut the epoch short, and a resume goes on
/// from before they were logged.
bool lacks_any(Context& ctx, const std::vector<std::string>& metrics) {
  return std::ranges::any_of(metrics, [&](const std::string& name) { return !ctx.measurement(name); });
}

}  // namespace

ModelCheckpoint::ModelCheckpoint(Options options) : options_(std::move(options)) {
  const detail::OptionCheck check("ModelCheckpoint");
  check.at_least(0, "every_n_epochs", options_.every_n_epochs);
  check.at_least(0, "every_n_train_steps", options_.every_n_train_steps);
  check.at_least(-1, "save_top_k", options_.save_top_k);
  check.that(options_.monitor || options_.save_top_k <= 1, "save_top_k", options_.save_top_k,
             "-1, 0 or 1 unless there is a monitor to rank the files");
  if (options_.train_time_interval) {
    check.above_zero("train_time_interval", options_.train_time_interval->count());
  }
  const std::array triggers = {options_.every_n_epochs.value_or(0) > 0,
                               options_.every_n_train_steps.value_or(0) > 0,
                               options_.train_time_interval.has_value()};
  if (std::ranges::count(triggers, true) > 1) {
    throw Error(
        "ModelCheckpoint: set only one of every_n_epochs, every_n_train_steps and train_time_interval; add a "
        "callback for each");
  }
  needed_metrics_ = detail::FileNameTemplate(options_.filename).metrics();
  if (options_.monitor) needed_metrics_.insert(needed_metrics_.begin(), options_.monitor->name());
}

detail::Retention ModelCheckpoint::retention() const {
  detail::Retention rule{
      .monitor = options_.monitor, .keeps_latest = !options_.monitor, .top_k = options_.save_top_k};
  if (const std::string& name = state_.ranked_by; !name.empty())
    rule.monitor = state_.maximizes ? maximize(name) : minimize(name);
  return rule;
}

std::string ModelCheckpoint::owner() const {
  return concat(std::hex,
                detail::hash_of(concat(state_key(), options_.filename, options_.dirpath.filename())));
}

std::optional<CheckpointInfo> ModelCheckpoint::best_checkpoint() const {
  const CheckpointInfo& last = state_.last;
  if (kept_.empty()) return last.path.empty() ? std::nullopt : std::optional(last);
  const CheckpointInfo& best = retention().best_of(kept_);
  // Without save_last, there is such a file only while it is newer than the others.
  const bool last_is_newer = !last.path.empty() && (last.step > best.step || !options_.save_last);
  return std::isnan(best.score) && last_is_newer ? last : best;
}

fs::path ModelCheckpoint::best_model_path() const {
  return kept_.empty() ? fs::path() : retention().best_of(kept_).path;
}

std::optional<double> ModelCheckpoint::best_model_score() const {
  return !kept_.empty() && options_.monitor ? std::optional(retention().best_of(kept_).score) : std::nullopt;
}

std::map<fs::path, double> ModelCheckpoint::best_k_models() const {
  std::map<fs::path, double> scores;
  for (const CheckpointInfo& file : kept_) {
    if (options_.monitor) scores[file.path] = file.score;
  }
  return scores;
}

std::string ModelCheckpoint::state_key() const {
  const auto interval = options_.train_time_interval;
  return concat("ModelCheckpoint{", detail::monitor_key(options_.monitor),
                ", 'every_n_train_steps': ", options_.every_n_train_steps.value_or(0),
                ", 'every_n_epochs': ", every_n_epochs(),
                ", 'train_time_interval': ", interval ? concat(interval->count()) : "None", '}');
}

Value ModelCheckpoint::save_state() const {
  const auto best = kept_.empty() ? std::nullopt : std::optional(retention().best_of(kept_));
  // A list of all files in every file would grow with the square. A resume finds the rest in the run's index.
  const bool brief = fitting_ && options_.save_top_k < 0 && best;
  const std::vector<CheckpointInfo> kept = brief ? std::vector{*best} : kept_;
  Value saved = to_value(state_);
  saved["dirpath"] = to_value(folder_);
  saved["last_model_path"] = to_value(last_model_path());
  saved["kept"] = to_value(kept);
  saved["monitor"] = options_.monitor ? Value(options_.monitor->name()) : Value();
  saved["best_model_path"] = to_value(best_model_path());
  saved["best_model_score"] = best && options_.monitor ? detail::score_tensor(best->score) : at::Tensor();
  Value::Dict scores;
  for (const CheckpointInfo& file : kept) {
    if (options_.monitor) scores.emplace_back(file.path.string(), detail::score_tensor(file.score));
  }
  saved["best_k_models"] = scores;
  if (options_.monitor && !kept.empty()) {
    const CheckpointInfo& worst = retention().worst_of(kept);
    saved["kth_best_model_path"] = to_value(worst.path);
    saved["kth_value"] = detail::score_tensor(worst.score);
  }
  return saved;
}

void ModelCheckpoint::load_state(const Value& state) {
  from_value(state, state_);
  if (const Value* last = state.find("last_model_path")) from_value(*last, state_.last.path);
  kept_.clear();
  if (const Value* kept = state.find("kept")) {
    from_value(*kept, kept_);
    return;
  }
  for (const auto& [path, score] : state.at("best_k_models").as_dict()) {  // Lightning has only these.
    kept_.push_back({.path = path.as_string(), .score = score.as_double()});
  }
}

void ModelCheckpoint::setup(Context& ctx) {
  if (ctx.stage() != Stage::fit) return;
  folder_ = ctx.broadcast(
      detail::normal_path(options_.dirpath.empty() ? ctx.log_dir() / "checkpoints" : options_.dirpath));
  state_ = {};
  kept_.clear();
  fitting_ = true;
  if (ctx.is_global_zero() && saves_anything()) {
    detail::expect_writable(folder_);
    detail::AtomicFile::remove_abandoned(folder_, ".ckpt");
  }
}

void ModelCheckpoint::teardown(Context& /*ctx*/) {
  fitting_ = false;
}

void ModelCheckpoint::on_load_checkpoint(Context& ctx) {
  detail::keep_state_of_fit(ctx, state_key());
}

void ModelCheckpoint::on_train_start(Context& ctx) {
  const std::optional<Monitor> others =
      options_.monitor || every_n_epochs() != 1 ? std::nullopt : ctx.score_monitor();
  state_.ranked_by = others ? others->name() : "";
  state_.maximizes = others && others->maximizes();
  if (ctx.has_new_validation()) kept_.clear();
  if (ctx.is_global_zero()) recall_files(ctx.saved_files());
  state_ = ctx.broadcast(state_);
  kept_ = ctx.broadcast(kept_);
}

// The run's list is newer than the checkpoint. But only the checkpoint knows of files that another run has
// saved, or this one with other options.
void ModelCheckpoint::recall_files(const std::vector<SavedFile>& listed) {
  const auto locate = [&](CheckpointInfo& known) {
    for (const auto& [file, its_owner, weights_only] : listed) {
      const bool has_moved =
          file.path.filename() == known.path.filename() && (its_owner.empty() || !fs::exists(known.path));
      if (file.path != known.path && !has_moved) continue;
      known.path = file.path;
      return !its_owner.starts_with(owner()) &&
             (file.step == known.step || std::min(file.step, known.step) == 0);
    }
    return fs::is_regular_file(known.path);
  };
  std::erase_if(kept_, [&](CheckpointInfo& known) { return !locate(known); });
  if (!locate(state_.last)) state_.last = {};
  for (const SavedFile& file : listed) {
    if (file.owner == owner()) {  // A branch has its own copy of the best file.
      std::erase_if(kept_, [&](const CheckpointInfo& known) {
        return known.step == file.info.step && known.path.filename() == file.info.path.filename();
      });
      kept_.push_back(file.info);
    }
    if (file.owner.starts_with(owner() + '/')) state_.last = file.info;
  }
  for (CheckpointInfo& file : kept_) {  // The run may have been ranked by another metric before.
    if (!options_.monitor)
      file.score = file.metrics.contains(state_.ranked_by) ? file.metrics.at(state_.ranked_by) : NAN;
  }
  std::ranges::stable_sort(kept_, {}, &CheckpointInfo::step);
}

bool ModelCheckpoint::has_step_trigger() const {
  return options_.every_n_train_steps.value_or(0) > 0 || options_.train_time_interval;
}

std::int64_t ModelCheckpoint::every_n_epochs() const {
  return options_.every_n_epochs.value_or(options_.every_n_train_steps || options_.train_time_interval ? 0
                                                                                                       : 1);
}

bool ModelCheckpoint::saves_at_epoch_end(const Context& ctx) const {
  return options_.save_on_train_epoch_end.value_or(ctx.validates_once_per_epoch());
}

bool ModelCheckpoint::has_passed(std::chrono::duration<double> interval, const Context& ctx) {
  if (ctx.elapsed().count() - state_.saved_seconds < interval.count()) return false;
  state_.saved_seconds = ctx.elapsed().count();
  return true;
}

void ModelCheckpoint::on_step_end(Context& ctx) {
  const std::int64_t every = options_.every_n_train_steps.value_or(0);
  const auto interval = options_.train_time_interval;
  const bool triggered =
      (every > 0 && ctx.global_step() % every == 0) || (interval && has_passed(*interval, ctx));
  if (triggered) state_.save_due = true;
  save_if_due(ctx);
  if (triggered) save_last_if_wanted(ctx);
  if (ctx.is_stepper() && every_n_epochs() > 0 && saves_anything() &&
      has_passed(stepper_save_interval, ctx) && ctx.num_checkpoint_callbacks() == 1)
    save_last(ctx);
}

void ModelCheckpoint::on_validation_end(Context& ctx) {
  if (ctx.stage() != Stage::fit || ctx.sanity_checking()) return;
  if (ctx.current_epoch() > 0 && lacks_any(ctx, needed_metrics_)) state_.metrics_due = true;
  if (!saves_at_epoch_end(ctx)) save_for_epoch(ctx);
  save_if_due(ctx);
}

void ModelCheckpoint::on_train_epoch_end(Context& ctx) {
  if (ctx.validates_once_per_epoch() && lacks_any(ctx, needed_metrics_)) state_.metrics_due = true;
  if (saves_at_epoch_end(ctx)) save_for_epoch(ctx);
  save_if_due(ctx);
}

void ModelCheckpoint::on_train_end(Context& ctx) {
  if (ctx.stop_reason() == StopReason::interrupted) return;
  const bool saved_at_epoch_end = every_n_epochs() > 0 && saves_at_epoch_end(ctx);
  if (options_.save_last &&
      (state_.last.step != ctx.global_step() || state_.last.path.empty() || !saved_at_epoch_end))
    save_last(ctx);
}

void ModelCheckpoint::on_fit_end(Context& ctx) {
  if (ctx.stop_reason() == StopReason::interrupted || ctx.global_step() == 0 || !saves_anything()) return;
  if (every_n_epochs() == 1 && !ctx.is_saved(options_.save_weights_only) && !kept_.empty() &&
      retention().is_better(present(ctx).score, retention().best_of(kept_).score))
    save_if_good(ctx);
  const bool is_outdated = !state_.last.path.empty() && state_.last.step != ctx.global_step();
  if (!ctx.is_saved(options_.save_weights_only) || is_outdated) save_last(ctx);
  if (options_.save_top_k == 0 || !kept_.empty() || (!options_.monitor && !state_.save_due)) return;
  if (const std::optional<std::string> missing = missing_metric(ctx)) {
    rank_zero_warn(concat("ModelCheckpoint has saved only the last weights, as training ended before ",
                          std::quoted(*missing), " was logged"));
  }
}

void ModelCheckpoint::save_for_epoch(Context& ctx) {
  if (has_step_trigger()) return;
  if (every_n_epochs() > 0 && (ctx.current_epoch() + 1) % every_n_epochs() == 0) state_.save_due = true;
  save_if_due(ctx);
  save_last_if_wanted(ctx);
}

std::optional<std::string> ModelCheckpoint::missing_metric(Context& ctx) const {
  for (const std::string& name : needed_metrics_) {
    if (ctx.measurement(name)) continue;
    // The first steps may come before the end of the epoch that logs what is wanted.
    const bool early = !state_.metrics_due && (has_step_trigger() || ctx.stop_reason());
    if (!early && !ctx.awaits_validation_for(name)) ctx.callback_metrics().at(name, "ModelCheckpoint");
    return name;
  }
  return std::nullopt;
}

void ModelCheckpoint::save_if_due(Context& ctx) {
  if (!state_.save_due || options_.save_top_k == 0 || missing_metric(ctx)) return;
  if (options_.monitor && !ctx.measurement(options_.monitor->name())->current) return;
  if (needed_metrics_.size() > (options_.monitor ? 1U : 0U)) {  // The name has some.
    const Metrics current = ctx.current_metrics();
    if (!std::ranges::all_of(needed_metrics_,
                             [&](const std::string& name) { return current.contains(name); }))
      return;
  }
  state_.save_due = false;
  if (state_.saved_step != ctx.global_step()) save_if_good(ctx);
}

CheckpointInfo ModelCheckpoint::present(Context& ctx) const {
  CheckpointInfo file{.epoch = ctx.current_epoch(), .score = NAN, .step = ctx.global_step()};
  const std::optional<Monitor> monitor = retention().monitor;
  const Measurement score =
      monitor ? ctx.measurement(monitor->name()).value_or(Measurement()) : Measurement();
  if (monitor && score.current)
    file.score = std::isnan(score.value) && options_.monitor ? monitor->worst() : score.value;
  for (const auto& [name, value] : ctx.current_metrics()) {
    if (!monitor || name != monitor->name() || score.current) file.metrics[name] = value;
  }
  return file;
}

void ModelCheckpoint::save(Context& ctx, const std::string& name, const std::string& role,
                           std::vector<fs::path> replaces, CheckpointInfo& file) const {
  file.path = ctx.save_checkpoint(
      folder_ / name, {.info = file,
                       .overwrite = !options_.enable_version_counter,
                       .owner = owner() + role,
                       .replaces = std::move(replaces),
                       .timing = options_.background ? SaveTiming::background : SaveTiming::after_hook,
                       .weights_only = options_.save_weights_only});
}

void ModelCheckpoint::save_if_good(Context& ctx) {
  CheckpointInfo fresh = present(ctx);
  auto replaced = retention().decide(kept_, fresh);
  if (!replaced) return;
  if (!options_.save_last && !state_.last.path.empty())
    replaced->push_back(std::exchange(state_.last, {}).path);
  const detail::FileNameTemplate name(options_.filename);
  save(ctx, name.fill(fresh.epoch, fresh.step, fresh.metrics, options_.auto_insert_metric_name), "",
       *replaced, fresh);
  // Files that nothing ranks and nothing deletes need not be remembered.
  std::erase_if(kept_, [&](const CheckpointInfo& file) {
    return file.path.native() == fresh.path.native() || std::ranges::count(*replaced, file.path) > 0 ||
           (std::isnan(file.score) && file.step < fresh.step);
  });
  state_.saved_step = fresh.step;
  kept_.insert(std::ranges::upper_bound(kept_, fresh.step, {}, &CheckpointInfo::step), std::move(fresh));
}

// A file that only waits for the metrics in its name must not leave the run without a checkpoint.
void ModelCheckpoint::save_last_if_wanted(Context& ctx) {
  if (options_.save_last || (state_.save_due && !options_.monitor && options_.save_top_k != 0))
    save_last(ctx);
}

void ModelCheckpoint::save_last(Context& ctx) {
  CheckpointInfo fresh = present(ctx);
  save(ctx, "last.ckpt", options_.save_last ? "/last" : "/end", {state_.last.path}, fresh);
  state_.last = std::move(fresh);
}

}  // namespace fulmen
