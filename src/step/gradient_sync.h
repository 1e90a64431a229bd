#pragma once

#include <optional>
#include <vector>

#include <torch/csrc/autograd/variable.h>

#include "comm/group.h"

namespace fulmen::detail {

/// Averages gradients across ranks, in buckets that leave while backward is still running. The buckets follow
/// from the list of parameters alone, so sums have the same order after a resume.
class GradientSync {
 public:
  explicit GradientSync(Group& group) : group_(group) {}
  GradientSync(const GradientSync&) = delete;
  GradientSync& operator=(const GradientSync&) = delete;
  ~GradientSync() { release(); }

  /// Call before the backward pass whose gradients are to be averaged. `parameters` may differ from last
  /// time.
  void prepare(const std::vector<at::Tensor>& parameters);

  /// A parameter that got no gradient on a rank that had some to give.
  struct Unused {
    at::Tensor parameter;
    int rank;
  };

  struct Outcome {
    std::optional<Unused> unused;
    /// The sum of the ranks' weights.
    double weight = 0;
  };

  /// Call after it, or in place of it. A gradient that a rank lacks counts as zero; one that all lack stays
  /// undefined. `weight` only travels along, to save an exchange of its own.
  Outcome finish(double weight);

  /// Whether a backward pass has added to the gradients since they were last averaged.
  bool outdated() const { return outdated_; }

 private:
  struct Slot {
    at::Tensor parameter;
    at::Tensor view;
    std::size_t bucket = 0;
    bool packed = false;
    /// The hook is on autograd's node, as a parameter has room for one only, which is the user's.
    decltype(torch::autograd::impl::grad_accumulator(at::Tensor())) accumulator = {};
    std::uintptr_t hook = 0;
  };
  struct Bucket {
    at::Tensor flat;
    std::size_t slots = 0;
    std::size_t packed = 0;
  };

  bool matches(const std::vector<at::Tensor>& wanted) const;
  void build(const std::vector<at::Tensor>& wanted);
  void release();
  void pack(Slot& slot);

  Group& group_;
  std::vector<Slot> slots_;
  std::vector<Bucket> buckets_;
  std::string name_;
  /// One over the number of ranks. Given a plain number, `mul_out` would go by way of a copy.
  at::Tensor share_;
  std::size_t launched_ = 0;
  bool armed_ = false;
  bool outdated_ = false;
};

}  // namespace fulmen::detail
