#include <iomanip>
#include <ranges>

#include "checkpoint/module_state.h"
#include "trainer/exchange.h"
#include "trainer/feeds.h"
#include "trainer/run.h"
#include "trainer/saving.h"
#include "trainer/train_step.h"

namespace fulmen {
namespace {

const detail::Share& current_share(const detail::Run& run) {
  if (run.now.share == nullptr) {
    throw Error("there is no batch in ", run.where, "; ask in a step or a batch hook");
  }
  return *run.now.share;
}

std::string requester(const detail::Run& run) {
  return run.listener != nullptr ? run.listener->key : "";
}

}  // namespace

const Outputs& Context::outputs() const {
  return run_.journal.outputs;
}

const Metrics& Context::callback_metrics() const {
  return run_.journal.board.callback_metrics();
}

Metrics Context::progress_bar_metrics() const {
  return run_.journal.board.progress_bar_metrics();
}

Stage Context::stage() const {
  return run_.stage;
}

bool Context::sanity_checking() const {
  return run_.now.sanity_checking;
}

std::int64_t Context::current_epoch() const {
  return run_.progress.epoch;
}

std::int64_t Context::global_step() const {
  return run_.progress.global_step;
}

std::int64_t Context::batch_idx() const {
  return run_.now.share != nullptr ? run_.now.batch_idx : run_.progress.position.batches;
}

std::int64_t Context::dataloader_idx() const {
  return run_.now.dataloader_idx;
}

std::optional<std::int64_t> Context::num_batches() const {
  if (!run_.now.evaluating) {
    return run_.train_feed ? length_of(run_, *run_.train_feed, run_.progress.position) : std::nullopt;
  }
  const auto length = length_of(run_, run_.eval_feeds.at(static_cast<std::size_t>(run_.now.dataloader_idx)));
  const std::int64_t most = run_.options.num_sanity_val_steps;
  return sanity_checking() && most >= 0 ? std::min(length.value_or(most), most) : length;
}

std::int64_t Context::estimated_stepping_batches() const {
  const TrainerOptions& limits = run_.options;
  const auto length = run_.train_feed ? length_of(run_, *run_.train_feed) : std::nullopt;
  if (const std::int64_t epochs = limits.max_epochs.value_or(-1); length && epochs >= 0) {
    std::map<std::int64_t, std::int64_t> plan = run_.training.accumulation_plan;
    plan.try_emplace(0, run_.training.first_accumulation.value_or(limits.accumulate_grad_batches));
    std::int64_t steps = 0;
    for (std::int64_t end = epochs; const auto& [first, count] : plan | std::views::reverse) {
      steps += (*length + count - 1) / count * std::max<std::int64_t>(end - first, 0);
      end = std::min(end, first);
    }
    return run_.training.estimated_steps.emplace(
        std::min<std::int64_t>(steps, limits.max_steps.value_or(steps)));
  }
  if (limits.max_steps) return *limits.max_steps;
  throw Error(
      "estimated_stepping_batches needs max_steps, or max_epochs and a loader of known length, and is known "
      "from configure_optimizers on");
}

bool Context::validates_once_per_epoch() const {
  if (!run_.train_feed) return !run_.now.evaluating && run_.progress.validated_at < 0;  // A stepper.
  return run_.eval_feeds.empty() ||
         (!run_.validation_interval && run_.options.check_val_every_n_epoch.value_or(0) == 1);
}

bool Context::accumulating() const {
  return run_.progress.pending_batches > 0;
}

std::chrono::duration<double> Context::elapsed() const {
  return std::chrono::duration<double>(run_.progress.elapsed);
}

std::optional<StopReason> Context::stop_reason() const {
  return run_.stop.reason;
}

const detail::AnyBatch& Context::any_batch() const {
  return current_share(run_).batch;
}

std::int64_t Context::batch_size() const {
  return current_share(run_).samples;
}

at::Tensor Context::batch_indices() const {
  return current_share(run_).indices;
}

const at::Tensor& Context::loss() const {
  return run_.training.loss;
}

std::optional<double> Context::mean_loss() {
  const double own = loss().defined() ? loss_weight() : 0;
  return detail::mean_of_ranks(group_for("mean_loss"), own > 0 ? loss().item<double>() * own : 0, own);
}

ModelBase& Context::model() const {
  return run_.cast.model;
}

const Optimizers& Context::optimizers() const {
  return run_.training.optimizers;
}

const TrainerOptions& Context::options() const {
  return run_.options;
}

at::Device Context::device() const {
  return run_.residence.device();
}

Accelerator& Context::accelerator() const {
  return run_.residence.accelerator();
}

const std::filesystem::path& Context::log_dir() const {
  return run_.log_dir;
}

Value& Context::checkpoint() const {
  if (run_.now.checkpoint == nullptr) {
    throw Error("there is no checkpoint in ", run_.where,
                "; ask in on_save_checkpoint or on_load_checkpoint");
  }
  return *run_.now.checkpoint;
}

const std::filesystem::path& Context::ckpt_path() const {
  return run_.request.ckpt_path;
}

std::exception_ptr Context::exception() const {
  return run_.now.exception;
}

void Context::request_stop(std::string reason) {
  run_.stop.requests[requester(run_)] = std::move(reason);
}

void Context::withdraw_stop() {
  run_.stop.requests.erase(requester(run_));
}

void Context::set_accumulate_grad_batches(Count count) {
  detail::OptionCheck("set_accumulate_grad_batches").at_least(1, "the count", count);
  if (!model().automatic_optimization) {
    throw Error("set_accumulate_grad_batches is for automatic optimization");
  }
  if (accumulating()) {
    throw Error(
        "set_accumulate_grad_batches was called within a group of batches; call it when accumulating() is "
        "false");
  }
  run_.progress.accumulate = count;
  run_.progress.accumulate_was_set = true;
  if (run_.training.optimizers.size() == 0) run_.training.first_accumulation = count;
}

void Context::set_accumulate_grad_batches(Count count, Count epoch) {
  const detail::OptionCheck check("set_accumulate_grad_batches");
  check.at_least(1, "the count", count);
  check.at_least(0, "the epoch", epoch);
  run_.training.accumulation_plan[epoch] = count;
}

void Context::evaluate_with(std::map<std::string, at::Tensor>& weights) {
  if (stage() == Stage::fit) run_.swap.use(weights);
}

std::vector<at::Tensor> Context::copies_of(const at::Tensor& parameter) const {
  return run_.swap.copies_of(parameter);
}

std::filesystem::path Context::save_checkpoint(const std::filesystem::path& path,
                                               const SaveOptions& options) {
  group_for("save_checkpoint");
  if (exception()) rewind_failed_batch(run_);
  return detail::save_checkpoint(run_, path, options);
}

void Context::on_rank_zero(std::string_view name, const std::function<void()>& work) {
  const std::string call = detail::concat("on_rank_zero ", std::quoted(name));
  const Value weights = detail::from_rank_zero(group_for(call), call, [&] {
    const detail::Moment alone(run_, run_.now.scope);
    alone->alone_on_rank_zero = true;
    work();
    return world_size() > 1 ? detail::module_state(model()) : Value();
  });
  if (!is_global_zero()) {
    detail::load_module_state(model(), detail::flatten_tensors(weights), detail::LoadMode::resizing);
  }
}

const detail::Placement& Context::place() const {
  return run_.group.place();
}

detail::Group& Context::group_for(std::string_view name) {
  run_.training.communicated = true;
  return detail::user_collective(run_, name);
}

}  // namespace fulmen
