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

void GradientAccumulationScheduler::setup(Context& ctx) {
  for (const auto& [epoch, count] : options_.scheduling) ctx.set_accumulate_grad_batches(count, epoch);
}

}  // namespace fulmen
