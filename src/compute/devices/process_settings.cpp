#include "compute/devices/process_settings.h"

#include <cstdlib>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/anomaly_mode.h>

#include "base/core/environment.h"
#include "distributed/launch/advice.h"
#include "distributed/launch/signals.h"
#include "distributed/launch/slurm.h"

namespace fulmen::detail {

ProcessSettings::ProcessSettings(const TrainerOptions& options, Group& group) {
  group.set_in_call(true);
  undo_.emplace_back([&group] { group.set_in_call(false); });

  if (options.manage_threads && group.place().local_size > 1 && !variable("OMP_NUM_THREADS")) {
    const int threads = at::get_num_threads();
    undo_.emplace_back([threads] { at::set_num_threads(threads); });
    at::set_num_threads(std::clamp(static_cast<int>(group.core_share()), 1, threads));
  }
  if (options.detect_anomaly) {
    using torch::autograd::AnomalyMode;
    undo_.emplace_back([was = AnomalyMode::is_enabled()] { AnomalyMode::set_enabled(was); });
    AnomalyMode::set_enabled(true);
  }
  at::Context& context = at::globalContext();
  if (options.deterministic) {
    undo_.emplace_back([&context, was = context.deterministicAlgorithms(),
                        warn = context.deterministicAlgorithmsWarnOnly()] {
      context.setDeterministicAlgorithms(was, warn);
    });
    setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8",
           /*replace=*/0);  // cuBLAS has no other switch.
    context.setDeterministicAlgorithms(true, false);
  }
  if (options.allow_tf32) {
    const auto allows = [&](at::Float32Op op) {
      return context.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
    };
    undo_.emplace_back(
        [&context, cublas = allows(at::Float32Op::MATMUL), cudnn = allows(at::Float32Op::CONV)] {
          context.setAllowTF32CuBLAS(cublas);
          context.setAllowTF32CuDNN(cudnn);
        });
    context.setAllowTF32CuBLAS(*options.allow_tf32);
    context.setAllowTF32CuDNN(*options.allow_tf32);
  }
  if (options.benchmark || options.deterministic) {
    undo_.emplace_back([&context, was = context.benchmarkCuDNN()] { context.setBenchmarkCuDNN(was); });
    context.setBenchmarkCuDNN(options.benchmark.value_or(false));
  }
}

ProcessSettings::~ProcessSettings() {
  for (const auto& undo : undo_) undo();
}

std::vector<int> signals_to_catch(const TrainerOptions& options) {
  if (!options.handle_signals) return {};
  if (under_srun_torchrun()) SignalCatcher::expect_repeats();  // From SLURM, and again from the agent.
  if (options.requeue_signal != 0 && slurm_job()) return {SIGINT, SIGTERM, options.requeue_signal};
  return {SIGINT, SIGTERM};
}

}  // namespace fulmen::detail
