#pragma once

#include <random>

#include <fulmen/fulmen.h>

namespace fulmen::testing {

/// Layers that the seed draws, each from [samples, channels, length] to the same.
class RandomNetwork : public torch::nn::Module {
 public:
  explicit RandomNetwork(int seed) : random_(static_cast<unsigned>(seed)) {
    torch::manual_seed(seed);
    // Some are equal to a batch size that is recorded.
    channels_ = 2 * draw(1, 3);
    length_ = draw(2, 7);
    for (std::int64_t left = draw(2, 6); left > 0; --left)
      layers_.push_back(draw(0, 1) == 0 ? weighted() : plain());
    forward(example(8));  // It moves the norms' statistics.
  }

  at::Tensor example(std::int64_t samples) const { return torch::randn({samples, channels_, length_}); }

  at::Tensor forward(at::Tensor x) {
    for (const Layer& layer : layers_) x = layer(x);
    return x;
  }

 private:
  using Layer = std::function<at::Tensor(const at::Tensor&)>;

  std::int64_t draw(std::int64_t least, std::int64_t most) {
    return least + static_cast<std::int64_t>(random_() % static_cast<unsigned>(most - least + 1));
  }

  template <class Holder>
  Holder own(const Holder& module) {
    register_module("layer" + std::to_string(layers_.size()), module.ptr());
    return module;
  }

  template <class Holder>
  Layer calling(const Holder& module) {
    return [layer = own(module).ptr()](const at::Tensor& x) { return layer->forward(x); };
  }

  Layer weighted() {
    namespace nn = torch::nn;
    switch (draw(0, 7)) {
      case 0: return calling(nn::Linear(nn::LinearOptions(length_, length_).bias(draw(0, 1) == 0)));
      case 1:
        return calling(nn::Conv1d(nn::Conv1dOptions(channels_, channels_, 3).padding(1).groups(draw(1, 2))));
      case 2: return calling(nn::BatchNorm1d(channels_));
      case 3: return calling(nn::GroupNorm(nn::GroupNormOptions(1, channels_).eps(0.1)));
      case 4: return calling(nn::LayerNorm(nn::LayerNormOptions({length_}).eps(0.1)));
      case 5: return calling(nn::Dropout(0.5));
      case 6:
        return [gru = own(nn::GRU(nn::GRUOptions(length_, length_).batch_first(true))).ptr()](
                   const at::Tensor& x) { return std::get<0>(gru->forward(x)); };
      default:
        return [attention = own(nn::MultiheadAttention(channels_, 2)).ptr()](const at::Tensor& x) {
          const at::Tensor steps = x.permute({2, 0, 1});
          return x + std::get<0>(attention->forward(steps, steps, steps)).permute({1, 2, 0});
        };
    }
  }

  Layer plain() {
    using namespace torch::indexing;
    const std::vector<Layer> all = {
        [](const at::Tensor& x) { return torch::gelu(x, "tanh") + (1 - x.sigmoid()); },
        [](const at::Tensor& x) { return x.reshape({x.size(0) * x.size(1), -1}).softmax(1).view(x.sizes()); },
        [](const at::Tensor& x) { return x - (x.sum(0) / x.size(0)); },
        [](const at::Tensor& x) { return torch::cat({x, x.flip(0)}).slice(0, 1, x.size(0) + 1); },
        [](const at::Tensor& x) { return x * torch::tensor(std::vector<float>(x.size(2), 0.5F)); },
        [](const at::Tensor& x) { return torch::max_pool1d(x, 3, 1, 1) - std::get<0>(x.max(1, true)); },
        [](const at::Tensor& x) { return x.masked_fill(x < -1, -INFINITY).exp().clamp_max(3); },
        [](const at::Tensor& x) {
          return x.index({Slice(), torch::arange(x.size(1)).flip(0)})
              .to(at::kDouble)
              .sin()
              .to(x.scalar_type());
        },
        [](const at::Tensor& x) {
          const std::vector<at::Tensor> halves = x.chunk(2, 1);
          return torch::cat({halves[1].tanh(), halves[0]}, 1);
        },
        [](const at::Tensor& x) {
          at::Tensor y = torch::zeros(x.sizes(), x.options());
          y.index_put_({Ellipsis, Slice(1)}, x.index({Ellipsis, Slice(None, -1)}));
          return y.index_put_({Ellipsis, 0}, 0.25).relu_();
        },
        [](const at::Tensor& x) {
          const std::int64_t n = x.size(0);
          const at::Tensor pairs = torch::einsum("acl,bcl->ab", {x, x}).tanh().reshape({n * n});
          return x + pairs.view({n, n}).mean(1).view({n, 1, 1});
        },
    };
    return all[static_cast<std::size_t>(draw(0, std::ssize(all) - 1))];
  }

  std::mt19937 random_;
  std::int64_t channels_ = 0;
  std::int64_t length_ = 0;
  std::vector<Layer> layers_;
};

}  // namespace fulmen::testing
