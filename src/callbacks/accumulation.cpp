#include <fulmen/callbacks/accumulation.h>

namespace fulmen {

GradientAccumulationScheduler::GradientAccumulationScheduler(Options options) : options_(std::move(options)) {
  const detail::OptionCheck check("GradientAccumulationScheduler");
  check.that(!options_.scheduling.empty(), "scheduling", "empty",
             "a map such as {{4, 2}}, for 2 batches from epoch 4 on");
  for (const auto& [epoch, count] : options_.scheduling) {
    check.at_least(0, "an epoch", epoch);
    check.at_least(1, "a number of batches", count);
  }
}

void GradientAccumulationScheduler::on_train_epoch_start(Context& ctx) {
  const auto later = options_.scheduling.upper_bound(ctx.current_epoch());
  if (later != options_.scheduling.begin()) ctx.set_accumulate_grad_batches(std::prev(later)->second);
}

}  // namespace fulmen
