#pragma once

#include <cstdint>
#include <map>

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/context.h>

namespace fulmen {

struct GradientAccumulationSchedulerOptions {
  /// The batches to accumulate from each epoch on. Before the first of these, the Trainer's option holds.
  std::map<std::int64_t, std::int64_t> scheduling = {};
};

class GradientAccumulationScheduler : public Callback {
 public:
  using Options = GradientAccumulationSchedulerOptions;
  explicit GradientAccumulationScheduler(Options options);

  void setup(Context& ctx) override;

 private:
  Options options_;
};

}  // namespace fulmen
