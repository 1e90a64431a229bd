#include "step/gradient_sync.h"

#include <algorithm>
#include <cstring>
#include <ranges>

#include <ATen/ScalarOps.h>
#include <torch/csrc/autograd/function.h>
#include <torch/types.h>
#include <torch/utils.h>

namespace fulmen::detail {
namespace {

// The first is small, so that the network has work early in the backward pass.
constexpr std::size_t first_bucket_bytes = 1U << 20U;
constexpr std::size_t bucket_bytes = 25U << 20U;

class AfterAccumulate final : public torch::autograd::FunctionPostHook {
 public:
  explicit AfterAccumulate(std::function<void()> call) : call_(std::move(call)) {}
  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& outputs,
                                     const std::vector<at::Tensor>& /*inputs*/) override {
    call_();
    return outputs;
  }

 private:
  std::function<void()> call_;
};

// `zero_grad` refuses a gradient that autograd knows to be a view, so callers hide that with `variable_data`.
at::Tensor view_like(const at::Tensor& flat, std::int64_t offset, const at::Tensor& parameter) {
  return parameter.is_non_overlapping_and_dense()
             ? flat.as_strided(parameter.sizes(), parameter.strides(), offset)
             : flat.narrow(0, offset, parameter.numel()).view(parameter.sizes());
}

}  // namespace

void GradientSync::prepare(const std::vector<at::Tensor>& parameters) {
  // Backward tends to reach the last parameters first.
  std::vector<at::Tensor> wanted;
  std::ranges::copy_if(parameters | std::views::reverse, std::back_inserter(wanted),
                       [](const at::Tensor& parameter) { return parameter.requires_grad(); });
  if (name_.empty() || !matches(wanted)) build(wanted);
  for (Slot& slot : slots_) slot.packed = false;
  for (Bucket& bucket : buckets_) bucket.packed = 0;
  launched_ = 0;
  armed_ = true;
}

bool GradientSync::matches(const std::vector<at::Tensor>& wanted) const {
  return std::ranges::equal(wanted, slots_, [](const at::Tensor& parameter, const Slot& slot) {
    return parameter.is_same(slot.parameter) && parameter.sizes() == slot.view.sizes() &&
           parameter.dtype() == slot.view.dtype() &&
           torch::autograd::impl::try_get_grad_accumulator(parameter) == slot.accumulator;
  });
}

void GradientSync::build(const std::vector<at::Tensor>& wanted) {
  release();
  share_ = at::native::wrapped_scalar_tensor(1.0 / group_.size());
  std::int64_t total = 0;
  for (std::size_t first = 0; first < wanted.size();) {
    const at::Tensor& model = wanted[first];
    const std::size_t most = (buckets_.empty() ? first_bucket_bytes : bucket_bytes) / model.element_size();
    std::size_t end = first;
    std::int64_t elements = 0;
    while (end < wanted.size() && std::cmp_less(elements, most) && wanted[end].dtype() == model.dtype() &&
           wanted[end].device() == model.device()) {
      elements += wanted[end++].numel();
    }
    const at::Tensor flat = torch::empty({elements}, model.options().requires_grad(false));
    buckets_.push_back({.flat = flat, .slots = end - first});
    for (std::int64_t offset = 0; first < end; offset += wanted[first++].numel()) {
      slots_.push_back({.parameter = wanted[first],
                        .view = view_like(flat, offset, wanted[first]).variable_data(),
                        .bucket = buckets_.size() - 1});
    }
    total += elements;
  }
  for (Slot& slot : slots_) {
    slot.accumulator = torch::autograd::impl::grad_accumulator(slot.parameter);
    slot.hook = slot.accumulator->add_post_hook(std::make_unique<AfterAccumulate>([this, &slot] {
      outdated_ = true;
      if (armed_) pack(slot);
    }));
  }
  name_ = concat("the gradient all-reduce (", total, " values in ", slots_.size(), " tensors)");
}

void GradientSync::release() {
  for (const Slot& slot : slots_) {
    if (slot.accumulator) slot.accumulator->del_post_hook(slot.hook);
  }
  slots_.clear();
  buckets_.clear();
}

void GradientSync::pack(Slot& slot) {
  if (std::exchange(slot.packed, true)) {
    throw Error(
        "a parameter got two gradients in one backward pass; on several ranks, call backward only through "
        "Fulmen");
  }
  const torch::NoGradGuard no_grad;
  if (const at::Tensor& gradient = slot.parameter.grad(); gradient.defined()) {
    at::mul_out(slot.view, gradient.is_sparse() ? gradient.to_dense() : gradient, share_);
  } else {
    slot.view.zero_();
  }
  ++buckets_[slot.bucket].packed;
  // Every rank must start the buckets in the same order.
  for (; launched_ < buckets_.size() && buckets_[launched_].packed == buckets_[launched_].slots;
       ++launched_) {
    group_.start_sum(buckets_[launched_].flat);
  }
}

GradientSync::Outcome GradientSync::finish(double weight) {
  armed_ = outdated_ = false;
  std::string has_gradient;
  for (Slot& slot : slots_) {
    has_gradient += slot.parameter.grad().defined() ? 'y' : 'n';
    if (!slot.packed) pack(slot);
  }
  const bool complete = has_gradient.find('n') == std::string::npos;
  std::string payload(reinterpret_cast<const char*>(&weight), sizeof weight);
  std::vector<std::string> all = group_.exchange(name_, complete ? payload : payload + has_gradient);
  group_.finish_sums();

  Outcome outcome;
  for (std::string& theirs : all) {
    std::memcpy(&weight, theirs.data(), sizeof weight);
    outcome.weight += weight;
    theirs.erase(0, sizeof weight);
  }
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    for (int rank = group_.size() - 1; const std::string& flags : all | std::views::reverse) {
      if (flags.empty() || flags[i] == 'y') {
        slots_[i].parameter.mutable_grad() = slots_[i].view;
      } else if (flags.find('y') != std::string::npos) {
        outcome.unused = {.parameter = slots_[i].parameter, .rank = rank};
      }
      --rank;
    }
  }
  return outcome;
}

}  // namespace fulmen::detail
