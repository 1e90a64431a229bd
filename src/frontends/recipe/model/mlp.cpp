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

template <class Linear>
at::Tensor through_layers(const Mlp::Shape& shape, const std::vector<at::Tensor>& given, const Linear& linear,
                          at::ScalarType type) {
  Mlp::expect_rows(given);
  std::vector<at::Tensor> rows;
  rows.reserve(given.size());
  for (const at::Tensor& input : given)
    rows.push_back((input.dim() == 2 ? input : input.reshape({input.size(0), -1})).to(type));
  at::Tensor values = rows.size() == 1 ? rows.front() : torch::cat(rows, 1);
  if (values.size(1) != shape.inputs()) {
    throw Error("the model was trained on ", shape.inputs(), " inputs, and a sample has ", values.size(1),
                "; give it data like the training data");
  }
  for (std::size_t i = 0; i < shape.hidden.size(); ++i)
    values = activated(linear(i, values), shape.activation);
  values = linear(shape.hidden.size(), values);
  return shape.output.size() == 1 ? values : values.unflatten(1, shape.output);
}

}  // namespace

std::int64_t Mlp::Shape::inputs() const {
  std::int64_t values = 0;
  for (const std::vector<std::int64_t>& shape : input_shapes) values += c10::multiply_integers(shape);
  return values;
}

void Mlp::expect_rows(const std::vector<at::Tensor>& arrays) {
  for (const at::Tensor& array : arrays) {
    if (array.dim() > 0 && array.size(0) == arrays.front().size(0)) continue;
    throw Error("model.mlp gets ", tensor_text(array), " beside ", tensor_text(arrays.front()),
                "; the first dimension of each must count the same samples");
  }
}

Mlp::Mlp(Shape shape) : shape_(std::move(shape)) {
  constexpr double most_weights = 1e9;
  std::vector<std::int64_t> widths = shape_.hidden;
  widths.push_back(c10::multiply_integers(shape_.output));
  double weights = 0;
  for (std::int64_t before = shape_.inputs(); const std::int64_t width : widths) {
    OptionCheck("model.mlp").at_least(1, "a width", width);
    weights += static_cast<double>(std::exchange(before, width)) * static_cast<double>(width);
  }
  if (weights > most_weights) {
    throw Error("model.mlp has ", shape_.inputs(), " inputs and the widths ", join(widths),
                ", which is past the limit of a billion weights; make it smaller");
  }
  for (std::int64_t before = shape_.inputs(); const std::int64_t width : widths) {
    layers_.emplace_back(
        register_module(concat(2 * layers_.size()), torch::nn::Linear(std::exchange(before, width), width)));
  }
}

std::vector<at::Tensor> Mlp::run(const std::vector<at::Tensor>& given) {
  return {through_layers(
      shape_, given, [&](std::size_t i, const at::Tensor& values) { return layers_[i](values); },
      layers_.front()->weight.scalar_type())};
}

std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)> Mlp::inference() const {
  std::vector<std::pair<at::Tensor, std::optional<at::Tensor>>> weights;
  weights.reserve(layers_.size());
  for (const torch::nn::Linear& layer : layers_)
    weights.emplace_back(layer->weight.variable_data(), layer->bias.variable_data());
  return [this, weights](const std::vector<at::Tensor>& given) {
    const auto linear = [&](std::size_t i, const at::Tensor& values) {
      return at::linear(values, weights[i].first, weights[i].second);
    };
    return std::vector{through_layers(shape_, given, linear, weights.front().first.scalar_type())};
  };
}

}  // namespace fulmen::detail
