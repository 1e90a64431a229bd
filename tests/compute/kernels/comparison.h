#pragma once

#include <random>

#include <ATen/record_function.h>

#include <fulmen/callbacks/lambda.h>

#include "support/support.h"

// For holding Fulmen's kernels against LibTorch's in float64.
namespace fulmen::testing {

using Inputs = std::vector<torch::Tensor>;
using Formula = std::function<torch::Tensor(const Inputs&)>;

/// It counts the calls that Fulmen's kernels serve, so that no test compares LibTorch with itself.
class Kernels : public Sandbox {
 public:
  Kernels() { counts().clear(); }
  Kernels(const Kernels&) = delete;
  Kernels& operator=(const Kernels&) = delete;
  ~Kernels() override { at::removeCallback(counting_); }

 protected:
  static int served(const std::string& name) { return counts()["fulmen: aten::" + name]; }
  static void expect_served(std::initializer_list<const char*> names, int times = 1) {
    for (const char* name : names) EXPECT_GE(served(name), times) << name;
  }

 private:
  static std::map<std::string, int>& counts() {
    static std::map<std::string, int> all;
    return all;
  }
  static std::unique_ptr<at::ObserverContext> count(const at::RecordFunction& mark) {
    ++counts()[mark.name()];
    return nullptr;
  }

  at::CallbackHandle counting_ =
      at::addThreadLocalCallback(at::RecordFunctionCallback(count).scopes({at::RecordScope::USER_SCOPE}));
};

/// Runs `work` where the Trainer's kernels are in force.
inline void within_a_call(TrainerOptions options, const std::function<void()>& work) {
  Adder model;
  options.max_steps = 1;
  Trainer trainer(quiet(options));
  trainer.add<LambdaCallback>({.on_train_start = [&](Context&) { work(); }});
  trainer.fit(model, ones());
}

inline int threads_for(unsigned seed) {
  return std::array{1, 2, 1, 1, 3, 1, 1}.at(seed % 7);
}

inline std::optional<torch::Tensor> at_or_none(const Inputs& inputs, std::size_t place) {
  return place < inputs.size() ? std::optional(inputs[place]) : std::nullopt;
}

class Shapes {
 public:
  explicit Shapes(unsigned seed) : engine_(seed) { torch::manual_seed(seed); }

  std::int64_t below(std::int64_t end) {
    return static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(end));
  }
  /// Around the sizes at which a vector, a panel or a tile ends.
  std::int64_t side() {
    return std::array<std::int64_t, 14>{0, 1, 2, 15, 17, 32, 33, 64, 65, 80, 100, 257, 513, 530}.at(
        below(14));
  }

  /// Contiguous, transposed, a part of a larger tensor, with gaps, or repeated along a dimension.
  torch::Tensor tensor(std::vector<std::int64_t> sizes) {
    const std::int64_t kind = sizes.size() < 2 ? 0 : below(6);
    const std::vector<std::int64_t> wanted = sizes;
    if (kind == 1) std::swap(sizes.back(), sizes[sizes.size() - 2]);
    if (kind == 2) sizes.back() += 16 + below(2);
    if (kind == 3) sizes.back() *= 2;
    if (kind == 4) sizes[sizes.size() - 1 - static_cast<std::size_t>(below(2))] = 1;
    const torch::Tensor whole = torch::randn(sizes);
    if (kind == 1) return whole.transpose(-1, -2);
    if (kind == 2) return whole.narrow(-1, 3, wanted.back());
    return kind == 3 ? whole.slice(-1, 0, sizes.back(), 2) : whole.expand(wanted);
  }

 private:
  std::mt19937_64 engine_;
};

inline ::testing::AssertionResult is_close(const torch::Tensor& got, const torch::Tensor& exact,
                                           double tolerance = 1e-5) {
  if (got.sizes() != exact.sizes())
    return ::testing::AssertionFailure() << got.sizes() << " for " << exact.sizes();
  const double scale = got.numel() == 0 ? 0 : exact.nan_to_num(0, 0, 0).abs().max().item<double>();
  if (got.to(torch::kDouble).allclose(exact, 0, tolerance * std::max(scale, 1.0), /*equal_nan=*/true))
    return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << "off by " << (got - exact).abs().max().item<double>() << " of " << scale;
}

/// The value and the gradients, as float32 gives them with Fulmen's kernels and float64 with LibTorch's.
inline void expect_as_in_float64(const Formula& formula, const Inputs& inputs, double tolerance = 1e-5) {
  std::array<Inputs, 2> results;
  torch::Tensor direction;
  for (const bool exact : {false, true}) {
    Inputs leaves;
    for (const torch::Tensor& input : inputs)
      leaves.push_back((exact ? input.to(torch::kDouble) : input).detach().requires_grad_());
    const torch::Tensor value = formula(leaves);
    if (!exact) direction = torch::randn_like(value);
    results.at(exact ? 1 : 0) = torch::autograd::grad({value}, leaves, {direction.to(value.dtype())});
    results.at(exact ? 1 : 0).push_back(value);
  }
  for (std::size_t i = 0; i < results[0].size(); ++i)
    EXPECT_TRUE(is_close(results[0][i], results[1][i], tolerance)) << "result " << i;
}

/// A gradient by the first input, as a formula that can be differentiated in turn.
inline Formula with_second_derivative(Formula formula) {
  return [formula = std::move(formula)](const Inputs& x) {
    const torch::Tensor y = formula(x);
    // With equal weights, some of a norm's derivatives would cancel to nothing but rounding.
    const torch::Tensor weights =
        torch::arange(y.numel(), torch::kDouble).cos().view(y.sizes()).to(y.dtype());
    return torch::autograd::grad({y.pow(3)}, {x[0]}, {weights}, true, /*create_graph=*/true)[0];
  };
}

}  // namespace fulmen::testing
