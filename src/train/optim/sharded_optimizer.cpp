#include "train/optim/sharded_optimizer.h"

#include <numeric>

#include <ATen/ScalarOps.h>
#include <c10/util/ScopeExit.h>
#include <torch/types.h>
#include <torch/utils.h>

#include "base/core/binary.h"
#include "base/core/text.h"
#include "distributed/comm/sharded_tensor.h"
#include "distributed/comm/values.h"
#include "distributed/parallel/shard_buckets.h"
#include "distributed/parallel/weight_gather.h"
#include "train/optim/optimizer_state.h"

namespace fulmen::detail {
namespace {

void expect_no_gaps(const at::Tensor& parameter) {
  if (parameter.layout() == at::kStrided && parameter.is_non_overlapping_and_dense()) return;
  throw Error("Shard::optimizer cannot shard a parameter (", tensor_text(parameter),
              ") that is sparse, or a view with gaps; make it contiguous");
}

/// The parameters' numbers in the order in which they get gradients from `loss`, and then those that get
/// none.
std::vector<std::size_t> backward_order(const std::vector<at::Tensor>& parameters, const at::Tensor& loss) {
  std::map<const void*, std::size_t> turns;
  for (const at::Tensor& leaf : loss.defined() ? leaves_of(loss) : parameters) {
    turns.emplace(leaf.unsafeGetTensorImpl(), turns.size());
  }
  std::vector<std::size_t> order(parameters.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t index) {
    const auto turn = turns.find(parameters[index].unsafeGetTensorImpl());
    return turn != turns.end() ? turn->second : turns.size();
  });
  return order;
}

/// ZeRO's second stage: gradients are reduce-scattered, each rank steps its shard of every parameter, and the
/// weights are all-gathered. Between steps, the optimizer has the whole parameters, with sharded state.
class ShardedOptimizer final : public Parallelism {
 public:
  explicit ShardedOptimizer(Group& group) : group_(group) {}

  // A gradient that waits for an earlier bucket takes memory, so the buckets are in the order of rank 0's
  // backward pass. On the CPU, a reduce-scatter's sums do not depend on that.
  void plan_buckets(const std::vector<at::Tensor>& parameters, const at::Tensor& loss) override {
    std::ranges::for_each(parameters, expect_no_gaps);
    slots_.clear();
    for (const at::Tensor& parameter : parameters) {
      slots_.push_back(
          {.parameter = parameter, .mean = torch::empty_like(shard_of(parameter, parameter, group_))});
    }
    const auto order = from_value<std::vector<std::size_t>>(
        broadcast_value(group_, concat("the order of ", parameters.size(), " gradients"),
                        to_value(backward_order(parameters, loss))));
    std::vector<at::Tensor> ordered;
    ordered.reserve(order.size());
    for (const std::size_t index : order) ordered.push_back(parameters[index]);
    buckets_ = plan_shard_buckets(ordered, group_.size());
    for (ShardBucket& bucket : buckets_) {
      for (Segment& segment : bucket.segments) segment.tensor = order[segment.tensor];
    }
  }

  void begin_pass() override {
    for (Slot& slot : slots_) {
      slot = {.parameter = slot.parameter, .mean = slot.mean};
      at::Tensor& gradient = slot.parameter.mutable_grad();
      if (is_sharded(gradient)) {
        slot.earlier = shard_of(std::exchange(gradient, {}), slot.parameter, group_);
      } else if (slot.mean.use_count() > 1) {  // The user has kept a gradient past `zero_grad`.
        slot.mean = torch::empty_like(slot.mean);
      }
    }
    started_ = finished_ = 0;
  }

  bool take_gradient(std::size_t index) override {
    Slot& slot = slots_[index];
    slot.is_taken = true;
    slot.own = std::exchange(slot.parameter.mutable_grad(), {});
    if (!slot.own.defined()) return slot.earlier.defined();
    if (slot.own.is_sparse() || slot.own.strides() != slot.parameter.strides()) {
      slot.own = torch::empty_like(slot.parameter.detach()).copy_(slot.own.detach().to_dense());
    }
    slot.own = flat_view(slot.own);
    return true;
  }

  void start_buckets(bool may_wait) override {
    const auto is_taken = [&](const Segment& segment) { return slots_[segment.tensor].is_taken; };
    for (; started_ < buckets_.size() && std::ranges::all_of(buckets_[started_].segments, is_taken);
         ++started_) {
      if (started_ - finished_ == BucketMemory::slots) {
        if (!may_wait) return;
        group_.exchange(
            concat("the gradient reduce-scatter (bucket ", finished_ + 1, " of ", buckets_.size(), ')'));
        finish_bucket();
      }
      start_bucket();
    }
  }

  void finish_pass(const std::vector<bool>& used) override {
    while (finished_ < started_) finish_bucket();
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      const at::Tensor& parameter = slots_[i].parameter;
      if (used[i]) parameter.mutable_grad() = make_sharded(parameter, slots_[i].mean, group_);
    }
  }

  bool keeps_whole_gradients() const override { return false; }

  void adopt(torch::optim::Optimizer& optimizer) override {
    convert_state(optimizer, [&](const at::Tensor& state, const at::Tensor& parameter) {
      return is_sharded(state) ? state : place(state, parameter);
    });
  }

