#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/util/intrusive_ptr.h>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

/// Google's TorchTPU, which has LibTorch's kernels for TPUs. It ships no headers, so torch_tpu.cpp calls
/// internal functions of one version. No other file does.
namespace fulmen::detail::torch_tpu {

/// A process has one chip, whichever that is.
inline c10::Device device() {
  return {c10::kPrivateUse1, 0};
}

/// Whether it is in this process, by `load` or by Python's import.
bool is_loaded();
/// Whether that is its device.
inline bool has(const c10::Device& any) {
  return any.is_privateuseone() && c10::get_privateuse1_backend() == "tpu";
}
/// What is missing for `load`, and what to install. It loads nothing.
std::optional<std::string> why_unavailable();
/// Loads it, and makes it LibTorch's device "tpu". The chip stays free.
void load();

/// Takes the chip, and waits for the slice's other processes. The environment says which those are.
void start();
/// The number of processes that it has started with, or 0 if it has not. Any use of the device starts it.
int started_ranks();

/// While the result lives, operators are only recorded, and float32 products have all their bits unless
/// `rounds_products`.
std::shared_ptr<void> record_operators(bool rounds_products);
/// Runs all that has been recorded as one XLA program, without waiting for it. The event follows it.
c10::Event run_recorded();
/// Then runs what `work` records as a program of its own, which must be the same on all chips.
void run_in_lockstep(const std::function<void()>& work);

/// A clone shares its tensor's buffer on the chip, until one of them is written to.
bool have_one_buffer(const at::Tensor& one, const at::Tensor& other);

/// The XLA programs that this process has run, and how many of them it had to compile.
struct Counts {
  std::int64_t programs = 0;
  std::int64_t compiles = 0;
};
Counts counts();

/// Collective. Its collectives are operators, which are recorded like others.
std::shared_ptr<c10d::Backend> make_process_group(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                  int world_size);

}  // namespace fulmen::detail::torch_tpu
