#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <fulmen/data/batch.h>
#include <fulmen/metrics/metric.h>
#include <fulmen/optim/optimizers.h>
#include <fulmen/trainer/collectives.h>
#include <fulmen/trainer/options.h>
#include <fulmen/trainer/results.h>

namespace fulmen {

class ModelBase;
namespace detail {
struct Run;
}

/// Which of the Trainer's entry points is running.
enum class Stage : std::uint8_t {
  /// `fit` or a stepper, with the validations within it.
  fit,
  /// A call of `validate`.
  validate,
  /// A call of `test`.
  test,
  /// A call of `predict`.
  predict,
};

struct LogOptions {
  /// With several evaluation loaders, whether the name gets "/dataloader_idx_N". If not, they share one
  /// value.
  bool add_dataloader_idx = true;
  /// The value's weight in a mean. By default, the batch's `loss_weight`.
  std::optional<Count> batch_size = std::nullopt;
  /// Whether loggers get it.
  bool logger = true;
  /// Whether it is reduced over the epoch. By default it is, except in a training batch.
  std::optional<bool> on_epoch = std::nullopt;
  /// Whether each step's value is logged, as it is by default in a training batch. With both, the names are
  /// "NAME_step" and "NAME_epoch", and `callback_metrics` has the later of the two as "NAME" too.
  std::optional<bool> on_step = std::nullopt;
  /// Whether the progress bar shows it.
  bool prog_bar = false;
  /// How values are combined, across batches and across ranks.
  Reduce reduce_fx = Reduce::mean;
};

enum class SaveTiming : std::uint8_t {
  /// The file is on the disk when the call returns.
  now,
  /// It is written when the current hook has run for all callbacks and the model.
  after_hook,
  /// The state is copied at that moment, and a thread writes it while training goes on.
  background,
};

struct SaveOptions {
  /// With an `owner`: the epoch, the metrics and the score that `saved_files` is to give for the file.
  CheckpointInfo info = {};
  /// If false, a name that is taken gets "-v1", "-v2" and so on, unless its file is among `replaces`.
  bool overwrite = true;
  /// For a callback that keeps some of its files: a name by which it knows them after a resume.
  std::string owner = {};
  /// Files to delete once the new one is safe. With an `owner`, only those go that this run has written, and
  /// never one that was given as `ckpt_path`.
  std::vector<std::filesystem::path> replaces = {};
  /// When the state is taken and written: `now`, `after_hook` or in the `background`.
  SaveTiming timing = SaveTiming::now;
  /// Leaves out what only a resume needs.
  bool weights_only = false;
};

struct BackwardOptions {
  /// Keeps the graph for another backward pass.
  bool retain_graph = false;
  /// Whether gradients are averaged across ranks. Turn it off for all but the last pass of an accumulation.
  bool sync = true;
};

struct TransferOptions {
  /// Leaves each tensor's type as it is, whatever `precision` is. A target then stays exact under
  /// `bf16_true`.
  bool keep_type = false;
};

/// The latest value of a metric.
struct Measurement {
  /// The training batches that the run had seen when it was measured.
  std::int64_t batches = 0;
  /// Whether it speaks of the present weights: there has been no batch since, and for a validation's value no
  /// other change.
  bool current = false;
  /// The latest value.
  double value = 0;
};

/// All that a step or a hook sees of the run. Only the collectives, and the calls that say so, communicate.
class Context final : public Collectives {
 public:
  explicit Context(detail::Run& run) : run_(run) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  // Metrics and outputs

  /// Records a number, or a tensor of one element. It is reduced across ranks by name, so ranks may log
  /// different names. A step's values are in `callback_metrics` from `on_train_batch_end` on, an epoch's from
  /// its end on.
  void log(const std::string& name, const at::Tensor& value, const LogOptions& options = {});
  void log(const std::string& name, double value, const LogOptions& options = {});
  /// A `Metric` is logged on epoch.
  void log(const std::string& name, Metric metric, const LogOptions& options = {});
  /// Logs each of the values.
  void log_dict(const Metrics& values, const LogOptions& options = {});

  /// These pass rank 0's data to the loggers that take it. An image is HW or CHW, in bytes or from 0 to 1.
  void log_histogram(const std::string& name, const at::Tensor& values);
  void log_image(const std::string& name, const at::Tensor& image);
  void log_text(const std::string& name, const std::string& text);

