#pragma once

#include <fulmen/exported/exported_module.h>
#include <fulmen/fulmen.h>

namespace fulmen::detail {

enum class Activation : std::uint8_t { relu, elu, gelu, leaky_relu, sigmoid, silu, tanh };
inline std::vector<std::string> option_names(Activation /*unused*/) {
  return {"relu", "elu", "gelu", "leaky_relu", "sigmoid", "silu", "tanh"};
}

/// `model.mlp`. It takes all its inputs side by side, and its weights have the names of Python's
/// `Sequential(Linear(), ReLU(), Linear())`.
class Mlp final : public ExportedModule {
 public:
  struct Shape {
    Activation activation = Activation::relu;
    std::vector<std::int64_t> hidden;
    /// That of one sample's output.
    std::vector<std::int64_t> output;
    /// Those of one sample's inputs.
    std::vector<std::vector<std::int64_t>> input_shapes = {};
    FULMEN_FIELDS(activation, hidden, output, input_shapes)

    /// The values in those together.
    std::int64_t inputs() const;
  };

  explicit Mlp(Shape shape);
  /// Throws unless each has a row for each sample.
  static void expect_rows(const std::vector<at::Tensor>& arrays);

  std::vector<at::Tensor> run(const std::vector<at::Tensor>& given) override;
  /// `ProgramRunner::inference_for`.
  std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)> inference() const;
  std::vector<Input> inputs() const override { return {{"x"}}; }

 private:
  Shape shape_;
  std::vector<torch::nn::Linear> layers_;
};

}  // namespace fulmen::detail
