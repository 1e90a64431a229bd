#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/context.h>

namespace fulmen {

enum class PruningFn : std::uint8_t {
  /// Removes the smallest weights.
  l1_unstructured,
  /// Removes weights at random.
  random_unstructured,
  /// Removes the slices along `pruning_dim` that have the smallest norm, from one tensor at a time.
  ln_structured,
  /// Removes such slices at random.
  random_structured,
};

/// How much a round removes: a fraction of what is left (`0.5`), a count (`100`), or a function of the epoch
/// that returns either.
class PruneAmount {
 public:
  /// A share of the remaining weights, a count of them, or a function of the epoch.
  PruneAmount(double fraction);
  template <std::integral Integer>
  PruneAmount(Integer count) : PruneAmount(Count(count)) {}
  explicit PruneAmount(Count count);
  template <std::invocable<std::int64_t> Schedule>
  PruneAmount(Schedule schedule)
      : choose_([schedule](std::int64_t epoch, std::int64_t left) {
          return PruneAmount(schedule(epoch)).of(epoch, left);
        }) {}

  /// The number to remove of the `left` that remain. Halves round to even, as in PyTorch.
  std::int64_t of(std::int64_t epoch, std::int64_t left) const { return choose_(epoch, left); }

 private:
  std::function<std::int64_t(std::int64_t, std::int64_t)> choose_;
};

struct ModelPruningOptions {
  /// What a round removes: a fraction of what is left, a count, or a function of the epoch that gives either.
  PruneAmount amount = 0.5;
  /// Whether there is a round in that epoch. If it is empty, there always is.
  std::function<bool(std::int64_t epoch)> apply_pruning = {};
  /// Whether the masks end with the fit. If not, they hold through later fits with this callback. Either way,
  /// the model and its checkpoints have plain pruned weights under their ordinary names.
  bool make_pruning_permanent = true;
  /// Each is a parameter's full name ("fc1.weight") or its last part ("weight").
  std::vector<std::string> parameter_names = {"weight", "bias"};
  /// If false, a round follows each validation of the fit, except the sanity check.
  bool prune_on_train_epoch_end = true;
  /// Required by the structured methods.
  std::optional<Count> pruning_dim = std::nullopt;
  /// Whether single weights or whole slices go, and whether by size or by chance.
  PruningFn pruning_fn = PruningFn::l1_unstructured;
  /// Required by `ln_structured`.
  std::optional<double> pruning_norm = std::nullopt;
  /// Whether rewinding draws each weight anew from its tensor's first values.
  bool resample_parameters = false;
  /// Scores each element, in place of its magnitude; the lowest go. It runs on rank 0.
  std::function<at::Tensor(const std::string& name, const at::Tensor& parameter)> score = {};
  /// Narrows the choice of `parameter_names`.
  std::function<bool(const std::string& name, const at::Tensor& parameter)> select = {};
  /// Whether unstructured methods rank all tensors together. Structured ones never do.
  bool use_global_unstructured = true;
  /// Whether training goes on after a round from the first values of what is left. The round that ends a fit
  /// leaves the trained ones.
  bool use_lottery_ticket_hypothesis = true;
  /// Prints `report` after each round.
  bool verbose = false;
};

/// Prunes in rounds during `fit`, and holds pruned weights at exactly zero. Rank 0 picks them for all.
/// A round comes after the checkpoints, so those have the weights that were scored.
class ModelPruning : public Callback {
 public:
  using Options = ModelPruningOptions;
  explicit ModelPruning(Options options = {});

  /// By parameter: true where a weight is kept. They can be read until the next fit.
  const std::map<std::string, at::Tensor>& masks() const { return masks_; }
  /// The share of the chosen parameters that is pruned.
  double sparsity() const;
  /// A table of that, by parameter.
  std::string report() const;

  Value save_state() const override;
  void load_state(const Value& state) override;

  void setup(Context& ctx) override;
  void on_fit_start(Context& ctx) override;
  void on_train_batch_start(Context& ctx) override;
  void on_before_optimizer_step(Context& ctx) override;
  void on_after_optimizer_step(Context& ctx) override;
  void on_validation_epoch_end(Context& ctx) override;
  void on_train_epoch_end(Context& ctx) override;
  void on_scores_recorded(Context& ctx) override;

 private:
  struct Target {
    std::string name;
    at::Tensor parameter;
    at::Tensor pruned;
  };

  bool structured() const;
  /// For the latest round.
  at::Generator generator() const;
  void choose(std::int64_t epoch, at::Generator& draws);
  at::Tensor scores(const Target& target, at::Generator& draws) const;
  void mask_all_copies(const Context& ctx) const;

  Options options_;
  std::vector<Target> targets_;
  std::map<std::string, at::Tensor> masks_;
  std::map<std::string, at::Tensor> first_values_;
  std::int64_t rounds_ = 0;
  std::uint64_t seed_ = 0;
  struct Due {
    bool round = false;
    bool rewind = false;
    FULMEN_FIELDS(round, rewind)
  } due_;
};

}  // namespace fulmen
