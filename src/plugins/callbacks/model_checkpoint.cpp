#include <algorithm>
#include <cmath>
#include <limits>

#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/core/messages.h>

#include "base/core/files.h"
#include "base/core/random.h"
#include "plugins/callbacks/file_name.h"
#include "plugins/callbacks/file_note.h"
#include "plugins/callbacks/lightning_keys.h"

namespace fulmen {
namespace {

namespace fs = std::filesystem;
using detail::concat;

/// Of files with equal scores, the oldest.
auto worst_of(const std::vector<CheckpointInfo>& kept, const Monitor& monitor) {
  return std::ranges::max_element(
      kept, [&](double a, double b) { return monitor.better(a, b); }, &CheckpointInfo::score);
}

/// Tells a callback's files in the run's index from those of others.
std::string owner_of_files(const ModelCheckpoint& callback, const ModelCheckpointOptions& options) {
  return concat(std::hex,
                detail::hash_of(concat(callback.state_key(), options.filename, options.dirpath.filename())));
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

std::optional<CheckpointInfo> ModelCheckpoint::best_checkpoint() const {
  if (kept_.empty()) return std::nullopt;
  if (!options_.monitor) return kept_.back();
  const Monitor& monitor = *options_.monitor;
  return *std::ranges::min_element(
      kept_, [&](double a, double b) { return monitor.better(a, b); }, &CheckpointInfo::score);
}

fs::path ModelCheckpoint::best_model_path() const {
  return best_checkpoint().value_or(CheckpointInfo()).path;
}

std::optional<double> ModelCheckpoint::best_model_score() const {
  const std::optional<CheckpointInfo> best = best_checkpoint();
  return best && options_.monitor ? std::optional(best->score) : std::nullopt;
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
  const std::optional<CheckpointInfo> best = best_checkpoint();
  // A list of all files in every file would grow with the square. A resume finds the rest in the run's index.
  const bool brief = fitting_ && options_.save_top_k < 0 && best;
  const std::vector<CheckpointInfo> kept = brief ? std::vector{*best} : kept_;
  Value saved = to_value(state_);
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
    const auto worst = worst_of(kept, *options_.monitor);
    saved["kth_best_model_path"] = to_value(worst->path);
    saved["kth_value"] = detail::score_tensor(worst->score);
  }
  return saved;
}

void ModelCheckpoint::load_state(const Value& state) {
  from_value(state, state_);
  kept_.clear();
  if (const Value* kept = state.find("kept")) {
    from_value(*kept, kept_);
    return;
  }
  state_.run_dir.clear();
  for (const auto& [path, score] : state.at("best_k_models").as_dict()) {  // Lightning has only these.
    kept_.push_back({.path = path.as_string(), .score = score.as_double()});
  }
}

void ModelCheckpoint::setup(Context& ctx) {
  if (ctx.stage() != Stage::fit) return;
  folder_ = ctx.broadcast(
      detail::normal_path(options_.dirpath.empty() ? ctx.log_dir() / "checkpoints" : options_.dirpath));
  state_ = {.dirpath = folder_, .run_dir = ctx.log_dir()};
  kept_.clear();
  deleted_late_.clear();
  saved_files_ = Value::List();
  fitting_ = true;
  if (ctx.is_global_zero() && (options_.save_top_k != 0 || options_.save_last)) {
    detail::expect_writable(folder_);
    detail::AtomicFile::remove_abandoned(folder_, ".ckpt");
  }
}

void ModelCheckpoint::teardown(Context& /*ctx*/) {
  fitting_ = false;
}

void ModelCheckpoint::on_save_checkpoint(Context& ctx) {
  for (const auto& [path, note] : std::exchange(notes_, {})) ctx.checkpoint()["fulmen"]["notes"][path] = note;
}

void ModelCheckpoint::on_load_checkpoint(Context& ctx) {
  detail::keep_state_of_fit(ctx, state_key());
  const Value* own = ctx.checkpoint().find("fulmen");
  if (const Value* files = own != nullptr ? own->find("saved_files") : nullptr) saved_files_ = *files;
}

// After a resume, brings the state in line with what the disk holds.
void ModelCheckpoint::on_train_start(Context& ctx) {
  if (ctx.is_global_zero()) {
    follow_moved_files(ctx);
    recall_saved_files(ctx);
    if (state_.last_model_path.parent_path() != folder_ || state_.last_model_path.extension() != ".ckpt") {
      state_.last_model_path.clear();
    }
    const bool all_there =
        std::erase_if(kept_, [](const CheckpointInfo& file) { return !fs::exists(file.path); }) == 0;
    for (const fs::path& old : std::exchange(state_.replaced, {})) {
      if (all_there && may_delete(ctx, old) && std::ranges::count(kept_, old, &CheckpointInfo::path) == 0) {
        if (fs::remove(old)) deleted_late_.push_back(old);
      }
    }
  }
  state_ = ctx.broadcast(state_);
  kept_ = ctx.broadcast(kept_);
}

void ModelCheckpoint::follow_moved_files(const Context& ctx) {
  const fs::path old_folder = std::exchange(state_.dirpath, folder_);
  const fs::path old_run = std::exchange(state_.run_dir, ctx.log_dir());
  // Where the run that wrote the state would be, had it moved along with its files.
  const fs::path carried = detail::normal_path(folder_ / old_run.lexically_relative(old_folder));
  const bool same_run = carried == ctx.log_dir();
  const auto follow = [&](fs::path& file) {
    const fs::path here = folder_ / file.filename();
    if (fs::is_regular_file(here) && (same_run || !fs::exists(file))) file = here;
  };
  follow(state_.last_model_path);
  for (CheckpointInfo& file : kept_) follow(file.path);
  for (fs::path& file : state_.inherited) follow(file);
  for (fs::path& file : state_.replaced) follow(file);

  const bool branched = !same_run && old_run != ctx.log_dir() && (fs::exists(carried) || fs::exists(old_run));
  if (!branched || options_.dirpath.empty()) return;
  for (const CheckpointInfo& file : kept_) state_.inherited.push_back(file.path);
  state_.last_model_path.clear();
  state_.replaced.clear();
}

// A file of weights may be newer than the checkpoint that the run resumes from.
void ModelCheckpoint::recall_saved_files(const Context& ctx) {
  const std::string owner = owner_of_files(*this, options_);
  std::map<fs::path, CheckpointInfo> files;
  for (const CheckpointInfo& file : kept_) files[file.path] = file;
  for (const Value& entry : saved_files_.as_list()) {
    const std::int64_t step = entry.at("step").as_int();
    const bool newer = options_.save_weights_only && step >= ctx.global_step();
    const fs::path path = entry.at("path").as_string();
    const std::string& note = entry.at("note").as_string();
    if (newer && note == owner && state_.inherited.empty()) state_.last_model_path = path;
    std::optional<CheckpointInfo> file = detail::read_file_note(owner, note);
    const bool counts = newer || (options_.save_top_k < 0 && step <= ctx.global_step());
    if (!file || !counts) continue;
    file->path = path;
    file->step = step;
    files[path] = std::move(*file);
  }
  saved_files_ = Value::List();
  kept_.clear();
  for (auto& [path, file] : files) kept_.push_back(std::move(file));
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

void ModelCheckpoint::on_step_end(Context& ctx) {
  const std::int64_t every = options_.every_n_train_steps.value_or(0);
  const auto interval = options_.train_time_interval;
  const bool triggered = (every > 0 && ctx.global_step() % every == 0) ||
                         (interval && ctx.elapsed().count() - state_.saved_seconds >= interval->count());
  if (triggered) {
    state_.saved_seconds = ctx.elapsed().count();
    state_.save_due = true;
  }
  save_if_due(ctx);
  if (triggered) save_last(ctx);
}

void ModelCheckpoint::on_validation_end(Context& ctx) {
  if (ctx.stage() != Stage::fit || ctx.sanity_checking()) return;
  state_.metrics_due = state_.metrics_due || ctx.current_epoch() > 0;
  if (!saves_at_epoch_end(ctx)) save_for_epoch(ctx);
  if (has_step_trigger() || !ctx.validates_once_per_epoch()) save_if_due(ctx);
}

void ModelCheckpoint::on_train_epoch_end(Context& ctx) {
  state_.metrics_due = state_.metrics_due || ctx.validates_once_per_epoch();
  if (saves_at_epoch_end(ctx)) save_for_epoch(ctx);
  save_if_due(ctx);
}

void ModelCheckpoint::on_train_end(Context& ctx) {
  if (ctx.stop_reason() == StopReason::interrupted) return;
  const bool saved_at_epoch_end = every_n_epochs() > 0 && saves_at_epoch_end(ctx);
  if (state_.last_step != ctx.global_step() || !saved_at_epoch_end) save_last(ctx);
  if (options_.save_top_k == 0 || ctx.global_step() == 0 || !kept_.empty()) return;
  if (!options_.monitor && !state_.save_due) return;
  if (const std::optional<std::string> missing = missing_metric(ctx); missing || state_.save_due) {
    rank_zero_warn(concat("ModelCheckpoint has saved nothing", options_.save_last ? " but last.ckpt" : "",
                          ", as training ended before ",
                          std::quoted(missing ? *missing : needed_metrics_.front()),
                          missing ? " was logged" : " was measured again"));
  }
}

void ModelCheckpoint::save_for_epoch(Context& ctx) {
  if (has_step_trigger()) return;
  if (every_n_epochs() > 0 && (ctx.current_epoch() + 1) % every_n_epochs() == 0) state_.save_due = true;
  save_if_due(ctx);
  save_last(ctx);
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
  state_.save_due = false;
  if (state_.saved_step != ctx.global_step()) save_if_good(ctx);
}

bool ModelCheckpoint::may_delete(const Context& ctx, const fs::path& file) const {
  std::error_code ignored;
  return file.parent_path() == folder_ && file.extension() == ".ckpt" &&
         std::ranges::count(state_.inherited, file) == 0 && !fs::equivalent(file, ctx.ckpt_path(), ignored);
}

void ModelCheckpoint::save_if_good(Context& ctx) {
  CheckpointInfo fresh{.epoch = ctx.current_epoch(),
                       .metrics = ctx.callback_metrics(),
                       .score = std::numeric_limits<double>::quiet_NaN(),
                       .step = ctx.global_step()};
  const std::optional<Monitor>& monitor = options_.monitor;
  if (monitor) {
    fresh.score = fresh.metrics.at(monitor->name(), "ModelCheckpoint");
    if (std::isnan(fresh.score)) fresh.score = monitor->worst();
  }
  const std::string name =
      detail::FileNameTemplate(options_.filename)
          .fill(fresh.epoch, fresh.step, fresh.metrics, options_.auto_insert_metric_name);

  // After a resume, there may be a file of this step already, which then is the one to beat or to replace.
  const auto redone = std::ranges::find(kept_, fresh.step, &CheckpointInfo::step);
  const auto is_full = [&] { return options_.save_top_k > 0 && std::ssize(kept_) >= options_.save_top_k; };
  if (monitor && (redone != kept_.end()
                      ? monitor->better(redone->score, fresh.score)
                      : is_full() && !monitor->better(fresh.score, worst_of(kept_, *monitor)->score))) {
    return;
  }
  state_.replaced.clear();
  const auto drop = [&](std::vector<CheckpointInfo>::const_iterator leaving) {
    if (may_delete(ctx, leaving->path)) state_.replaced.push_back(leaving->path);
    kept_.erase(leaving);
  };
  if (redone != kept_.end()) drop(redone);
  while (is_full()) drop(monitor ? worst_of(kept_, *monitor) : kept_.cbegin());
  std::vector<fs::path> replaces = std::exchange(deleted_late_, {});
  replaces.insert(replaces.end(), state_.replaced.begin(), state_.replaced.end());
  fresh.path = ctx.save_checkpoint(
      folder_ / name, {.overwrite = !options_.enable_version_counter,
                       .replaces = std::move(replaces),
                       .timing = options_.background ? SaveTiming::background : SaveTiming::after_hook,
                       .weights_only = options_.save_weights_only});
  // Files that nothing ranks and nothing deletes need not be remembered.
  std::erase_if(kept_, [&](const CheckpointInfo& file) {
    return file.path.native() == fresh.path.native() || (!monitor && file.step < fresh.step);
  });
  notes_[fresh.path] = detail::file_note(owner_of_files(*this, options_), fresh);
  state_.saved_step = fresh.step;
  kept_.insert(std::ranges::upper_bound(kept_, fresh.step, {}, &CheckpointInfo::step), std::move(fresh));
}

void ModelCheckpoint::save_last(Context& ctx) {
  if (!options_.save_last) return;
  const bool ours = !state_.last_model_path.empty();
  state_.last_step = ctx.global_step();
  state_.last_model_path =
      ctx.save_checkpoint(ours ? state_.last_model_path : folder_ / "last.ckpt",
                          {.overwrite = ours || !options_.enable_version_counter,
                           .timing = options_.background ? SaveTiming::background : SaveTiming::after_hook,
                           .weights_only = options_.save_weights_only});
  notes_[state_.last_model_path] = owner_of_files(*this, options_);
}

}  // namespace fulmen
