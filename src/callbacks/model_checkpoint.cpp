#include <algorithm>
#include <cmath>
#include <limits>

#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/core/messages.h>

#include "callbacks/file_name.h"
#include "callbacks/lightning_keys.h"
#include "core/files.h"

namespace fulmen {
namespace {

namespace fs = std::filesystem;
using detail::concat;

/// Of files with equal scores, the oldest.
auto worst_of(const std::vector<CheckpointInfo>& kept, const Monitor& monitor) {
  return std::ranges::max_element(
      kept, [&](double a, double b) { return monitor.better(a, b); }, &CheckpointInfo::score);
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
  static_cast<void>(detail::FileNameTemplate(options_.filename));
}

std::optional<CheckpointInfo> ModelCheckpoint::best_checkpoint() const {
  if (state_.kept.empty()) return std::nullopt;
  if (!options_.monitor) return state_.kept.back();
  const Monitor& monitor = *options_.monitor;
  return *std::ranges::min_element(
      state_.kept, [&](double a, double b) { return monitor.better(a, b); }, &CheckpointInfo::score);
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
  for (const CheckpointInfo& file : state_.kept) {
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
  Value saved = to_value(state_);
  saved["monitor"] = options_.monitor ? Value(options_.monitor->name()) : Value();
  saved["best_model_path"] = to_value(best_model_path());
  const std::optional<double> best = best_model_score();
  saved["best_model_score"] = best ? detail::score_tensor(*best) : at::Tensor();
  Value::Dict scores;
  for (const auto& [path, score] : best_k_models()) {
    scores.emplace_back(path.string(), detail::score_tensor(score));
  }
  saved["best_k_models"] = scores;
  if (options_.monitor && !state_.kept.empty()) {
    const auto worst = worst_of(state_.kept, *options_.monitor);
    saved["kth_best_model_path"] = to_value(worst->path);
    saved["kth_value"] = detail::score_tensor(worst->score);
  }
  return saved;
}

void ModelCheckpoint::load_state(const Value& state) {
  from_value(state, state_);
  if (state.find("kept") != nullptr) return;
  state_.run_dir.clear();
  for (const auto& [path, score] : state.at("best_k_models").as_dict()) {  // Lightning has only these.
    state_.kept.push_back({.path = path.as_string(), .score = score.as_double()});
  }
}

void ModelCheckpoint::setup(Context& ctx) {
  if (ctx.stage() != Stage::fit) return;
  folder_ = ctx.broadcast(
      detail::normal_path(options_.dirpath.empty() ? ctx.log_dir() / "checkpoints" : options_.dirpath));
  state_ = {.dirpath = folder_, .run_dir = ctx.log_dir()};
  if (ctx.is_global_zero() && (options_.save_top_k != 0 || options_.save_last)) {
    detail::expect_writable(folder_);
  }
}

// After a resume, brings the state in line with what the disk holds.
void ModelCheckpoint::on_train_start(Context& ctx) {
  seen_step_ = ctx.global_step();
  if (ctx.is_global_zero()) {
    if (std::exchange(state_.run_dir, ctx.log_dir()) != ctx.log_dir() && !options_.dirpath.empty()) {
      for (const CheckpointInfo& file : state_.kept) state_.inherited.push_back(file.path);
      state_.last_model_path.clear();
      state_.replaced.clear();
    }
    const bool moved = std::exchange(state_.dirpath, folder_) != folder_;
    const auto follow = [&](fs::path& file) {
      if (moved && options_.dirpath.empty() && fs::is_regular_file(folder_ / file.filename())) {
        file = folder_ / file.filename();
      }
    };
    follow(state_.last_model_path);
    if (state_.last_model_path.parent_path() != folder_ || state_.last_model_path.extension() != ".ckpt") {
      state_.last_model_path.clear();
    }
    for (CheckpointInfo& file : state_.kept) follow(file.path);
    const bool all_there =
        std::erase_if(state_.kept, [](const CheckpointInfo& file) { return !fs::exists(file.path); }) == 0;
    for (const fs::path& old : std::exchange(state_.replaced, {})) {
      if (all_there && may_delete(ctx, old) &&
          std::ranges::count(state_.kept, old, &CheckpointInfo::path) == 0) {
        fs::remove(old);
      }
    }
  }
  state_ = ctx.broadcast(state_);
}

std::int64_t ModelCheckpoint::every_n_epochs() const {
  return options_.every_n_epochs.value_or(options_.every_n_train_steps || options_.train_time_interval ? 0
                                                                                                       : 1);
}

bool ModelCheckpoint::saves_at_epoch_end(const Context& ctx) const {
  return options_.save_on_train_epoch_end.value_or(ctx.validates_once_per_epoch());
}

void ModelCheckpoint::on_train_batch_end(Context& ctx) {
  save_for_step(ctx);
}

void ModelCheckpoint::save_for_step(Context& ctx) {
  const std::int64_t before = std::exchange(seen_step_, ctx.global_step());
  const std::int64_t every = options_.every_n_train_steps.value_or(0);
  const auto interval = options_.train_time_interval;
  const bool by_steps = every > 0 && seen_step_ / every > before / every;
  const bool by_time =
      interval && seen_step_ > before && ctx.elapsed().count() - state_.saved_seconds >= interval->count();
  if (!by_steps && !by_time) return;
  state_.saved_seconds = ctx.elapsed().count();
  // The first steps may come before the validation that logs what is wanted.
  const Metrics& metrics = ctx.callback_metrics();
  const bool ready = (!options_.monitor || metrics.contains(options_.monitor->name())) &&
                     detail::FileNameTemplate(options_.filename).can_fill(metrics);
  if (ready || state_.metrics_due) save_if_good(ctx);
  save_last(ctx);
}

void ModelCheckpoint::on_validation_end(Context& ctx) {
  if (ctx.stage() != Stage::fit || ctx.sanity_checking()) return;
  state_.metrics_due = state_.metrics_due || ctx.current_epoch() > 0;
  if (!saves_at_epoch_end(ctx)) save_for_epoch(ctx);
}

void ModelCheckpoint::on_train_epoch_end(Context& ctx) {
  save_for_step(ctx);  // The end of a stream may have brought one more step.
  state_.metrics_due = state_.metrics_due || ctx.validates_once_per_epoch();
  if (saves_at_epoch_end(ctx)) save_for_epoch(ctx);
}

void ModelCheckpoint::on_train_end(Context& ctx) {
  if (ctx.stop_reason() == StopReason::interrupted) return;
  const bool saved_at_epoch_end = every_n_epochs() > 0 && saves_at_epoch_end(ctx);
  if (state_.last_step != ctx.global_step() || !saved_at_epoch_end) save_last(ctx);
  if (options_.monitor && options_.save_top_k != 0 && ctx.global_step() > 0 &&
      !ctx.callback_metrics().contains(options_.monitor->name())) {
    if (state_.metrics_due) ctx.callback_metrics().at(options_.monitor->name(), "ModelCheckpoint");
    rank_zero_warn(concat("ModelCheckpoint has saved nothing, as training ended before ",
                          std::quoted(options_.monitor->name()), " was logged"));
  }
}

void ModelCheckpoint::save_for_epoch(Context& ctx) {
  if (options_.every_n_train_steps.value_or(0) > 0 || options_.train_time_interval) return;
  if (every_n_epochs() > 0 && (ctx.current_epoch() + 1) % every_n_epochs() == 0) save_if_good(ctx);
  save_last(ctx);
}

bool ModelCheckpoint::may_delete(const Context& ctx, const fs::path& file) const {
  std::error_code ignored;
  return file.parent_path() == folder_ && file.extension() == ".ckpt" &&
         std::ranges::count(state_.inherited, file) == 0 && !fs::equivalent(file, ctx.ckpt_path(), ignored);
}

void ModelCheckpoint::save_if_good(Context& ctx) {
  if (options_.save_top_k == 0 || state_.saved_step == ctx.global_step()) return;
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

  const bool full = options_.save_top_k > 0 && std::ssize(state_.kept) >= options_.save_top_k;
  if (full && monitor && !monitor->better(fresh.score, worst_of(state_.kept, *monitor)->score)) return;
  state_.replaced.clear();
  while (options_.save_top_k > 0 && std::ssize(state_.kept) >= options_.save_top_k) {
    const auto leaving = monitor ? worst_of(state_.kept, *monitor) : state_.kept.cbegin();
    if (may_delete(ctx, leaving->path)) state_.replaced.push_back(leaving->path);
    state_.kept.erase(leaving);
  }
  fresh.path = ctx.save_checkpoint(
      folder_ / name, {.overwrite = !options_.enable_version_counter,
                       .replaces = state_.replaced,
                       .timing = options_.background ? SaveTiming::background : SaveTiming::after_hook,
                       .weights_only = options_.save_weights_only});
  // Files that nothing ranks and nothing deletes need not be remembered.
  std::erase_if(state_.kept, [&](const CheckpointInfo& file) { return file.path == fresh.path || !monitor; });
  state_.saved_step = fresh.step;
  state_.kept.push_back(std::move(fresh));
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
}

}  // namespace fulmen
