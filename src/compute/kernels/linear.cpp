// A linear layer as one node, which computes its three gradients without a view. `linear` and
// `torch::nn::Linear` come down to `addmm`.
#include "compute/kernels/fused_node.h"
#include "compute/kernels/matrix_product.h"

namespace fulmen::detail {
namespace {

using torch::autograd::variable_list;

bool can_multiply(const at::Tensor& tensor, std::int64_t rows, std::int64_t columns) {
  return has_ordinary_floats(tensor) && tensor.sizes().equals({rows, columns});
}

class LinearBackward final : public torch::autograd::Node {
 public:
  // As LibTorch does, it saves only what it will read, so that the rest may be changed in place.
  LinearBackward(const at::Tensor& bias, const at::Tensor& input, const at::Tensor& weight)
      : Node(torch::autograd::collect_next_edges(bias, input, weight)),
        input_(weight.requires_grad() ? input : at::Tensor(), /*is_output=*/false),
        weight_(input.requires_grad() ? weight : at::Tensor(), /*is_output=*/false),
        features_(weight.size(0)),
        weight_is_transposed_(weight.stride(0) == 1) {}

  std::string name() const override { return "fulmen::LinearBackward"; }

  void release_variables() override {
    input_.reset_data();
    weight_.reset_data();
  }

 protected:
  variable_list apply(variable_list&& gradients) override {
    const at::Tensor gradient = std::move(gradients).front();
    variable_list of(3);
    if (!gradient.defined()) return of;
    const bool wants_bias = task_should_compute_output(bias_edge);
    const at::Tensor weight = task_should_compute_output(input_edge) ? weight_.unpack() : at::Tensor();
    const at::Tensor input = task_should_compute_output(weight_edge) ? input_.unpack() : at::Tensor();
    const std::int64_t samples = gradient.size(0);
    const std::int64_t outputs = gradient.size(1);
    // LibTorch's operators serve for a second derivative, and for a tensor that `set_data` has since changed.
    if (at::GradMode::is_enabled() || !has_ordinary_floats(gradient) ||
        (weight.defined() && !can_multiply(weight, features_, outputs)) ||
        (input.defined() && !can_multiply(input, samples, features_))) {
      if (wants_bias) of[bias_edge] = gradient.sum(0);
      if (weight.defined()) of[input_edge] = gradient.mm(weight.t());
      if (input.defined()) of[weight_edge] = input.t().mm(gradient);
      return of;
    }

    const at::Tensor dense = gradient.contiguous();
    const Matrix rows = rows_of(dense);
    if (wants_bias) of[bias_edge] = sum_of_rows(rows);
    if (weight.defined()) {
      of[input_edge] = empty_floats({samples, features_});
      multiply(matrix_of(of[input_edge]), {}, rows, matrix_of(weight).t());
    }
    if (input.defined()) {  // In the weight's layout, so that it need not be copied.
      of[weight_edge] =
          weight_is_transposed_
              ? at::Tensor(at::detail::empty_strided_cpu({features_, outputs}, {1, features_}, at::kFloat))
              : empty_floats({features_, outputs});
      multiply(matrix_of(of[weight_edge]), {}, matrix_of(input).t(), rows);
    }
    return of;
  }

 private:
  static constexpr std::size_t bias_edge = 0;
  static constexpr std::size_t input_edge = 1;
  static constexpr std::size_t weight_edge = 2;

  torch::autograd::SavedVariable input_;
  torch::autograd::SavedVariable weight_;
  std::int64_t features_;
  bool weight_is_transposed_;
};

std::optional<at::Tensor> fused_addmm(const at::Tensor& bias, const at::Tensor& input,
                                      const at::Tensor& weight, const at::Scalar& beta,
                                      const at::Scalar& alpha) {
  if (!has_ordinary_floats(bias) || !has_ordinary_floats(input) || bias.dim() != 1 || input.dim() != 2 ||
      !can_multiply(weight, input.size(1), bias.size(0)) || !beta.equal(1) || !alpha.equal(1)) {
    return {};
  }
  at::Tensor result = empty_floats({input.size(0), bias.size(0)});
  multiply(matrix_of(result), {floats_of(bias), input.size(0), bias.size(0), 0, bias.stride(0)},
           matrix_of(input), matrix_of(weight));
  if (torch::autograd::compute_requires_grad(bias, input, weight)) {
    torch::autograd::set_history(result, make_node<LinearBackward>(bias, input, weight));
  }
  return result;
}

}  // namespace

void route_linear() {
  route<at::_ops::addmm, fused_addmm, above_autograd>();
}

}  // namespace fulmen::detail
