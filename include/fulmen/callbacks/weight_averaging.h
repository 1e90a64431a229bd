#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/context.h>

namespace fulmen {

struct WeightAveragingOptions {
  /// The old average's weight in an exponential moving average, such as 0.999. With none, all updates weigh
  /// alike.
  std::optional<double> decay = std::nullopt;
  /// Updates follow the optimizer steps whose number, counted from 0, is a multiple of this. With 0 they
  /// follow each epoch.
  Count update_every_n_steps = 1;
  /// The first epoch with updates, from 0.
  Count update_starting_at_epoch = 0;
  /// The optimizer steps to let pass before the first update.
  Count update_starting_at_step = 0;
  /// Whether floating-point buffers, such as batch norm's, are averaged too. If not, they are the latest.
  bool use_buffers = true;
};

/// Keeps an average of the weights. From the first update on, validation, a checkpoint's `state_dict` and the
/// model at the end of training have the average, while training goes on from the weights themselves.
class WeightAveraging : public Callback {
 public:
  using Options = WeightAveragingOptions;
  explicit WeightAveraging(const Options& options = {});

  /// How often the average has been updated.
  std::int64_t updates() const { return updates_; }

  std::string sole_role() const override { return "averages the weights"; }
  void setup(Context& ctx) override;
  void on_step_end(Context& ctx) override;
  void on_validation_start(Context& ctx) override;
  void on_train_epoch_end(Context& ctx) override;
  Value save_state() const override;
  void load_state(const Value& state) override;

 private:
  void update(const Context& ctx);
  void update_for_epoch(const Context& ctx);

  Options options_;
  std::map<std::string, at::Tensor> average_;
  std::int64_t updates_ = 0;
  std::int64_t updated_epoch_ = -1;
};

struct EMAWeightAveragingOptions {
  /// The old average's weight in each update.
  double decay = 0.999;
  /// The optimizer steps from one update to the next. With 0, updates follow each epoch.
  Count update_every_n_steps = 1;
  /// The first epoch with updates, from 0.
  Count update_starting_at_epoch = 0;
  /// The optimizer steps to let pass before the first update.
  Count update_starting_at_step = 0;
  /// Whether floating-point buffers are averaged too.
  bool use_buffers = true;
};

class EMAWeightAveraging : public WeightAveraging {
 public:
  using Options = EMAWeightAveragingOptions;
  explicit EMAWeightAveraging(const Options& options = {});
};

struct StochasticWeightAveragingOptions {
  /// The epochs in which the rate moves to `swa_lr`, along a cosine.
  Count annealing_epochs = 10;
  /// The first epoch to average, from 0. Required.
  Count swa_epoch_start = -1;
  /// The rate from then on, in place of any scheduler's. Required.
  double swa_lr = 0;
};

/// Holds the learning rate steady in the last epochs, and averages the weights at their ends.
class StochasticWeightAveraging : public WeightAveraging {
 public:
  using Options = StochasticWeightAveragingOptions;
  explicit StochasticWeightAveraging(const Options& options);

  void setup(Context& ctx) override;
  void on_train_batch_start(Context& ctx) override;

 private:
  Options schedule_;
  std::vector<double> rates_before_;
};

}  // namespace fulmen
