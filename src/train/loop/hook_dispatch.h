#pragma once

#include "base/core/profiler.h"
#include "base/core/scope.h"
#include "train/activity.h"
#include "train/loop/participants.h"

namespace fulmen::detail {

struct Hook {
  void (Hooks::*method)(Context&);
  const char* name;
};
#define FULMEN_HOOK(name) ::fulmen::detail::Hook(&::fulmen::Hooks::name, #name)

/// The monitors are the callbacks whose order is not `ordinary`.
enum class Audience : std::uint8_t { all, ordinary, monitors };

/// Reaches the model's steps.
struct ModelAccess {
  static at::Tensor training_step(ModelBase& model, Context& ctx) { return model.run_training_step(ctx); }
  static void evaluation_step(ModelBase& model, Context& ctx) { model.run_evaluation_step(ctx.stage(), ctx); }
  static void transfer(ModelBase& model, const AnyBatch& batch, bool evaluating, Context& ctx) {
    model.run_transfer(batch, evaluating, ctx);
  }
};

/// Calls the user's code, and does nothing else.
class HookDispatch {
 public:
  HookDispatch(const Participants& participants, Context& context, Profiler& profiler, Activity& activity)
      : listeners_(participants.listeners()), context_(context), profiler_(profiler), activity_(activity) {}

  void call(Hook hook, Audience audience = Audience::all) {
    for (const Listener& listener : listeners_) {
      const bool ordinary = listener.order == CallbackOrder::ordinary;
      if (audience == Audience::all || ordinary == (audience == Audience::ordinary)) call(hook, listener);
    }
  }

  void call(Hook hook, const Listener& listener) {
    const Profiler::Part part(profiler_, listener.name);
    on_behalf_of(listener, hook.name, [&] { (listener.hooks->*hook.method)(context_); });
  }

  template <class Step>
  void call_model(const char* name, const Step& step) {
    on_behalf_of(listeners_.back(), name, step);
  }

  /// The key of the listener whose code is running. It is empty in a stepper's own loop.
  std::string caller() const { return current_ != nullptr ? current_->key : ""; }

 private:
  template <class Code>
  void on_behalf_of(const Listener& listener, const char* name, const Code& code) {
    const auto leave = set_for_scope(current_, &listener);
    activity_.during(name, code);
  }

  const std::vector<Listener>& listeners_;
  Context& context_;
  Profiler& profiler_;
  Activity& activity_;
  const Listener* current_ = nullptr;
};

}  // namespace fulmen::detail
