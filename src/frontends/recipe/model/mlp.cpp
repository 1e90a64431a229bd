#include "frontends/recipe/model/mlp.h"

#include <c10/util/accumulate.h>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

at::Tensor activated(const at::Tensor& values, Activation activation) {
  switch (activation) {
    case Activation::elu: return at::elu(values);
    case Activation::gelu: return at::gelu(values);
    case Activation::leaky_relu: return at::leaky_relu(values);
    case Activation::sigmoid: return values.sigmoid();
    case Activation::silu: return at::silu(values);
    case Activation::tanh: return values.tanh();
    case Activation::relu: break;
  }
  return values.relu();
}

}  // namespace

Mlp::Mlp(Shape shape) : shape_(std::move(shape)) {
  constexpr double most_weights = 1e9;
  std::vector<std::int64_t> widths = shape_.hidden;
  widths.push_back(c10::multiply_integers(shape_.output));
  double weights = 0;
  for (std::int64_t before = shape_.inputs; const std::int64_t width : widths) {
    OptionCheck("model.mlp").at_least(1, "a width", width);
    weights += static_cast<double>(std::exchange(before, width)) * static_cast<double>(width);
  }
  if (weights > most_weights) {
    throw Error("model.mlp has ", shape_.inputs, " inputs and the widths ", join(widths),
                ", which is past the limit of a billion weights; make it smaller");
  }
  for (std::int64_t before = shape_.inputs; const std::int64_t width : widths) {
    layers_.emplace_back(
        register_module(concat(2 * layers_.size()), torch::nn::Linear(std::exchange(before, width), width)));
  }
}

std::vector<at::Tensor> Mlp::run(const std::vector<at::Tensor>& given) {
  std::vector<at::Tensor> rows;
  rows.reserve(given.size());
  for (const at::Tensor& input : given)
    rows.push_back(input.reshape({input.size(0), -1}).to(layers_.front()->weight.scalar_type()));
  at::Tensor values = rows.size() == 1 ? rows.front() : torch::cat(rows, 1);
  if (values.size(1) != shape_.inputs) {
    throw Error("the model was trained on ", shape_.inputs, " inputs, and a sample has ", values.size(1),
                "; give it data like the training data");
  }
  for (torch::nn::Linear& layer : layers_)
    values = &layer == &layers_.back() ? layer(values) : activated(layer(values), shape_.activation);
  return {shape_.output.size() == 1 ? values : values.unflatten(1, shape_.output)};
}

}  // namespace fulmen::detail
