// ReLU6 is a `hardtanh`. For its backward pass LibTorch keeps the input, which in place takes a copy. This
// keeps one bit for each element.
#include <ATen/ATen.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "compute/kernels/fused_node.h"

namespace fulmen::detail {
namespace {

/// Calls `work(first, count, inside)` on parts of `size` elements, each of which starts at a word of
/// `inside`.
template <class Work>
void in_words(std::int64_t size, const at::Tensor& inside, const Work& work) {
  const std::int64_t lanes = vectorized().lanes;
  auto* const words = inside.data_ptr<std::uint16_t>();
  in_parallel(inside.numel(), lanes * work_of_an_element, [&](std::int64_t first, std::int64_t end) {
    work(first * lanes, std::min(end * lanes, size) - (first * lanes), words + first);
  });
}

/// It passes a gradient on. As in LibTorch, that gradient's derivative by the input is there, and is zero.
class ConstantInInput final : public torch::autograd::Node {
 public:
  ConstantInInput(const at::Tensor& gradient, const torch::autograd::Edge& input)
      : Node({torch::autograd::impl::gradient_edge(gradient), input}) {}

  std::string name() const override { return "fulmen::ConstantInInput"; }

 protected:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& gradients) override {
    const at::Tensor gradient = std::move(gradients).front();
    return {gradient, gradient.defined() ? at::zeros_like(gradient) : gradient};
  }
};

class HardtanhBackward final : public torch::autograd::Node {
 public:
  HardtanhBackward(const at::Tensor& input, at::Tensor inside)
      : Node(torch::autograd::collect_next_edges(input)),
        sizes_(input.sizes()),
        strides_(input.strides()),
        inside_(std::move(inside)) {}

  std::string name() const override { return "fulmen::HardtanhBackward"; }
  void release_variables() override { inside_.reset(); }

 protected:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& gradients) override {
    const at::Tensor gradient = std::move(gradients).front();
    if (!gradient.defined()) return {gradient};
    TORCH_CHECK(inside_.defined(), torch::autograd::ERR_BACKWARD_TWICE);
    const at::Tensor result = at::detail::empty_strided_cpu(sizes_, strides_, at::kFloat);
    // LibTorch's operators serve for a second derivative.
    if (at::GradMode::is_enabled() || !has_ordinary_floats(gradient)) {
      pass(result, result.fill_(1));
      at::Tensor passed = at::where(result.to(at::kBool), gradient, 0);
      if (at::GradMode::is_enabled())
        torch::autograd::set_history(passed, make_node<ConstantInInput>(passed, next_edge(0)));
      return {std::move(passed)};
    }
    pass(result, gradient.strides().equals(strides_) ? gradient : result.copy_(gradient));
    return {result};
  }

 private:
  void pass(const at::Tensor& result, const at::Tensor& gradient) const {
    in_words(
        result.numel(), inside_, [&](std::int64_t first, std::int64_t count, const std::uint16_t* words) {
          vectorized().clamp_backward(count, floats_of(result) + first, floats_of(gradient) + first, words);
        });
  }

  at::DimVector sizes_;
  at::DimVector strides_;
  /// No `SavedVariable`, whose hooks might round it.
  at::Tensor inside_;
};

bool can_clamp(const at::Tensor& values, const at::Scalar& least, const at::Scalar& most) {
  const auto is_float = [](const at::Scalar& limit) {
    return !limit.isComplex() && std::abs(limit.toDouble()) <= std::numeric_limits<float>::max();
  };
  return has_ordinary_floats(values) && values.is_non_overlapping_and_dense() &&
         torch::autograd::compute_requires_grad(values) && is_float(least) && is_float(most) &&
         least.toDouble() <= most.toDouble();
}

at::Tensor* hardtanh_in_place(at::Tensor& values, const at::Scalar& least, const at::Scalar& most) {
  if (!can_clamp(values, least, most) || values.is_leaf() || values.is_view()) return nullptr;
  const at::Tensor inside =
      at::detail::empty_cpu({at::divup(values.numel(), vectorized().lanes)}, at::kUInt16);
  auto* const data = values.data_ptr<float>();
  in_words(values.numel(), inside, [&](std::int64_t first, std::int64_t count, std::uint16_t* words) {
    vectorized().clamp(count, data + first, words, least.toFloat(), most.toFloat());
  });
  torch::autograd::impl::bump_version(values);
  torch::autograd::rebase_history(values, make_node<HardtanhBackward>(values, inside));
  return &values;
}

std::optional<at::Tensor> hardtanh(const at::Tensor& input, const at::Scalar& least, const at::Scalar& most) {
  if (!can_clamp(input, least, most)) return {};
  at::Tensor result = input.clone();
  hardtanh_in_place(result, least, most);
  return result;
}

}  // namespace

void route_hardtanh() {
  route<at::_ops::hardtanh, hardtanh, above_autograd>();
  route<at::_ops::hardtanh_, hardtanh_in_place, above_autograd>();
}

}  // namespace fulmen::detail
