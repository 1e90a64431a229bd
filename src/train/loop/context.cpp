// Context decides what is allowed in the present phase, and passes the call on to an owner.
#include <iomanip>

#include <torch/types.h>

#include "base/core/scope.h"
#include "base/core/text.h"
#include "compute/recompute/recomputing.h"
#include "distributed/comm/values.h"
#include "train/loop/train_step.h"

namespace fulmen {
namespace {

using detail::Run;
using detail::Scope;

const detail::RankBatch& current_batch(const Run& run) {
  if (run.phase.batch == nullptr) {
    throw Error("there is no batch in ", run.activity.name(), "; ask in a step or a batch hook");
  }
  return *run.phase.batch;
}

/// By an optimizer such as LBFGS, or by `recompute`.
bool is_run_again(const Run& run) {
  return run.learner.recomputing() || detail::is_recomputing;
}

detail::LogSite log_site(Run& run) {
  const detail::Phase& phase = run.phase;
  const bool needs_suffix = phase.scope == Scope::eval_batch && run.loaders.evaluation().size() > 1;
  return {.evaluating = phase.evaluating,
          .in_batch = phase.in_batch(),
          .batch = {phase.dataloader_idx, phase.batch_idx},
          .suffix = needs_suffix ? detail::concat("/dataloader_idx_", phase.dataloader_idx) : ""};
}

/// Throws where nothing may be logged. Returns false where it does not count: in a stand-in, and in a rerun.
bool may_log(const Run& run, const std::string& name, const LogOptions& options) {
  if (name.empty()) throw Error("log: the name is empty");
  if (run.phase.scope == Scope::none || run.context.stage() == Stage::predict) {
    throw Error("log: ", std::quoted(name), " cannot be logged from ", run.activity.name(),
                "; log from a step, or from the batch and epoch hooks of training, validation or testing");
  }
  detail::OptionCheck("log").at_least(1, "batch_size", options.batch_size);
  if (options.on_step.value_or(false) && !run.phase.in_batch()) {
    throw Error("log: ", std::quoted(name), " has on_step set, but ", run.activity.name(), " has no step");
  }
  return !is_run_again(run) && (!run.phase.in_batch() || run.phase.batch->samples > 0);
}

/// Whether the weights are still those of the latest validation, as far as the phase lets the ranks ask.
bool scores_hold(Run& run) {
  const bool cannot_ask = run.phase.evaluating && run.phase.scope != Scope::none;
  if (cannot_ask || run.stage != Stage::fit || run.phase.alone_on_rank_zero) return true;
  run.begin_collective("measurement");
  return run.is_validated();
}

/// The loggers that should get data other than metrics.
std::vector<Logger*> media_loggers(const Run& run) {
  return run.phase.sanity_checking || is_run_again(run) ? std::vector<Logger*>() : run.loggers.opened();
}

void begin_manual_call(Run& run, const char* name) {
  if (run.participants.model().automatic_optimization) {
    throw Error(
        name, " is for manual optimization; set automatic_optimization to false in the model's constructor");
  }
  if (run.phase.scope != Scope::train_batch) {
    throw Error(name, " cannot be called from ", run.activity.name(), "; call it in training_step");
  }
  run.begin_collective(name);
}

}  // namespace

// Metrics and outputs

void Context::log(const std::string& name, const at::Tensor& value, const LogOptions& options) {
  if (!value.defined() || value.numel() != 1) {
    throw Error("log: ", std::quoted(name), " is ", detail::tensor_text(value),
                "; it must have one element, such as its mean()");
  }
  if (value.is_complex()) throw Error("log: ", std::quoted(name), " is complex; log its abs(), or each part");
  if (may_log(run_, name, options)) run_.metrics.log(log_site(run_), name, value, options);
}

void Context::log(const std::string& name, double value, const LogOptions& options) {
  if (may_log(run_, name, options)) run_.metrics.log(log_site(run_), name, value, options);
}

void Context::log(const std::string& name, Metric metric, const LogOptions& options) {
  if (options.on_step.value_or(false) || !options.on_epoch.value_or(true)) {
    throw Error("log: the Metric ", std::quoted(name),
                " is computed on epoch only; for a step, log its value()");
  }
  if (may_log(run_, name, options)) run_.metrics.log_metric(log_site(run_), name, std::move(metric), options);
}

void Context::log_dict(const Metrics& values, const LogOptions& options) {
  for (const auto& [name, value] : values) log(name, value, options);
}

void Context::log_histogram(const std::string& name, const at::Tensor& values) {
  if (!values.defined()) throw Error("log_histogram: ", std::quoted(name), " is an undefined tensor");
  for (Logger* logger : media_loggers(run_))
    logger->log_histogram(name, values.detach().cpu(), global_step());
}

void Context::log_image(const std::string& name, const at::Tensor& image) {
  const at::Tensor planes = image.defined() && image.dim() == 2 ? image.unsqueeze(0) : image;
  if (!planes.defined() || planes.dim() != 3 || planes.numel() == 0 || planes.size(0) == 2 ||
      planes.size(0) > 4) {
    throw Error("log_image: ", std::quoted(name), " is ", detail::tensor_text(image),
                "; it must be [height, width], or [channels, height, width] with 1, 3 or 4 channels");
  }
  for (Logger* logger : media_loggers(run_)) {
    at::Tensor pixels = planes.detach().cpu();
    if (pixels.scalar_type() != at::kByte) {
      pixels = pixels.to(at::kFloat).nan_to_num().clamp(0, 1).mul(255).round().to(at::kByte);
    }
    logger->log_image(name, pixels.permute({1, 2, 0}).contiguous(), global_step());
  }
}

void Context::log_text(const std::string& name, const std::string& text) {
  for (Logger* logger : media_loggers(run_)) logger->log_text(name, text, global_step());
}

void Context::collect(const std::string& name, const at::Tensor& rows) {
  if (run_.phase.scope != Scope::eval_batch && run_.phase.prediction == nullptr) {
    throw Error("collect: ", std::quoted(name), " cannot be collected from ", run_.activity.name(),
                "; collect in validation, test or predict steps");
  }
  if (!rows.defined()) throw Error("collect: ", std::quoted(name), " is an undefined tensor");
  if (Outputs* prediction = run_.phase.prediction) {
    const at::Tensor own = torch::atleast_1d(run_.phase.differentiates ? rows : rows.detach());
    (*prediction)[name] = prediction->contains(name) ? torch::cat({prediction->at(name), own}) : own.clone();
    return;
  }
  if (batch_size() == 0) return;
  const detail::LogSite site = log_site(run_);
  run_.metrics.collected().add(name + site.suffix, site.batch, rows);
}

Outputs Context::take_collected() {
  const detail::LogSite site = log_site(run_);
  Outputs taken;
  for (const auto& [name, rows] : run_.metrics.collected().take(site.batch)) {
    taken[name.substr(0, name.size() - site.suffix.size())] = rows;
  }
  return taken;
}

const Outputs& Context::outputs() const {
  return run_.metrics.outputs(/*between_evaluations=*/!run_.phase.evaluating);
}

const Metrics& Context::callback_metrics() const {
  return run_.metrics.latest().callback_metrics();
}

Metrics Context::progress_bar_metrics() const {
  return run_.metrics.latest().progress_bar_metrics();
}

std::optional<Measurement> Context::measurement(std::string_view name) {
  if (run_.phase.scope == Scope::train_batch && run_.progress.due == detail::Due::step_wrap_up) {
    group_for("measurement");
    run_.sync_step();
  }
  std::optional<Measurement> found = run_.metrics.latest().measurement(name, run_.progress.total_batches);
  if (found && found->current && run_.metrics.latest().validated().contains(std::string(name)))
    found->current = scores_hold(run_);
  return found;
}

Metrics Context::current_metrics() {
  const bool hold = scores_hold(run_);
  const detail::LatestMetrics& latest = run_.metrics.latest();
  Metrics current;
  for (const auto& [name, value] : callback_metrics()) {
    const bool is_recent =
        latest.measurement(name, run_.progress.total_batches).value_or(Measurement()).current;
    if ((hold && is_recent) || !latest.validated().contains(name)) current[name] = value;
  }
  return current;
}

std::optional<Monitor> Context::score_monitor() const {
  return run_.participants.score_monitor();
}

bool Context::awaits_validation_for(std::string_view name) const {
  if (run_.progress.validated_at >= 0 || (!is_stepper() && run_.loaders.evaluation().empty())) return false;
  if (!stop_reason()) return true;
  // The fit is over. What the sanity check logged, or a stepper's whole epochs, must stand in for a
  // validation.
  const std::optional<Metrics>& seen = run_.metrics.sanity_check_metrics();
  return is_stepper() ? current_epoch() <= 1 : !seen || seen->contains(name);
}

void Context::set_loss_weight(double weight) {
  detail::OptionCheck("set_loss_weight")
      .that(weight >= 0 && std::isfinite(weight), "the weight", weight, "a finite number, 0 or more");
  if (is_run_again(run_)) return;  // A step that is run again keeps its weight.
  if (run_.phase.prediction != nullptr) return;
  if (!run_.phase.in_batch() || run_.metrics.loss_weight_is_fixed()) {
    throw Error("set_loss_weight cannot be called from ", run_.activity.name(), "; call it in the step");
  }
  if (run_.learner.weight_is_in_use() && !run_.phase.evaluating) {
    throw Error("set_loss_weight was called after a ctx.backward without sync; call it before the first");
  }
  if (batch_size() > 0) run_.metrics.set_loss_weight(weight);
}

void Context::set_loss_weight(const at::Tensor& weight) {
  if (!weight.defined() || weight.numel() != 1) {
    throw Error("set_loss_weight: the weight is ", detail::tensor_text(weight),
                "; it must have one element, such as a mask's sum()");
  }
  set_loss_weight(weight.item<double>());
}

double Context::loss_weight() const {
  return run_.metrics.loss_weight();
}

// Where the run stands

Stage Context::stage() const {
  return run_.phase.prediction != nullptr ? Stage::predict : run_.stage;
}

bool Context::is_stepper() const {
  return run_.is_stepper;
}

bool Context::sanity_checking() const {
  return run_.phase.sanity_checking;
}

std::int64_t Context::current_epoch() const {
  return run_.progress.epoch;
}

std::int64_t Context::global_step() const {
  return run_.progress.global_step;
}

std::int64_t Context::batch_idx() const {
  return run_.phase.batch != nullptr ? run_.phase.batch_idx : run_.progress.position.batches;
}

std::int64_t Context::dataloader_idx() const {
  return run_.phase.dataloader_idx;
}

std::optional<std::int64_t> Context::num_batches() const {
  if (!run_.phase.evaluating) return run_.loaders.epoch_length();
  if (run_.phase.prediction != nullptr) return 1;
  const auto length = run_.loaders.evaluation().at(static_cast<std::size_t>(dataloader_idx())).length();
  const std::int64_t most = options().num_sanity_val_steps;
  return sanity_checking() && most >= 0 ? std::min(length.value_or(most), most) : length;
}

std::vector<std::optional<std::int64_t>> Context::num_evaluation_batches() const {
  std::vector<std::optional<std::int64_t>> lengths;
  for (const detail::OpenLoader& loader : run_.loaders.evaluation()) lengths.push_back(loader.length());
  return lengths;
}

std::int64_t Context::estimated_stepping_batches() const {
  return run_.accumulation.estimate_steps(run_.loaders.training_length());
}

bool Context::validates_once_per_epoch() const {
  if (!is_stepper()) return run_.loaders.validates_once_per_epoch();
  return !run_.phase.evaluating && run_.progress.validated_at < 0;
}

std::int64_t Context::accumulate_grad_batches() const {
  return run_.accumulation.group_size();
}

bool Context::accumulating() const {
  return run_.accumulation.pending() > 0;
}

std::chrono::duration<double> Context::elapsed() const {
  return std::chrono::duration<double>(run_.stop.elapsed());
}

std::optional<StopReason> Context::stop_reason() const {
  return run_.stop.outcome();
}

// What the run is made of

const detail::AnyBatch& Context::any_batch() const {
  return current_batch(run_).batch;
}

void Context::move_input(at::Tensor& tensor, const TransferOptions& options) const {
  run_.placement.move_input(tensor, options.keep_type);
}

std::int64_t Context::batch_size() const {
  return current_batch(run_).samples;
}

at::Tensor Context::batch_indices() const {
  return current_batch(run_).indices;
}

const at::Tensor& Context::loss() const {
  return run_.learner.loss();
}

std::optional<double> Context::mean_loss() {
  return detail::mean_loss(group_for("mean_loss"), loss(), loss_weight());
}

ModelBase& Context::model() const {
  return run_.participants.model();
}

const Optimizers& Context::optimizers() const {
  return run_.optimizers.all();
}

std::int64_t Context::num_checkpoint_callbacks() const {
  return std::ranges::count_if(run_.participants.listeners(), [](const detail::Listener& listener) {
    return listener.order == CallbackOrder::checkpoint && !listener.hooks->saves_on_exception();
  });
}

const TrainerOptions& Context::options() const {
  return run_.options;
}

at::Device Context::device() const {
  return run_.placement.device();
}

Accelerator& Context::accelerator() const {
  return run_.placement.accelerator();
}

const std::filesystem::path& Context::log_dir() const {
  return run_.checkpointer.log_target().log_dir;
}

Value& Context::checkpoint() const {
  if (run_.phase.checkpoint == nullptr) {
    throw Error("there is no checkpoint in ", run_.activity.name(),
                "; ask in on_save_checkpoint or on_load_checkpoint");
  }
  return *run_.phase.checkpoint;
}

const std::filesystem::path& Context::ckpt_path() const {
  return run_.from.ckpt_path;
}

const std::vector<SavedFile>& Context::saved_files() const {
  return run_.checkpointer.saved_files();
}

bool Context::has_new_validation() const {
  return run_.checkpointer.has_released_files();
}

std::exception_ptr Context::exception() const {
  return run_.phase.exception;
}

const detail::Placement& Context::place() const {
  return run_.group.place();
}

detail::Group& Context::group_for(std::string_view name) {
  return run_.group_for(name);
}

// Steering

void Context::request_stop(std::string reason) {
  run_.stop.requests()[run_.hooks.caller()] = std::move(reason);
}

void Context::withdraw_stop() {
  run_.stop.requests().erase(run_.hooks.caller());
}

void Context::set_accumulate_grad_batches(Count count) {
  detail::OptionCheck("set_accumulate_grad_batches").at_least(1, "the count", count);
  if (!model().automatic_optimization)
    throw Error("set_accumulate_grad_batches is for automatic optimization");
  run_.accumulation.set_group_size(count, /*from_the_start=*/optimizers().size() == 0);
}

void Context::set_accumulate_grad_batches(Count count, Count epoch) {
  const detail::OptionCheck check("set_accumulate_grad_batches");
  check.at_least(1, "the count", count);
  check.at_least(0, "the epoch", epoch);
  run_.accumulation.plan_group_size(count, epoch);
}

void Context::evaluate_with(std::map<std::string, at::Tensor>& weights) {
  if (stage() == Stage::fit) run_.weight_swap.use(weights);
}

std::vector<at::Tensor> Context::copies_of(const at::Tensor& parameter) const {
  return run_.weight_swap.copies_of(parameter);
}

std::filesystem::path Context::save_checkpoint(const std::filesystem::path& path,
                                               const SaveOptions& options) {
  if (run_.phase.scope == Scope::eval_batch) {
    throw Error("save_checkpoint cannot be called from ", run_.activity.name(),
                ", as no run can go on from within an evaluation; call it in on_validation_end");
  }
  group_for("save_checkpoint");
  return run_.save_checkpoint(path, options);
}

bool Context::is_saved(bool weights_only) {
  const bool lacks =
      is_global_zero() && !run_.checkpointer.has_saved(global_step(), run_.fingerprint(), weights_only);
  return !detail::on_any_rank(group_for("is_saved"), "is_saved", lacks);
}

void Context::on_rank_zero(std::string_view name, const std::function<void()>& work) {
  const std::string call = detail::concat("on_rank_zero ", std::quoted(name));
  const Value weights = detail::from_rank_zero(group_for(call), call, [&] {
    const detail::PhaseGuard alone(run_.phase, run_.phase.scope);
    alone->alone_on_rank_zero = true;
    const auto leave = detail::set_for_scope(detail::running_step, nullptr);
    work();
    return world_size() > 1 ? detail::save_module(model()) : Value();
  });
  if (!is_global_zero()) detail::restore_module(model(), weights);
}

void Context::replace_parameter(const at::Tensor& parameter, const at::Tensor& contents,
                                const at::Tensor& source) {
  run_.learner.replace_parameter(parameter, contents, source);
  run_.model_state.note_resize();
}

at::Tensor Context::unsharded(const at::Tensor& tensor) {
  return detail::unsharded(group_for("unsharded"), tensor);
}

// Manual optimization

void Context::backward(const at::Tensor& loss, const BackwardOptions& options) {
  begin_manual_call(run_, "ctx.backward");
  check_loss(run_, loss);
  run_.learner.manual_backward({.loss = loss, .weight = loss_weight()}, options);
}

void Context::clip_gradients(torch::optim::Optimizer& optimizer, double limit, ClipAlgorithm algorithm) {
  detail::OptionCheck("clip_gradients").above_zero("the limit", limit);
  run_.learner.clip(optimizer, limit, algorithm);
}

void Context::step(torch::optim::Optimizer& optimizer, const std::function<at::Tensor()>& closure) {
  begin_manual_call(run_, "ctx.step");
  run_.learner.manual_step(optimizer, closure, [this] { return loss_weight(); });
}

}  // namespace fulmen
