#pragma once

#include <functional>
#include <memory>

#include <torch/optim/optimizer.h>

#include "distributed/comm/group.h"

namespace fulmen::detail {

/// How gradients and the optimizers' state are spread over the ranks. Gradients travel in buckets, which
/// leave while backward is still running. No sum's order depends on earlier passes, so it is the same after a
/// resume.
class Parallelism {
 public:
  virtual ~Parallelism() = default;

  // `GradientSync` makes these calls, in this order, for a backward pass whose gradients are averaged.

  /// Only if the parameters differ from those of the last pass. They are last first, and `loss` may be
  /// undefined. It can be collective.
  virtual void plan_buckets(const std::vector<at::Tensor>& parameters, const at::Tensor& loss) = 0;
  virtual void begin_pass() = 0;
  /// Backward is done with that parameter. Returns whether it has a gradient on this rank.
  virtual bool take_gradient(std::size_t index) = 0;
  /// Starts the buckets that are complete. If it `may_wait`, that can be collective.
  virtual void start_buckets(bool may_wait) = 0;
  /// After an exchange. `used` says which parameters have a gradient on any rank.
  virtual void finish_pass(const std::vector<bool>& used) = 0;

  /// Whether a rank has room for gradients of its own, so that the passes of an accumulation need no sync.
  virtual bool keeps_whole_gradients() const = 0;
  /// Takes over the state that an optimizer was made with.
  virtual void adopt(torch::optim::Optimizer& optimizer) = 0;
  /// Runs `work`, which steps the optimizer. Afterwards every rank has the new weights.
  virtual void step(torch::optim::Optimizer& optimizer, const std::function<void()>& work) = 0;
  /// Whether a failure has left such a step half done.
  virtual bool is_torn() const { return false; }
  /// A tensor that is the same on all ranks, as this rank keeps a gradient or a state of `parameter`.
  virtual at::Tensor place(const at::Tensor& tensor, const at::Tensor& parameter) = 0;
};

/// Every rank has all gradients and all state.
std::unique_ptr<Parallelism> make_replicated(Group& group);

}  // namespace fulmen::detail