  /// In an evaluation batch: keeps a copy of `rows`, to be joined with all others along the first dimension.
  void collect(const std::string& name, const at::Tensor& rows);
  /// What the last evaluation collected, from its `on_*_epoch_end` on.
  const Outputs& outputs() const;
  /// In an evaluation batch: hands over what this batch has collected, which then is not in the outputs.
  Outputs take_collected();

  /// The latest value of everything that was logged.
  const Metrics& callback_metrics() const;
  /// Those that were logged with `prog_bar`.
  Metrics progress_bar_metrics() const;
  /// Collective. One of those with its age, if it has been logged; what this step's hooks have logged counts.
  std::optional<Measurement> measurement(std::string_view name);
  /// Collective. `callback_metrics` without those that a validation has measured on other weights.
  Metrics current_metrics();
  /// The first `Hooks::score_monitor` of the call, unless a callback ranks checkpoints by its own.
  std::optional<Monitor> score_monitor() const;
  /// Whether a name that is missing so far may be that of a validation metric, and so is no mistake.
  bool awaits_validation_for(std::string_view name) const;

  /// In a step: what its loss is a mean of, such as the number of tokens. The gradient is that of the mean of
  /// all batches and ranks of an optimizer step, with these weights, and logged means have them too. With 0,
  /// the batch is left out, even if its loss is NaN. Under manual optimization, call it before `backward`.
  void set_loss_weight(double weight);
  void set_loss_weight(const at::Tensor& weight);
  /// By default, `batch_size`.
  double loss_weight() const;

  // Where the run stands

  /// The call of the Trainer that is running.
  Stage stage() const;
  /// Whether that call is `stepper`, so that the caller has the loop.
  bool is_stepper() const;
  /// Whether this is the short validation before training.
  bool sanity_checking() const;
  /// The epochs that have ended.
  std::int64_t current_epoch() const;
  /// The training steps so far that updated weights.
  std::int64_t global_step() const;
  /// The present batch's number in its epoch or evaluation, from 0.
  std::int64_t batch_idx() const;
  /// Its loader's number, if an evaluation has several.
  std::int64_t dataloader_idx() const;
  /// The batches that this rank has in the current epoch, or in the current evaluation loader, if that is
  /// known.
  std::optional<std::int64_t> num_batches() const;
  /// Those of each evaluation loader of the call, also while the fit is training.
  std::vector<std::optional<std::int64_t>> num_evaluation_batches() const;
  /// The optimizer steps of the whole fit. Throws if no limit makes them finite.
  std::int64_t estimated_stepping_batches() const;
  /// Whether an epoch has one validation, at its end, or none at all.
  bool validates_once_per_epoch() const;
  /// The batches that now make one optimizer step.
  std::int64_t accumulate_grad_batches() const;
  /// Whether the optimizer is waiting for more batches.
  bool accumulating() const;
  /// Training time, as rank 0 last told the others.
  std::chrono::duration<double> elapsed() const;
  /// Why the fit is ending, from `on_train_end` on.
  std::optional<StopReason> stop_reason() const;

  // What the run is made of

  /// The current batch. Throws outside batch hooks, or if it has another type.
  template <class Batch>
  Batch& batch() const {
    return any_batch().as<Batch>();
  }
  /// This rank's samples in it. It is 0, and the batch a stand-in, if the epoch ran out before this rank's
  /// turn.
  std::int64_t batch_size() const;
  /// Their places in the dataset, for a tensor or dataset loader; otherwise undefined.
  at::Tensor batch_indices() const;
  /// What `training_step` returned on this rank, detached; undefined if it returned nothing.
  const at::Tensor& loss() const;
  /// Collective. The mean of that, by `loss_weight`, over all ranks that returned one, if any did.
  std::optional<double> mean_loss();

  /// The model that the call was given.
  ModelBase& model() const;
  /// What `configure_optimizers` has returned.
  const Optimizers& optimizers() const;
  /// The callbacks that save checkpoints, apart from those that wait for an exception.
  std::int64_t num_checkpoint_callbacks() const;
  /// The Trainer's options.
  const TrainerOptions& options() const;
  /// This rank's device.
  at::Device device() const;
  /// Replaces a tensor, or each tensor of a batch, by one on that device, in the type and the layout that
  /// `precision` and `channels_last` ask for. A tensor stays in float32 if bfloat16 would change one of its
  /// values by more than a half, as it would an id or a year. The step then runs under autocast.
  template <class Batch>
  void to_device(Batch& batch, const TransferOptions& options = {}) const {
    detail::for_each_tensor(batch, [&](at::Tensor& tensor) { move_input(tensor, options); });
  }
  /// The kind of that device.
  Accelerator& accelerator() const;
  /// The run's folder on rank 0's machine. If it has no logger and no checkpoints, the root.
  const std::filesystem::path& log_dir() const;

