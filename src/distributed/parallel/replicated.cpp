#include <ATen/ScalarOps.h>
#include <torch/types.h>
#include <torch/utils.h>

#include "distributed/parallel/parallelism.h"

namespace fulmen::detail {
namespace {

// The first is small, so that the network has work early in the backward pass.
constexpr std::size_t first_bucket_bytes = 1U << 20U;
constexpr std::size_t bucket_bytes = 25U << 20U;

// `zero_grad` refuses a gradient that autograd knows to be a view, so callers hide that with `variable_data`.
at::Tensor view_like(const at::Tensor& flat, std::int64_t offset, const at::Tensor& parameter) {
  return parameter.is_non_overlapping_and_dense()
             ? flat.as_strided(parameter.sizes(), parameter.strides(), offset)
             : flat.narrow(0, offset, parameter.numel()).view(parameter.sizes());
}

/// The gradients are views of the buckets, which are all-reduced.
class Replicated final : public Parallelism {
 public:
  explicit Replicated(Group& group) : group_(group) {}

  // An all-reduce adds in an order that depends on an element's place, so the list of parameters alone
  // decides that.
  void plan_buckets(const std::vector<at::Tensor>& parameters, const at::Tensor& /*loss*/) override {
    slots_.clear();
    buckets_.clear();
    for (std::size_t first = 0; first < parameters.size();) {
      const at::Tensor& model = parameters[first];
      const std::size_t most = (buckets_.empty() ? first_bucket_bytes : bucket_bytes) / model.element_size();
      std::size_t end = first;
      std::int64_t elements = 0;
      while (end < parameters.size() && std::cmp_less(elements, most) &&
             parameters[end].dtype() == model.dtype() && parameters[end].device() == model.device()) {
        elements += parameters[end++].numel();
      }
      const at::Tensor flat = torch::empty({elements}, model.options().requires_grad(false));
      buckets_.push_back({.flat = flat, .slots = end - first});
      for (std::int64_t offset = 0; first < end; offset += parameters[first++].numel()) {
        slots_.push_back({.parameter = parameters[first],
                          .view = view_like(flat, offset, parameters[first]).variable_data(),
                          .bucket = buckets_.size() - 1});
      }
    }
  }

  void begin_pass() override {
    for (Bucket& bucket : buckets_) bucket.filled = 0;
    started_ = 0;
    for (Slot& slot : slots_) {
      if (slot.view.use_count() == 1 || slot.parameter.grad().is_same(slot.view)) continue;
      // The user has kept a gradient past `zero_grad`, and it must keep its values.
      const at::Tensor kept = std::exchange(slot.view, slot.view.variable_data());
      kept.set_data(kept.clone());
    }
    for (std::size_t number = 0; number < buckets_.size(); ++number) {
      if (buckets_[number].flat.storage().use_count() > buckets_[number].slots + 1) leave_to_user(number);
    }
  }

  bool take_gradient(std::size_t index) override {
    Slot& slot = slots_[index];
    ++buckets_[slot.bucket].filled;
    at::Tensor& gradient = slot.parameter.mutable_grad();
    if (!gradient.defined()) {
      slot.view.zero_();
      return false;
    }
    const torch::NoGradGuard no_grad;
    at::mul_out(slot.view, gradient.is_sparse() ? gradient.to_dense() : gradient, scale_);
    gradient = slot.view;
    return true;
  }

  // Every rank must start the buckets in the same order.
  void start_buckets(bool /*may_wait*/) override {
    for (; started_ < buckets_.size() && buckets_[started_].filled == buckets_[started_].slots; ++started_) {
      group_.start(BucketCollective::all_reduce, buckets_[started_].flat);
    }
  }

  void finish_pass(const std::vector<bool>& used) override {
    for (; started_ > 0; --started_) group_.finish_oldest();
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      const auto& [parameter, view, bucket] = slots_[i];
      if (used[i]) parameter.mutable_grad() = buckets_[bucket].gives_copies ? view.clone() : view;
    }
  }

  bool keeps_whole_gradients() const override { return true; }
  void adopt(torch::optim::Optimizer& /*optimizer*/) override {}
  void step(torch::optim::Optimizer& /*optimizer*/, const std::function<void()>& work) override { work(); }

  at::Tensor place(const at::Tensor& tensor, const at::Tensor& parameter) override {
    // A checkpoint's tensor serves as it is, unless its memory is in use elsewhere.
    const bool fits = tensor.options().type_equal(parameter.options()) &&
                      tensor.device() == parameter.device() && tensor.sizes() == parameter.sizes() &&
                      tensor.strides() == parameter.strides() && tensor.is_non_overlapping_and_dense() &&
                      !tensor.requires_grad() && tensor.storage().use_count() == 1;
    return fits ? tensor.variable_data() : torch::empty_like(parameter).copy_(tensor);
  }

 private:
  struct Slot {
    at::Tensor parameter;
    at::Tensor view;
    std::size_t bucket = 0;
  };
  struct Bucket {
    at::Tensor flat;
    std::size_t slots = 0;
    std::size_t filled = 0;
    bool gives_copies = false;
  };

  /// The user has kept another view of a gradient, as from `detach`, and so keeps the bucket's memory. That
  /// must not happen in every step, so from now on its gradients are copies.
  void leave_to_user(std::size_t number) {
    Bucket& bucket = buckets_[number];
    bucket.flat = torch::empty_like(bucket.flat);
    bucket.gives_copies = true;
    for (Slot& slot : slots_) {
      if (slot.bucket == number)
        slot.view = view_like(bucket.flat, slot.view.storage_offset(), slot.parameter).variable_data();
    }
  }

  Group& group_;
  /// One over the number of ranks. Given a plain number, `mul_out` would go by way of a copy.
  at::Tensor scale_ = at::native::wrapped_scalar_tensor(1.0 / group_.size());
  std::vector<Slot> slots_;
  std::vector<Bucket> buckets_;
  std::size_t started_ = 0;
};

}  // namespace

std::unique_ptr<Parallelism> make_replicated(Group& group) {
  return std::make_unique<Replicated>(group);
}

}  // namespace fulmen::detail
