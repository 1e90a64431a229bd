#pragma once

#include <memory>
#include <type_traits>
#include <utility>

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/collectives.h>
#include <fulmen/trainer/data_module.h>
#include <fulmen/trainer/logger.h>
#include <fulmen/trainer/model.h>
#include <fulmen/trainer/options.h>
#include <fulmen/trainer/results.h>
#include <fulmen/trainer/stepper.h>

namespace fulmen {

/// Runs the loops. It checks its options at once, and starts other ranks when they are first needed. Under
/// `ddp_spawn`, the rank queries and collectives are those of the caller, which is a group of one.
class Trainer final : public Collectives {
  template <class Batch>
  using EvalLoaders = std::type_identity_t<Loaders<Batch>>;

 public:
  using Options = TrainerOptions;

  explicit Trainer(Options options = {});
  Trainer(Trainer&& other) noexcept;
  Trainer& operator=(Trainer&& other) noexcept;
  ~Trainer();

  /// Makes a callback or a logger, which lives as long as the Trainer.
  template <class T>
  T& add(const typename T::Options& options) {
    return add(std::make_shared<T>(options));
  }
  template <class T, class... Arguments>
    requires std::constructible_from<T, Arguments...>
  T& add(Arguments&&... arguments) {
    return add(std::make_shared<T>(std::forward<Arguments>(arguments)...));
  }
  /// Shares one that exists. The leading parameter keeps `add<T>({})` from meaning this.
  template <int = 0, class T>
  T& add(const std::shared_ptr<T>& made) {
    adopt(made);
    return *made;
  }

  /// Lets go of all callbacks and loggers that have been added.
  void clear();

  /// Trains. Each call is a new run from the model's present weights, unless `ckpt_path` continues one.
  template <class Batch, class EvalBatch>
  FitResult fit(Model<Batch, EvalBatch>& model, const Loader<Batch>& train, const EvalLoaders<EvalBatch>& val,
                const RunOptions& options = {}) {
    return run(Stage::fit, model, detail::plan_data(val, train.detail_source()), options);
  }
  template <class Batch, class EvalBatch>
  FitResult fit(Model<Batch, EvalBatch>& model, const Loader<Batch>& train, const RunOptions& options = {}) {
    return fit(model, train, Loaders<EvalBatch>(), options);
  }
  template <class Batch, class EvalBatch>
  FitResult fit(Model<Batch, EvalBatch>& model, DataModule<Batch, EvalBatch>& data,
                const RunOptions& options = {}) {
    return run(Stage::fit, model, detail::plan_data(data), options);
  }

  /// These evaluate each sample once, whatever the number of ranks. They log to the folder of the last fit.
  template <class Batch, class EvalBatch>
  EvalResult validate(Model<Batch, EvalBatch>& model, const EvalLoaders<EvalBatch>& loaders,
                      const RunOptions& options = {}) {
    return evaluate(Stage::validate, model, detail::plan_data(loaders), options);
  }
  template <class Batch, class EvalBatch>
  EvalResult test(Model<Batch, EvalBatch>& model, const EvalLoaders<EvalBatch>& loaders,
                  const RunOptions& options = {}) {
    return evaluate(Stage::test, model, detail::plan_data(loaders), options);
  }
  template <class Batch, class EvalBatch>
  EvalResult predict(Model<Batch, EvalBatch>& model, const EvalLoaders<EvalBatch>& loaders,
                     const RunOptions& options = {}) {
    return evaluate(Stage::predict, model, detail::plan_data(loaders), options);
  }
  template <class Batch, class EvalBatch>
  EvalResult validate(Model<Batch, EvalBatch>& model, DataModule<Batch, EvalBatch>& data,
                      const RunOptions& options = {}) {
    return evaluate(Stage::validate, model, detail::plan_data(data), options);
  }
  template <class Batch, class EvalBatch>
  EvalResult test(Model<Batch, EvalBatch>& model, DataModule<Batch, EvalBatch>& data,
                  const RunOptions& options = {}) {
    return evaluate(Stage::test, model, detail::plan_data(data), options);
  }
  template <class Batch, class EvalBatch>
  EvalResult predict(Model<Batch, EvalBatch>& model, DataModule<Batch, EvalBatch>& data,
                     const RunOptions& options = {}) {
    return evaluate(Stage::predict, model, detail::plan_data(data), options);
  }

  /// Starts a fit for a program that owns its loop.
  template <class Batch, class EvalBatch>
  Stepper<Batch, EvalBatch> stepper(Model<Batch, EvalBatch>& model, const RunOptions& options = {}) {
    return {*state_, model, options};
  }

  /// Collective. Writes the checkpoint of the fit that has returned last, and returns the file's absolute
  /// name. The model and the data module must still exist. If their state has changed since, it warns. For
  /// this call, the Trainer holds on to the optimizers' state until its next fit.
  std::filesystem::path save_checkpoint(const std::filesystem::path& path, const SaveOptions& options = {});

  /// As the last call left them.
  const Metrics& callback_metrics() const;
  /// The options that it runs with.
  const Options& options() const;

 private:
  void adopt(std::shared_ptr<Callback> callback);
  void adopt(std::shared_ptr<Logger> logger);
  FitResult run(Stage stage, ModelBase& model, const detail::DataPlan& data, const RunOptions& options);
  EvalResult evaluate(Stage stage, ModelBase& model, const detail::DataPlan& data, const RunOptions& options);

  const detail::Placement& place() const override;
  detail::Group& group_for(std::string_view name) override;

  std::unique_ptr<detail::TrainerState> state_;
};

}  // namespace fulmen
