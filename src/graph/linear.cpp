// A linear layer as one node, which computes its three gradients without a view. `torch::nn::Linear` calls
// `addmm`.
#include "graph/fused_node.h"
#include "graph/matrix_product.h"
#include "graph/vector_kernels.h"

namespace fulmen::detail {
namespace {

using torch::autograd::variable_list;

/// Whether a weight's first dimension is that of the layer's outputs, as in `linear`, or of its inputs.
enum class WeightOrder : std::uint8_t { outputs_first, inputs_first };

Matrix inputs_by_outputs(const at::Tensor& weight, WeightOrder order) {
  return order == WeightOrder::inputs_first ? matrix_of(weight) : matrix_of(weight).t();
}

class LinearBackward final : public torch::autograd::Node {
 public:
  // As LibTorch does, it saves only what it will read, so that the rest may be changed in place.
  LinearBackward(const at::Tensor& bias, const at::Tensor& input, const at::Tensor& weight, WeightOrder order)
      : Node(torch::autograd::collect_next_edges(bias, input, weight)),
        input_(weight.requires_grad() ? input : at::Tensor(), /*is_output=*/false),
        weight_(input.requires_grad() ? weight : at::Tensor(), /*is_output=*/false),
        order_(order),
        input_sizes_(input.sizes()),
        weight_sizes_{weight.size(0), weight.size(1)},
        weight_strides_(weight.stride(0) == 1 ? std::array<std::int64_t, 2>{1, weight.size(0)}
                                              : std::array<std::int64_t, 2>{weight.size(1), 1}) {}

  std::string name() const override { return "fulmen::LinearBackward"; }

  void release_variables() override {
    input_.reset_data();
    weight_.reset_data();
  }

 protected:
  variable_list apply(variable_list&& gradients) override {
    const at::Tensor& gradient = gradients.front();
    if (!gradient.defined()) return variable_list(3);
    at::Tensor of_bias;
    at::Tensor of_input;
    at::Tensor of_weight;
    const at::Tensor weight = task_should_compute_output(1) ? weight_.unpack() : at::Tensor();
    const at::Tensor input = task_should_compute_output(2) ? input_.unpack() : at::Tensor();
    if (at::GradMode::is_enabled() || !has_ordinary_floats(gradient)) {  // These can be differentiated again.
      const auto outputs_first = [&](const at::Tensor& matrix) {
        return order_ == WeightOrder::outputs_first ? matrix : matrix.t();
      };
      const at::Tensor rows = gradient.reshape({-1, gradient.size(-1)});
      if (task_should_compute_output(0)) of_bias = rows.sum(0);
      if (weight.defined()) of_input = rows.mm(outputs_first(weight)).view(input_sizes_);
      if (input.defined()) of_weight = outputs_first(rows.t().mm(input.reshape({-1, input.size(-1)})));
      return {of_bias, of_input, of_weight};
    }

    const at::Tensor dense = gradient.contiguous();
    const Matrix rows = rows_of(dense);
    if (task_should_compute_output(0)) {
      of_bias = empty_floats({rows.columns});
      vectorized::sum_rows(floats_of(of_bias), rows);
    }
    if (weight.defined()) {
      of_input = empty_floats(input_sizes_);
      multiply(rows_of(of_input), {}, rows, inputs_by_outputs(weight, order_).t());
    }
    if (input.defined()) {
      of_weight = at::detail::empty_strided_cpu(weight_sizes_, weight_strides_, at::kFloat);
      multiply(inputs_by_outputs(of_weight, order_), {}, rows_of(input).t(), rows);
    }
    return {of_bias, of_input, of_weight};
  }

 private:
  torch::autograd::SavedVariable input_;
  torch::autograd::SavedVariable weight_;
  WeightOrder order_;
  at::DimVector input_sizes_;
  /// The weight's gradient has the weight's layout, so that it need not be copied.
  std::array<std::int64_t, 2> weight_sizes_;
  std::array<std::int64_t, 2> weight_strides_;
};

std::optional<at::Tensor> linear_layer(const at::Tensor& bias, const at::Tensor& given,
                                       const at::Tensor& weight, WeightOrder order) {
  if (!has_ordinary_floats(given) || !has_ordinary_floats(weight) || given.dim() < 2 || weight.dim() != 2)
    return {};
  const Matrix factor = inputs_by_outputs(weight, order);
  if (given.size(-1) != factor.rows) return {};
  if (bias.defined() && (!has_ordinary_floats(bias) || bias.dim() != 1 || bias.size(0) != factor.columns))
    return {};

  const at::Tensor input = given.dim() == 2 ? given : given.contiguous();
  at::DimVector sizes(input.sizes());
  sizes.back() = factor.columns;
  at::Tensor result = empty_floats(sizes);
  const Matrix rows = rows_of(result);
  const Matrix start =
      bias.defined() ? Matrix{floats_of(bias), rows.rows, rows.columns, 0, bias.stride(0)} : Matrix();
  multiply(rows, start, rows_of(input), factor);
  if (torch::autograd::compute_requires_grad(bias, input, weight)) {
    torch::autograd::set_history(result, make_node<LinearBackward>(bias, input, weight, order));
  }
  return result;
}

std::optional<at::Tensor> fused_linear(const at::Tensor& input, const at::Tensor& weight,
                                       const std::optional<at::Tensor>& bias) {
  return linear_layer(bias.value_or(at::Tensor()), input, weight, WeightOrder::outputs_first);
}

std::optional<at::Tensor> fused_addmm(const at::Tensor& bias, const at::Tensor& input,
                                      const at::Tensor& weight, const at::Scalar& beta,
                                      const at::Scalar& alpha) {
  if (!bias.defined() || input.dim() != 2 || !beta.equal(1) || !alpha.equal(1)) return {};
  return linear_layer(bias, input, weight, WeightOrder::inputs_first);
}

}  // namespace

void route_linear(torch::Library& library) {
  route<at::_ops::addmm, fused_addmm, &KernelChoice::fused_operators, above_autograd>(library);
  route<at::_ops::linear, fused_linear, &KernelChoice::fused_operators, above_autograd>(library);
}

}  // namespace fulmen::detail
