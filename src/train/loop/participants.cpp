#include "train/loop/participants.h"

#include <algorithm>
#include <cmath>

#include <fulmen/core/messages.h>

#include "base/core/text.h"

namespace fulmen {

ModelBase::ModelBase() : self_(static_cast<torch::nn::Module*>(this), [](torch::nn::Module*) {}) {}

Optimizers ModelBase::configure_optimizers(Context& /*ctx*/) {
  lacks("configure_optimizers");
}

void ModelBase::lacks(const char* step) const {
  throw Error(state_key(), " has no ", step, "; override it");
}

void ModelBase::add_hyperparameters(const Value& values) {
  for (const auto& [name, value] : values.as_dict()) hyperparameters_[name.as_string()] = value;
}

namespace detail {

Participants::Participants(ModelBase& model, Hooks* data_module, std::vector<Callback*> callbacks,
                           std::vector<Logger*> loggers)
    : model_(model), data_module_(data_module), loggers_(std::move(loggers)) {
  UniqueKeys keys;
  if (data_module != nullptr) {
    listeners_.push_back({data_module, keys.next(data_module->state_key()), "the data module's hooks"});
  }
  std::ranges::stable_sort(callbacks, {}, &Callback::order);
  for (Callback* callback : callbacks) {
    listeners_.push_back(
        {callback, keys.next(callback->state_key()), class_name(typeid(*callback)), callback->order()});
  }
  listeners_.push_back({&model, keys.next("model"), "the model's hooks"});
}

std::vector<std::string> Participants::savers() const {
  std::vector<std::string> keys;
  for (const Listener& listener : listeners_) {
    if (listener.order == CallbackOrder::checkpoint) keys.push_back(listener.key);
  }
  return keys;
}

std::optional<CheckpointInfo> Participants::best_checkpoint() const {
  std::optional<CheckpointInfo> latest;
  for (const Listener& listener : listeners_) {
    const auto* callback = dynamic_cast<const Callback*>(listener.hooks);
    std::optional<CheckpointInfo> best = callback != nullptr ? callback->best_checkpoint() : std::nullopt;
    if (best && !std::isnan(best->score)) return best;
    if (best && (!latest || best->step > latest->step)) latest = std::move(best);
  }
  return latest;
}

void Participants::save(Checkpoint& state) const {
  Value& shared = state.callbacks = Value::Dict();
  Value& per_rank = state.own_rank().state = Value::Dict();
  const auto put = [](Value& states, const Listener& listener, Value own) {
    if (!own.is_none() && own != Value::Dict()) states[listener.key] = std::move(own);
  };
  for (const Listener& listener : listeners_) {
    if (listener.hooks != &model_) put(shared, listener, listener.hooks->save_state());
    put(per_rank, listener, RankState::save(*listener.hooks));
  }
}

void Participants::restore(const Listener& listener, const LoadedCheckpoint& saved) const {
  if (const Value* state = saved.callbacks.find(listener.key);
      state != nullptr && listener.hooks != &model_) {
    listener.hooks->load_state(*state);
  } else if (listener.hooks == data_module_ && data_module_->save_state() != Value::Dict()) {
    rank_zero_warn(concat("the checkpoint has no state for ", listener.key, ", which keeps its present one"));
  }
  if (const Value* state = saved.rank() != nullptr ? saved.rank()->state.find(listener.key) : nullptr)
    RankState::load(*listener.hooks, *state);
}

void Participants::warn_of_unclaimed_state(const LoadedCheckpoint& saved) const {
  for (const auto& [key, state] : saved.callbacks.as_dict()) {
    if (std::ranges::count(listeners_, key.as_string(), &Listener::key) > 0) continue;
    rank_zero_warn(concat("the checkpoint has state for ", key.as_string(), ", which this run lacks"));
  }
}

std::function<void()> Participants::undo_point() const {
  std::vector<std::pair<Hooks*, Value>> states;
  for (const Listener& listener : listeners_) {
    if (listener.order == CallbackOrder::checkpoint) continue;
    Value state = Value::List{listener.hooks->save_state(), RankState::save(*listener.hooks)};
    // A large tensor is a replay buffer or the like, which validation does not write to.
    state.for_each_tensor([](at::Tensor& tensor) {
      if (tensor.nbytes() <= 1U << 20U && !tensor.requires_grad()) tensor = tensor.clone();
    });
    states.emplace_back(listener.hooks, std::move(state));
  }
  return [copies = std::move(states)] {
    for (const auto& [hooks, state] : copies) {
      hooks->load_state(state.as_list()[0]);
      RankState::load(*hooks, state.as_list()[1]);
    }
  };
}

}  // namespace detail
}  // namespace fulmen
