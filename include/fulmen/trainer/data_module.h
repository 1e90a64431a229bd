#pragma once

#include <functional>
#include <initializer_list>
#include <vector>

#include <fulmen/data/loader.h>
#include <fulmen/trainer/context.h>
#include <fulmen/trainer/hooks.h>

namespace fulmen {

/// One evaluation loader, or several in braces or a vector.
template <class Batch>
class Loaders {
 public:
  Loaders() = default;
  /// One loader, or a list of them.
  Loaders(const Loader<Batch>& one) : Loaders(std::vector{one}) {}
  Loaders(std::initializer_list<Loader<Batch>> several) : Loaders(std::vector(several)) {}
  Loaders(const std::vector<Loader<Batch>>& several) {
    for (const Loader<Batch>& loader : several) sources_.push_back(loader.detail_source());
  }

  /// For Fulmen's own use.
  const std::vector<detail::SourcePtr>& detail_sources() const { return sources_; }

 private:
  std::vector<detail::SourcePtr> sources_;
};

/// A dataset's loaders in one place, with hooks and registered state like a callback's. The loaders are asked
/// for on every rank, after `prepare_data` and `setup`.
template <class TrainBatch = torch::data::Example<>, class EvalBatch = TrainBatch>
class DataModule : public Hooks {
 public:
  /// The data that `fit` trains on.
  virtual Loader<TrainBatch> train_dataloader(Context&) {
    throw Error(state_key(), " has no train_dataloader; override it to use fit");
  }
  /// The data of `validate`, and of a fit's validations.
  virtual Loaders<EvalBatch> val_dataloader(Context&) { return {}; }
  /// The data of `test`.
  virtual Loaders<EvalBatch> test_dataloader(Context&) { return {}; }
  /// The data of `predict`.
  virtual Loaders<EvalBatch> predict_dataloader(Context&) { return {}; }
};

namespace detail {

/// Where a call gets its data, with the batch types erased.
struct DataPlan {
  std::function<std::vector<SourcePtr>(Context&)> evaluation = {};
  Hooks* module = nullptr;
  std::function<SourcePtr(Context&)> training = {};
};

template <class Batch>
DataPlan plan_data(const Loaders<Batch>& evaluation, const SourcePtr& training = nullptr) {
  return {.evaluation = [sources = evaluation.detail_sources()](Context&) { return sources; },
          .training = [training](Context&) { return training; }};
}

template <class TrainBatch, class EvalBatch>
DataPlan plan_data(DataModule<TrainBatch, EvalBatch>& data) {
  const auto evaluation = [&data](Context& ctx) {
    if (ctx.stage() == Stage::test) return data.test_dataloader(ctx).detail_sources();
    if (ctx.stage() == Stage::predict) return data.predict_dataloader(ctx).detail_sources();
    return data.val_dataloader(ctx).detail_sources();
  };
  return {.evaluation = evaluation, .module = &data, .training = [&data](Context& ctx) {
            return data.train_dataloader(ctx).detail_source();
          }};
}

}  // namespace detail
}  // namespace fulmen