  void step(torch::optim::Optimizer& optimizer, const std::function<void()>& work) override {
    std::vector<at::Tensor> stepped = parameters_of(optimizer);
    std::erase_if(stepped, [](const at::Tensor& parameter) { return !parameter.grad().defined(); });
    std::int64_t values = 0;
    for (const at::Tensor& parameter : stepped) values += parameter.numel();
    const std::string size = concat('(', values, " values in ", stepped.size(), " tensors)");
    adopt(optimizer);
    group_.exchange("the optimizer's step " +
                    size);  // So that no rank steps if a hook has failed on another.
    torn_ = true;
    step_shards(optimizer, work);
    group_.exchange("the all-gather of weights " + size);
    gather_weights(group_, stepped, memory_);
    torn_ = false;
  }

  bool is_torn() const override { return torn_; }

  at::Tensor place(const at::Tensor& tensor, const at::Tensor& parameter) override {
    expect_no_gaps(parameter);
    return scatter_like(group_, tensor, parameter);
  }

 private:
  struct Slot {
    at::Tensor parameter;
    /// Where this rank's shard of the mean gradient arrives.
    at::Tensor mean;
    bool is_taken = false;
    /// This rank's gradient, flat, until the last of it is in a bucket.
    at::Tensor own = {};
    /// This rank's shard of the mean of earlier passes, if this pass is to add to that.
    at::Tensor earlier = {};
  };

  void start_bucket() {
    const torch::NoGradGuard no_grad;
    const at::Tensor rows = memory_.rows(buckets_[started_], started_);
    for (const Segment& segment : buckets_[started_].segments) {
      Slot& slot = slots_[segment.tensor];
      if (segment.column == 0 && slot.earlier.defined()) {
        // To the bit as if `as_own_gradient` had made it this rank's before the pass, as a checkpoint may.
        if (!slot.own.defined()) slot.own = torch::zeros({slot.parameter.numel()}, rows.options());
        shard_of(slot.own, slot.own, group_) += slot.earlier * group_.size();
      }
      if (!slot.own.defined()) {
        rows.narrow(1, segment.place, segment.width).zero_();
        continue;
      }
      for_each_block(segment, slot.own, rows,
                     [&](const at::Tensor& from, at::Tensor to) { at::mul_out(to, from, scale_); });
      if (segment.column + segment.width == shard_length(slot.own.numel(), group_.size())) slot.own.reset();
    }
    group_.start(BucketCollective::reduce_scatter, rows);
  }

  void finish_bucket() {
    group_.finish_oldest();
    const ShardBucket& bucket = buckets_[finished_];
    const at::Tensor row = memory_.rows(bucket, finished_++)[group_.rank()];
    for (const Segment& segment : bucket.segments) {
      const auto [in_shard, in_row] = own_block(segment, slots_[segment.tensor].mean, row);
      in_shard.copy_(in_row);
    }
  }

  /// For the length of `work`, the optimizer has ordinary tensors: the shards of parameters, gradients and
  /// state.
  void step_shards(torch::optim::Optimizer& optimizer, const std::function<void()>& work) {
    std::vector<std::pair<at::Tensor*, at::Tensor>> swaps;
    for (auto& parameter_group : optimizer.param_groups()) {
      for (at::Tensor& parameter : parameter_group.params()) {
        if (!parameter.grad().defined()) continue;
        expect_no_gaps(parameter);
        const at::Tensor shard = shard_of(parameter, parameter, group_).variable_data();
        shard.mutable_grad() = shard_of(parameter.grad(), parameter, group_);
        swaps.emplace_back(&parameter, shard);
      }
    }
    convert_state(optimizer, [&](const at::Tensor& state, const at::Tensor& parameter) {
      return parameter.grad().defined() ? shard_of(state, parameter, group_) : state;
    });
    for (auto& [held, other] : swaps) swap_in_optimizer(optimizer, *held, other);
    const auto put_back = c10::make_scope_exit([&] {
      for (auto& [held, other] : swaps) swap_in_optimizer(optimizer, *held, other);
      convert_state(optimizer, [&](const at::Tensor& state, const at::Tensor& parameter) {
        return is_sharded(state) ? state : make_sharded(parameter, state, group_);
      });
    });
    work();
  }

  Group& group_;
  at::Tensor scale_ = at::native::wrapped_scalar_tensor(1.0 / group_.size());
  BucketMemory memory_{group_.size()};
  std::vector<Slot> slots_;
  std::vector<ShardBucket> buckets_;
  std::size_t started_ = 0;
  std::size_t finished_ = 0;
  bool torn_ = false;
};

}  // namespace

std::unique_ptr<Parallelism> make_sharded_optimizer(Group& group) {
  return std::make_unique<ShardedOptimizer>(group);
}

void expect_shardable(const torch::optim::Optimizer& optimizer, Shard shard) {
  if (shard == Shard::none || is_element_wise(optimizer)) return;
  throw Error(
      "Shard::optimizer cannot shard ", optimizer_name(optimizer),
      ", whose step may need whole tensors; use SGD, Adam, AdamW, RMSprop or Adagrad, or Shard::none");
}

at::Tensor unsharded(Group& group, const at::Tensor& tensor) {
  if (!is_sharded(tensor)) return tensor;
  group.exchange(concat("the gathering of ", tensor_text(tensor)));
  return gather_whole(group, tensor, Receivers::all);
}

at::Tensor as_own_gradient(const at::Tensor& gradient, const Group& group) {
  if (!is_sharded(gradient)) return gradient;
  const at::Tensor shard = local_shard(gradient);
  at::Tensor own = at::empty_strided(gradient.sizes(), gradient.strides(), shard.options()).zero_();
  shard_of(own, own, group).copy_(shard * group.size());
  return own;
}

}  // namespace fulmen::detail
