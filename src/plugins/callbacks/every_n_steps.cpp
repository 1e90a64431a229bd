#include <fulmen/callbacks/every_n_steps.h>

namespace fulmen {

EveryNSteps::EveryNSteps(Options options) : options_(std::move(options)) {
  detail::OptionCheck("EveryNSteps").at_least(1, "steps", options_.steps);
  if (!options_.action) throw Error("EveryNSteps: action is not set; give it a function of the Context");
  register_state("rounds", rounds_);
}

void EveryNSteps::setup(Context& ctx) {
  if (ctx.stage() == Stage::fit) rounds_ = -1;
}

void EveryNSteps::on_train_start(Context& ctx) {
  // The checkpoint may be from a run without this callback, or with another step count.
  const std::int64_t reached = ctx.global_step() / options_.steps;
  if (rounds_ != reached - 1 || rounds_ < 0) rounds_ = reached;
}

void EveryNSteps::on_step_end(Context& ctx) {
  const std::int64_t reached = ctx.global_step() / options_.steps;
  if (std::exchange(rounds_, reached) == reached) return;
  if (options_.rank_zero_only) {
    ctx.on_rank_zero("EveryNSteps", [&] { options_.action(ctx); });
  } else {
    options_.action(ctx);
  }
}

}  // namespace fulmen
