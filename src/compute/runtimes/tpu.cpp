#include "compute/runtimes/tpu.h"

#include <deque>

#include "base/core/backward_thread.h"
#include "base/core/messages.h"
#include "compute/runtimes/host_reads.h"
#include "compute/runtimes/torch_tpu.h"
#include "compute/runtimes/tpu_collectives.h"
#include "compute/runtimes/tpu_slice.h"

namespace fulmen::detail {
namespace {

/// Operators are recorded during a step, and run as one XLA program at its end.
class Tpu final : public Accelerator {
 public:
  Tpu() : Accelerator(at::kPrivateUse1) {}

  std::optional<std::string> why_unavailable() const override {
    std::optional<std::string> why = torch_tpu::why_unavailable();
    if (auto_device_count() > 0) return why;
    return concat("this machine shows no TPU of v4 or later in /sys/bus/pci/devices and /dev/vfio",
                  why ? ", and " + *why : "; in a container, pass /dev/vfio in");
  }

  int auto_device_count() const override { return static_cast<int>(visible_tpu_chips().size()); }

  void prepare(const DeviceRequest& request) override {
    if (request.precision == Precision::fp64) {
      throw Error("Trainer: precision is fp64, which a TPU only imitates, with fewer bits; use fp32");
    }
    if (request.precision == Precision::fp16_mixed) {
      throw Error("Trainer: precision is fp16_mixed, for which TorchTPU lacks the kernels; use bf16_mixed");
    }
    rounds_products_ = request.allow_tf32.value_or(false);
    start_tpu_slice(request);
    compiles_ = torch_tpu::counts().compiles;
  }

  at::Device select_device(int index) override {
    if (torch_tpu::started_ranks() == 0) prepare({.index = index});  // The program's own call.
    return torch_tpu::device();
  }

  std::shared_ptr<void> enter() override {
    return std::make_shared<Scope>(torch_tpu::record_operators(rounds_products_));
  }

  at::Tensor transfer(const at::Tensor& tensor, const at::Device& device) override {
    at::Tensor moved = tensor.to(device);
    reads_.note_transfer(tensor, moved);
    return moved;
  }

  void run_step(const std::function<void()>& step) override { reads_.serve(step); }

  void end_of_step(const at::Device& /*device*/) override {
    queued_.push_back(torch_tpu::run_recorded());
    if (queued_.size() > most_queued) {
      queued_.front().synchronize();
      queued_.pop_front();
    }
    watch_compiles();
  }

  c10::intrusive_ptr<c10d::Backend> collective_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                       int world_size) override {
    return make_tpu_collectives(store, rank, world_size);
  }

  std::optional<at::Generator> generator(const at::Device& device) override {
    // Asking would start TorchTPU without the other ranks.
    if (torch_tpu::started_ranks() == 0 || device.index() > 0) return std::nullopt;
    return Accelerator::generator(device);
  }

  Metrics device_stats(const at::Device& device) override {
    // A thread of TorchTPU's counts each program, so it may not have come to the last one.
    torch_tpu::run_recorded().synchronize();
    Metrics stats = Accelerator::device_stats(device);
    const auto [programs, compiles] = torch_tpu::counts();
    stats["programs"] = static_cast<double>(programs);
    stats["compiles"] = static_cast<double>(compiles);
    return stats;
  }

 private:
  /// The host may record a few steps ahead of the chip. Each of them holds its batch in the chip's memory.
  static constexpr std::size_t most_queued = 6;
  /// Well above what the first steps, short last batches and validation take together.
  static constexpr int too_many_compiling_steps = 30;

  struct Scope {
    explicit Scope(std::shared_ptr<void> given) : recording(std::move(given)) {}
    std::shared_ptr<void> recording;
    BackwardOnThisThread backward;
  };

  void watch_compiles() {
    const std::int64_t compiles = torch_tpu::counts().compiles;
    if (std::exchange(compiles_, compiles) == compiles || ++compiling_steps_ != too_many_compiling_steps)
      return;
    rank_zero_warn(
        concat("the TPU has compiled a new program in ", compiling_steps_,
               " steps, as it must for each new shape; pad the batches to a few fixed lengths, and "
               "use masks in place of indexing by value"));
  }

  bool rounds_products_ = false;
  HostReads reads_{torch_tpu::have_one_buffer};
  std::deque<c10::Event> queued_;
  std::int64_t compiles_ = 0;
  int compiling_steps_ = 0;
};

}  // namespace

std::shared_ptr<Accelerator> make_tpu() {
  return std::make_shared<Tpu>();
}

}  // namespace fulmen::detail
