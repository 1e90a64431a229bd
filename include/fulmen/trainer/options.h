#pragma once

#include <chrono>
#include <csignal>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include <fulmen/core/options.h>
#include <fulmen/core/value.h>
#include <fulmen/devices/accelerator.h>
#include <fulmen/devices/precision.h>
#include <fulmen/distributed/job.h>

// Fields are in alphabetical order, which designated initializers must follow.
namespace fulmen {

enum class ClipAlgorithm : std::uint8_t {
  /// Scales all gradients down together, to that 2-norm.
  norm,
  /// Clamps each element.
  value,
};

struct TrainerOptions {
  /// "auto" is the best kind of device that is present. The model moves there for the call, and back after
  /// it.
  AcceleratorChoice accelerator = {};
  /// The optimizer steps every this many batches, and at the end of the epoch, on the mean of their losses.
  Count accumulate_grad_batches = 1;
  /// Whether a GPU may round the factors of float32 products and convolutions to 10 bits, which is several
  /// times as fast. Left unset, it is as LibTorch has it: by default, in cuDNN only.
  std::optional<bool> allow_tf32 = std::nullopt;
  /// Sets cuDNN's search for the fastest algorithms, for the length of the call.
  std::optional<bool> benchmark = std::nullopt;
  /// Whether every rank gets rank 0's buffers after each optimizer step. Constant buffers do not need it.
  bool broadcast_buffers = true;
  /// Stores parameters and batches of four dimensions channels-last. Convolutions get faster; `view` may
  /// fail. On the CPU, an exported model gets most of that gain without it.
  bool channels_last = false;
  /// Whether a loss or a weight that is NaN or infinite ends the fit, before any checkpoint has it.
  bool check_finite = true;
  /// Validates only in every n-th epoch. If it is empty, `val_check_interval` counts batches across epochs.
  std::optional<Count> check_val_every_n_epoch = 1;
  /// The ranks to train on, for a program that has them already: `mpi_communicator(comm)`. They all meet in
  /// the Trainer's constructor.
  std::optional<Communicator> communicator = std::nullopt;
  /// Makes steps on the CPU faster, with fused operators and a planned backward pass. It needs no compiler,
  /// and results differ by rounding only.
  bool compile = false;
  /// Where run folders go.
  std::filesystem::path default_root_dir = "runs";
  /// Makes backward throw at the operation that first gives a NaN. It is slow.
  bool detect_anomaly = false;
  /// Allows deterministic algorithms only, for the length of the call.
  bool deterministic = false;
  /// The ranks on each node: a count, a list of devices or `Devices::all()`. Left unset, it is 1, or what a
  /// launcher has started.
  Devices devices = {};
  /// These add a `ModelCheckpoint`, a `ModelSummary` and a `ProgressBar`, unless you add your own.
  bool enable_checkpointing = true;
  bool enable_model_summary = true;
  bool enable_progress_bar = true;
  /// Runs this many batches of each loop, with no sanity check, loggers, checkpoints or early stopping.
  int fast_dev_run = 0;
  /// On several ranks, lets a parameter go without a gradient. Otherwise that is an error.
  bool find_unused_parameters = false;
  /// Steps plain `SGD`, `Adam` and `AdamW` with ATen's fused kernels. Results differ by rounding only.
  bool fused_optimizers = true;
  /// Whether `gradient_clip_val` limits the `norm` of all gradients together, or each `value`.
  ClipAlgorithm gradient_clip_algorithm = ClipAlgorithm::norm;
  /// The limit to which gradients are clipped before each optimizer step.
  std::optional<double> gradient_clip_val = std::nullopt;
  /// Whether autograd records in validation, test and predict steps, as a model needs that differentiates
  /// there: a force field, or a physics-informed network.
  bool gradients_in_evaluation = false;
  /// Whether SIGINT, SIGTERM and SLURM's warning make `fit` save a checkpoint before they take effect.
  bool handle_signals = true;
  /// These say how much of each loader is used. A limit of 0 skips that loop.
  BatchAmount limit_predict_batches = fraction(1);
  BatchAmount limit_test_batches = fraction(1);
  BatchAmount limit_train_batches = fraction(1);
  BatchAmount limit_val_batches = fraction(1);
  /// Loggers get the step metrics of every n-th optimizer step; 0 means never.
  Count log_every_n_steps = 50;
  /// Adds the CSV, TensorBoard and SVG loggers, apart from those that you add yourself.
  bool logger = true;
  /// Shares the cores out among a machine's ranks for the length of the call, unless OMP_NUM_THREADS is set.
  bool manage_threads = true;
  /// A limit on epochs; -1 is none. If no maximum at all is set, it is 1000.
  std::optional<Count> max_epochs = std::nullopt;
  /// A limit on `global_step`; -1 is none.
  std::optional<Count> max_steps = std::nullopt;
  /// A limit on training time, that before a resume included.
  std::optional<std::chrono::duration<double>> max_time = std::nullopt;
  /// These hold back a stop request, and nothing else. `min_steps` alone makes `min_epochs` 1.
  std::optional<Count> min_epochs = std::nullopt;
  std::optional<Count> min_steps = std::nullopt;
  /// The interface for traffic between nodes, such as "ib0", or several, as in "ib0,ib1". By default, the one
  /// that leads to rank 0.
  std::string network_interface = {};
  /// The machines in the job. Left unset, it is 1, or what a launcher has started.
  std::optional<Count> num_nodes = std::nullopt;
  /// Validation batches to run before training, with their metrics thrown away; -1 is all.
  Count num_sanity_val_steps = 2;
  /// Replaces the training and validation limits, and turns shuffling off.
  std::optional<BatchAmount> overfit_batches = std::nullopt;
  /// `fp32`, `fp64`, `bf16_true`, `bf16_mixed` or `fp16_mixed`.
  Precision precision = Precision::fp32;
  /// Measures where the time goes, prints it, and returns it in `FitResult::profile`.
  bool profiler = false;
  /// Asks the data module for its loaders again every n epochs; 0 means never.
  Count reload_dataloaders_every_n_epochs = 0;
  /// A URL such as "s3://bucket/path", under which a thread keeps a copy of the run's folder. "last" and
  /// "best" fetch the run from there if need be. The program must link `fulmen::arrow`.
  std::string remote_dir = {};
  /// For a program that has ranks already, and no `communicator`.
  std::optional<Rendezvous> rendezvous = std::nullopt;
  /// Under SLURM, the signal that makes the job save and requeue itself; 0 is none.
  int requeue_signal = SIGUSR1;
  /// The run's folder under the root. By default the next free "version_N", or "slurm_JOB".
  std::string run_name = {};
  /// If false, checkpoints leave out the frozen parameters that the fit has not changed. They record their
  /// checksums, and load only into a model that has the same values there.
  bool save_frozen_weights = true;
  /// With `optimizer`, each rank holds only its shard of the gradients and of the optimizers' state.
  Shard shard = Shard::none;
  /// How several ranks start: `ddp` runs the program again for each, and `ddp_spawn` forks them for each
  /// call.
  Strategy strategy = Strategy::ddp;
  /// Whether each batch norm in `training_step` uses the samples of all ranks, as one process would.
  bool sync_batchnorm = true;
  /// How long a rank waits for another that is alive, before it ends the job.
  std::chrono::duration<double> timeout = std::chrono::minutes(30);
  /// Gives float32 products, convolutions, attention, norms and activations to Fulmen's own kernels, on a
  /// processor with AVX2 or AVX-512. Results differ by rounding only.
  bool tuned_kernels = true;
  /// How often to validate within an epoch. A time, such as `std::chrono::minutes(10)`, counts training time
  /// across epochs. The fit then does not validate at each epoch's end. A stepper ignores this.
  BatchInterval val_check_interval = fraction(1);
};

struct RunOptions {
  /// A checkpoint's path, "best" or "last". `fit` continues from it; evaluation loads its weights into the
  /// model. The two words speak of the run that `run_name` names, or else of the newest one with the same
  /// model, data, hyperparameters and seed. If that has no "last", `fit` starts afresh.
  std::filesystem::path ckpt_path = {};
  /// For an evaluation of "best" or "last": if there is no such run, the model keeps its weights.
  bool may_lack_run = false;
  /// For a program with an interpreter: reads the chosen file again, on rank 0, with the Python objects that
  /// Fulmen's own reader leaves out. If it returns nothing, Fulmen's reading stands.
  std::function<Value(const std::filesystem::path&)> read_objects = {};
};

}  // namespace fulmen
