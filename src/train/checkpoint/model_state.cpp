#include "train/checkpoint/model_state.h"

#include <fulmen/core/messages.h>

#include "base/core/text.h"
#include "train/checkpoint/renames.h"

namespace fulmen::detail {
namespace {

void expect_usable(const LoadedCheckpoint& saved, Stage stage) {
  if (stage == Stage::fit && saved.optimizer_states.is_none()) {
    throw Error(
        "it holds weights only, so no run can go on from it; use fulmen::load_weights, then fit without "
        "ckpt_path");
  }
  if (stage != Stage::fit && !saved.unowned.is_none() && !saved.unowned.as_list().empty()) {
    rank_zero_warn(
        concat("the checkpoint's optimizer also trained ", saved.unowned,
               ", which only a fit restores, as the model does not own it; use register_parameter"));
  }
}

void compare_hyperparameters(const Value& present, const Value& saved) {
  for (const auto& [name, value] : present.as_dict()) {
    const Value* before = saved.find(name.as_string());
    if (before == nullptr || *before == value) continue;
    rank_zero_warn(concat("the hyperparameter ", name, " is ", value, ", but the checkpoint has ", *before,
                          "; read_hyperparameters gives the saved ones"));
  }
}

/// Applies to the `saved` names what has changed between those that were given `then` and `now`. A model that
/// has been trained in this process has the saved ones, which is no change, so `now` goes back to `then`
/// there.
void apply_changes(NameSet& saved, const NameSet& then, NameSet& now) {
  std::vector<std::string> changed;
  std::ranges::set_symmetric_difference(then, now, std::back_inserter(changed));
  for (const std::string& name : changed) {
    NameSet& stale = saved.contains(name) == now.contains(name) ? now : saved;
    if (stale.erase(name) == 0) stale.insert(name);
  }
}

}  // namespace

void ModelState::note_given_modes() {
  given_evaluating_ = evaluating_modules(model_);
  given_frozen_ = frozen_parameters(model_);
  is_given_evaluating_ = !model_.is_training();
}

void ModelState::begin_evaluation() {
  modes_before_ = evaluating_modules(model_);
}

void ModelState::end_evaluation() {
  if (const auto modes = std::exchange(modes_before_, std::nullopt)) set_evaluating_modules(model_, *modes);
}

std::string ModelState::name_of(const at::Tensor& tensor) {
  if (names_.empty()) {
    for (const auto& item : state_dict(model_)) names_.try_emplace(item->unsafeGetTensorImpl(), item.key());
  }
  const auto found = names_.find(tensor.unsafeGetTensorImpl());
  return found != names_.end() ? found->second : "";
}

void ModelState::save(Checkpoint& state, Value weights) const {
  state.state_dict = std::move(weights);
  if (!model_.hyperparameters().as_dict().empty()) state.hyperparameters = model_.hyperparameters();
  state.resized = resized_;
  state.model_state = model_.save_state();
  state.local_buffers = state.resume.local_buffers = local_buffers(model_);
  state.resume.evaluating_modules = modes_before_.value_or(evaluating_modules(model_));
  state.resume.given_evaluating = given_evaluating_;
  state.resume.given_frozen = given_frozen_;
  state.resume.frozen_parameters = frozen_parameters(model_);
}

void ModelState::restore(LoadedCheckpoint& saved, const std::function<void()>& edit) {
  expect_usable(saved, stage_);
  resized_ = saved.resized;
  put_base_back(saved);
  const LoadedCheckpoint before = saved;
  edit();
  follow_renames(before, saved);
  load_weights(saved);
  load_local_buffers(model_, saved.local_buffers);
  if (!saved.model_state.is_none()) model_.load_state(saved.model_state);
  if (!saved.training_weights.is_none() && stage_ == Stage::fit) {
    LoadReport report = load_module_state(model_, saved.training_weights, {.strict = false});
    std::ranges::copy(report.misshapen, std::back_inserter(report.missing));
    std::erase_if(report.missing, [&](const std::string& name) { return not_loaded_.contains(name); });
    if (!report.missing.empty()) {
      rank_zero_warn(concat("the checkpoint's current_model_state lacks ", join(report.missing),
                            ", so training goes on from the averaged weights there"));
    }
  }
  compare_hyperparameters(model_.hyperparameters(), saved.hyperparameters);
}

void ModelState::put_base_back(LoadedCheckpoint& saved) const {
  if (saved.left_out.is_none()) return;
  std::string faults;
  saved.edit([&](Value& file) { faults = put_back(file, saved.left_out, state_dict(model_)); });
  if (faults.empty()) return;
  if (model_.strict_loading) {
    throw Error(faults, "; build the model on the weights that its fit started from, in the same precision");
  }
  rank_zero_warn(concat(saved.path, " is from another base: ", faults));
}

void ModelState::load_weights(const LoadedCheckpoint& saved) {
  const LoadReport report =
      load_module_state(model_, saved.state_dict, {.resizes = resized_, .strict = model_.strict_loading});
  not_loaded_.insert(report.missing.begin(), report.missing.end());
  not_loaded_.insert(report.misshapen.begin(), report.misshapen.end());
  std::string skipped;
  if (!report.missing.empty()) skipped += "; not in the file: " + join(report.missing);
  if (!report.misshapen.empty()) skipped += "; of another shape there: " + join(report.misshapen);
  if (!report.unexpected.empty()) skipped += "; not in the model: " + join(report.unexpected);
  if (!skipped.empty()) rank_zero_warn(concat("only some weights are loaded from ", saved.path, skipped));
}

void ModelState::restore_weights_at_resume_point(const LoadedCheckpoint& saved) const {
  load_local_buffers(model_, saved.resume.local_buffers);
  if (!saved.resume.weights.is_none()) {
    load_module_state(model_, saved.resume.weights, {.strict = model_.strict_loading});
  }
}

void ModelState::restore_modes(const LoadedCheckpoint& saved) {
  NameSet evaluating = saved.resume.evaluating_modules;
  NameSet frozen = saved.resume.frozen_parameters;
  if (const auto& then = saved.resume.given_frozen) apply_changes(frozen, *then, given_frozen_);
  if (const auto& then = saved.resume.given_evaluating) {
    if (is_given_evaluating_) given_evaluating_ = *then;  // The program has only used the model in between.
    apply_changes(evaluating, *then, given_evaluating_);
  }
  // What is new stays as the program has made it.
  const NameSet evaluating_now = evaluating_modules(model_);
  const NameSet frozen_now = frozen_parameters(model_);
  for (const std::string& name : not_loaded_) {
    const std::size_t dot = name.rfind('.');
    if (dot != std::string::npos && evaluating_now.contains(name.substr(0, dot)))
      evaluating.insert(name.substr(0, dot));
  }
  set_evaluating_modules(model_, evaluating);
  // A model that has changed is frozen as the program says, as for a new head on a frozen backbone.
  const bool is_same_model = not_loaded_.empty();
  if (is_same_model) set_frozen_parameters(model_, frozen);
  if (saved.resume.given_frozen && is_same_model) return;
  std::vector<std::string> differing = model_.named_parameters().keys();
  std::erase_if(differing, [&](const std::string& name) {
    return not_loaded_.contains(name) || frozen.contains(name) == frozen_now.contains(name);
  });
  if (differing.empty()) return;
  rank_zero_warn(concat("the program and the checkpoint differ on whether to freeze ", join(differing),
                        "; the resume follows the ",
                        is_same_model ? "checkpoint, as the model is the same" : "program"));
}

}  // namespace fulmen::detail
