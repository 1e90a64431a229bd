#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include <fulmen/trainer/trainer.h>

// Searches that train a little, and then leave the weights, the registered state and the generator as they
// were. They take the Trainer's options for devices, precision and clipping, but none of its callbacks or
// loggers.
namespace fulmen {

struct LrFindOptions {
  /// The search ends when the smoothed loss is this many times its best.
  std::optional<double> early_stop_threshold = 4;
  /// The last rate to try.
  double max_lr = 1;
  /// The first.
  double min_lr = 1e-8;
  /// The steps in which the rate grows from the least to the greatest, by equal factors.
  Count num_training = 100;
};

struct LrFindResult {
  /// Smoothed.
  std::vector<double> losses = {};
  /// The rate of each loss.
  std::vector<double> rates = {};
  /// Where the loss falls fastest, leaving out the first ten steps; empty if there are too few.
  std::optional<double> suggestion = std::nullopt;
};

struct ScaleBatchSizeOptions {
  /// Whether to bisect between the last size that fitted and the first that did not.
  bool bisect = false;
  /// The first size to try; each later one is twice the last.
  Count init_val = 2;
  /// The largest size to try.
  Count max_val = 8192;
  /// The optimizer steps that a size must get through.
  Count steps_per_trial = 3;
};

namespace detail {
LrFindResult lr_find(const Trainer& trainer, ModelBase& model, const std::function<void(Trainer&)>& fit,
                     const LrFindOptions& options);
std::int64_t scale_batch_size(const Trainer& trainer, ModelBase& model,
                              const std::function<bool(Trainer&, std::int64_t)>& fit,
                              const ScaleBatchSizeOptions& options);
}  // namespace detail

/// `data` is a training loader or a data module.
template <class AnyModel, class Data>
LrFindResult lr_find(const Trainer& trainer, AnyModel& model, Data&& data,
                     const LrFindOptions& options = {}) {
  return detail::lr_find(
      trainer, model, [&](Trainer& trial) { trial.fit(model, std::forward<Data>(data)); }, options);
}

/// The largest batch size that does not run out of memory, up to that of the whole dataset. `make_loader`
/// takes a batch size. It runs in this process, on one device. Linux may kill a process before an allocation
/// on the CPU fails.
template <class AnyModel, std::invocable<std::int64_t> MakeLoader>
std::int64_t scale_batch_size(const Trainer& trainer, AnyModel& model, const MakeLoader& make_loader,
                              const ScaleBatchSizeOptions& options = {}) {
  const auto fit = [&](Trainer& trial, std::int64_t size) {
    const auto loader = make_loader(size);
    trial.fit(model, loader);
    return loader.size() != 1;
  };
  return detail::scale_batch_size(trainer, model, fit, options);
}

}  // namespace fulmen
