// `linear` as one operator and one node. LibTorch makes up to four of each, most of them views.
#include "graph/fused_node.h"
#include "graph/matrix_product.h"
#include "graph/vector_kernels.h"

namespace fulmen::detail {
namespace {

using torch::autograd::variable_list;

class LinearBackward final : public torch::autograd::Node {
 public:
  // As LibTorch does, it saves only what it will read, so that the rest may be changed in place.
  LinearBackward(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias)
      : Node(torch::autograd::collect_next_edges(input, weight, bias)),
        input_sizes_(input.sizes()),
        input_(weight.requires_grad() ? input : at::Tensor(), /*is_output=*/false),
        weight_(input.requires_grad() ? weight : at::Tensor(), /*is_output=*/false) {}

  std::string name() const override { return "fulmen::LinearBackward"; }

  void release_variables() override {
    input_.reset_data();
    weight_.reset_data();
  }

 protected:
  variable_list apply(variable_list&& gradients) override {
    const at::Tensor& gradient = gradients.front();
    variable_list results(3);
    if (!gradient.defined()) return results;
    const at::Tensor input = task_should_compute_output(1) ? input_.unpack() : at::Tensor();
    const at::Tensor weight = task_should_compute_output(0) ? weight_.unpack() : at::Tensor();
    if (at::GradMode::is_enabled() || !has_ordinary_floats(gradient)) {  // These can be differentiated again.
      const at::Tensor rows = gradient.reshape({-1, gradient.size(-1)});
      if (weight.defined()) results[0] = rows.mm(weight).view(input_sizes_);
      if (input.defined()) results[1] = rows.t().mm(input.reshape({-1, input.size(-1)}));
      if (task_should_compute_output(2)) results[2] = rows.sum(0);
      return results;
    }

    const at::Tensor dense = gradient.contiguous();
    const Matrix rows = rows_of(dense);
    if (task_should_compute_output(2)) {
      results[2] = empty_floats({rows.columns});
      vectorized::sum_rows(floats_of(results[2]), rows);
    }
    if (weight.defined()) {
      results[0] = empty_floats(input_sizes_);
      multiply(rows_of(results[0]), {}, rows, matrix_of(weight));
    }
    if (input.defined()) {
      results[1] = empty_floats({rows.columns, input.size(-1)});
      multiply(matrix_of(results[1]), {}, rows.t(), rows_of(input));
    }
    return results;
  }

 private:
  at::DimVector input_sizes_;
  torch::autograd::SavedVariable input_;
  torch::autograd::SavedVariable weight_;
};

std::optional<at::Tensor> fused_linear(const at::Tensor& given, const at::Tensor& weight, const std::optional<at::Tensor>& given_bias) {
  const at::Tensor bias = given_bias.value_or(at::Tensor());
  if (!has_ordinary_floats(given) || !has_ordinary_floats(weight) || given.dim() < 2 || weight.dim() != 2 || given.size(-1) != weight.size(1)) return {};
  if (bias.defined() && (!has_ordinary_floats(bias) || bias.dim() != 1 || bias.size(0) != weight.size(0))) return {};

  const at::Tensor input = given.dim() == 2 ? given : given.contiguous();
  at::DimVector sizes(input.sizes());
  sizes.back() = weight.size(0);
  at::Tensor result = empty_floats(sizes);
  const Matrix rows = rows_of(result);
  const Matrix start = bias.defined() ? Matrix{floats_of(bias), rows.rows, rows.columns, 0, bias.stride(0)} : Matrix();
  multiply(rows, start, rows_of(input), matrix_of(weight).t());
  if (torch::autograd::compute_requires_grad(input, weight, bias)) {
    torch::autograd::set_history(result, make_node<LinearBackward>(input, weight, bias));
  }
  return result;
}

}  // namespace

void route_linear(torch::Library& library) {
  route<at::_ops::linear, fused_linear, &KernelChoice::fused_operators, above_autograd>(library);
}

}  // namespace fulmen::detail