  /// In `on_save_checkpoint` and `on_load_checkpoint`. When saving, its tensors are the live ones: replace
  /// them, and do not write to them.
  Value& checkpoint() const;
  /// As the caller gave it.
  const std::filesystem::path& ckpt_path() const;
  /// On rank 0 of a resumed fit: the checkpoints that the run had on the disk when the fit began, oldest
  /// first.
  const std::vector<SavedFile>& saved_files() const;
  /// Whether a resumed fit validates on other data, or by another loss, so that earlier scores do not count.
  bool has_new_validation() const;
  /// In `on_exception`.
  std::exception_ptr exception() const;

  // Steering

  /// Ends the fit on all ranks at the next optimizer step that `min_epochs` and `min_steps` allow.
  void request_stop(std::string reason = "a stop was requested");
  /// Takes back the request of the calling callback or model, if it is still being held back.
  void withdraw_stop();
  /// Changes the option from the next group of batches on. Every rank must do it alike.
  void set_accumulate_grad_batches(Count count);
  /// The same from the start of `epoch` on. Called in `setup`, it counts in `estimated_stepping_batches`.
  void set_accumulate_grad_batches(Count count, Count epoch);

  /// In `setup`: names tensors that take the place of the model's in the fit's validations, in a checkpoint's
  /// `state_dict` and at the end of training. The caller keeps the map alive, and may change it.
  void evaluate_with(std::map<std::string, at::Tensor>& weights);
  /// The tensor from which training goes on for that parameter, and then any other that holds a version of
  /// it.
  std::vector<at::Tensor> copies_of(const at::Tensor& parameter) const;

  /// Collective. Rank 0 writes to its `path`, and every rank gets the absolute name that it used. A resume is
  /// exact from `on_train_batch_end`, `on_validation_end` and `on_train_epoch_end`, if no later hook of that
  /// name changes state, which any `timing` but `now` ensures.
  std::filesystem::path save_checkpoint(const std::filesystem::path& path, const SaveOptions& options = {});

  /// Collective. Whether the run's latest checkpoint, or one that this hook has asked for, has the present
  /// weights. Unless `weights_only` will do, a fit must be able to resume from it.
  bool is_saved(bool weights_only);

  /// Collective. Rank 0 runs `work`, in which collectives throw, and the others wait however long it takes.
  /// Then all get its exception, or its parameters and buffers.
  void on_rank_zero(std::string_view name, const std::function<void()>& work);

  /// Gives a parameter new contents of any shape. Row i of its optimizer state becomes the old row
  /// `source[i]`, or zero where that is -1; with no `source`, all of it is zero. Every rank must do it alike.
  void replace_parameter(const at::Tensor& parameter, const at::Tensor& contents,
                         const at::Tensor& source = {});

  /// Collective. Under `Shard::optimizer`, a copy of the whole of a gradient or of a tensor of an optimizer's
  /// state. Any other tensor comes back as it is.
  at::Tensor unsharded(const at::Tensor& tensor);

  // Manual optimization

  /// Collective. Runs backward, and averages the gradients across ranks by `loss_weight`.
  void backward(const at::Tensor& loss, const BackwardOptions& options = {});
  /// Clips the gradients of that optimizer's parameters to `limit`.
  void clip_gradients(torch::optim::Optimizer& optimizer, double limit,
                      ClipAlgorithm algorithm = ClipAlgorithm::norm);
  /// `closure`, which LBFGS needs, zeroes the gradients, calls `backward` and returns the loss.
  void step(torch::optim::Optimizer& optimizer, const std::function<at::Tensor()>& closure = {});

 private:
  const detail::Placement& place() const override;
  detail::Group& group_for(std::string_view name) override;
  const detail::AnyBatch& any_batch() const;
  void move_input(at::Tensor& tensor, const TransferOptions& options) const;

  detail::Run& run_;
};

}  // namespace fulmen
