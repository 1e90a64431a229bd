#include "compute/kernels/comparison.h"

namespace fulmen::testing {
namespace {

/// Unlike `contiguous`, this sets the strides of a tensor with one channel too.
torch::Tensor with_channels_last(const torch::Tensor& x) {
  return x.to(x.options(), false, false, at::MemoryFormat::ChannelsLast);
}

/// Now and then they are none, a part of wider ones, or have a NaN.
torch::Tensor random_images(Shapes& shapes, std::int64_t channels, std::int64_t least_side) {
  const std::int64_t kind = shapes.below(12);
  const std::int64_t most = shapes.below(3) == 0 ? 3 : 24;
  const torch::Tensor images =
      with_channels_last(torch::randn({kind == 0 ? 0 : 1 + shapes.below(5), channels + (kind < 3 ? 2 : 0),
                                       least_side + shapes.below(most), least_side + shapes.below(most)}))
          .narrow(1, 0, channels);
  if (kind == 3) images[0][0][images.size(2) / 2][images.size(3) / 2] = NAN;
  return images;
}

TEST_F(Kernels, PoolingAndFlatteningOfChannelsLast) {
  within_a_call({.compile = true}, [] {
    for (unsigned seed = 0; seed < 60; ++seed) {
      SCOPED_TRACE(seed);
      Shapes shapes(seed);
      // With ties, of which the first must win.
      torch::Tensor images =
          torch::randn({2, 1 + shapes.below(35), 3 + shapes.below(9), 3 + shapes.below(9)}).round();
      if (seed % 4 == 0) images[0][0][1][1] = NAN;
      if (seed % 5 == 0) images[1].fill_(-INFINITY);
      images = images.contiguous(at::MemoryFormat::ChannelsLast);
      const std::vector<std::int64_t> size = {2 + shapes.below(2), 2 + shapes.below(2)};
      const std::vector<std::int64_t> stride = {1 + shapes.below(3), 1 + shapes.below(3)};
      const std::int64_t padding = shapes.below(2);
      expect_as_in_float64(
          [&](const Inputs& x) {
            return torch::max_pool2d(x[0], size, stride, padding, 1, seed % 7 == 0).flatten(1);
          },
          {images});
    }
  });
  expect_served({"max_pool2d_with_indices", "max_pool2d_with_indices_backward", "clone"}, 30);
}

TEST_F(Kernels, Convolutions) {
  for (unsigned seed = 0; seed < 240; ++seed) {
    SCOPED_TRACE(seed);
    Shapes shapes(seed);
    at::set_num_threads(threads_for(seed));
    const auto width = [&] { return std::array{1, 3, 16, 24, 33, 64, 70}.at(shapes.below(7)); };
    const std::int64_t channels = width();
    const std::int64_t groups = seed % 4 == 0 ? channels : 1;
    const std::int64_t outputs = groups > 1 ? groups : width();
    std::vector<std::int64_t> size = {1 + shapes.below(4), 1 + shapes.below(4)};
    std::vector<std::int64_t> stride = {1 + shapes.below(3), 1 + shapes.below(3)};
    if (seed % 3 > 0) size.assign(2, shapes.below(3) == 0 ? 1 : 3);
    if (seed % 3 > 0) stride.assign(2, shapes.below(3) == 0 ? 2 : 1);
    const std::vector padding = {shapes.below((size[0] / 2) + 1), shapes.below((size[1] / 2) + 1)};
    Inputs x = {
        random_images(shapes, channels, std::max(size[0] - (2 * padding[0]), size[1] - (2 * padding[1])) + 1),
        with_channels_last(torch::randn({outputs, channels / groups, size[0], size[1]})),
        torch::randn({outputs})};
    if (const std::int64_t plain = shapes.below(8); plain < 2) x[plain] = x[plain].contiguous();
    x.resize(2 + shapes.below(2));
    const Formula convolve = [&](const Inputs& in) {
      return torch::conv2d(in[0], in[1], at_or_none(in, 2), stride, padding, 1, groups);
    };
    const bool is_last = convolve(x).is_contiguous(at::MemoryFormat::ChannelsLast);
    within_a_call({.compile = true}, [&] {
      EXPECT_EQ(convolve(x).is_contiguous(at::MemoryFormat::ChannelsLast), is_last);
      expect_as_in_float64(convolve, x);
      if (seed % 5 == 0 && x[0].numel() > 0) expect_as_in_float64(with_second_derivative(convolve), x, 1e-4);
    });
  }
  expect_served({"convolution", "convolution_backward"}, 180);
}

TEST_F(Kernels, ConvolutionsThatAreLargeEnoughForWinograds) {
  for (unsigned seed = 0; seed < 21; ++seed) {
    SCOPED_TRACE(seed);
    Shapes shapes(seed);
    at::set_num_threads(threads_for(seed));
    const std::int64_t channels = 16 + shapes.below(60);
    const std::int64_t outputs = 16 + shapes.below(60);
    const Inputs x = {random_images(shapes, channels, 26),
                      with_channels_last(torch::randn({outputs, channels, 3, 3})), torch::randn({outputs})};
    const std::vector padding = {shapes.below(2), shapes.below(2)};
    within_a_call({.compile = true}, [&] {
      expect_as_in_float64([&](const Inputs& in) { return torch::conv2d(in[0], in[1], in[2], 1, padding); },
                           x, 2e-6);
    });
  }
  expect_served({"convolution", "convolution_backward"}, 15);
}

TEST_F(Kernels, BatchNormAndGroupNorm) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Shapes shapes(seed);
    at::set_num_threads(threads_for(seed));
    const std::int64_t groups = 1 + shapes.below(9);
    const std::int64_t channels = groups * (1 + shapes.below(9));
    Inputs x = {random_images(shapes, channels, 3), torch::randn({channels}), torch::randn({channels})};
    x.resize(seed % 3 == 0 ? 1 : 3);
    const Formula of_batch = [](const Inputs& in) {
      const torch::Tensor mean = torch::full({in[0].size(1)}, 0.5, in[0].dtype());
      const torch::Tensor variance = mean * 4;
      // For a single image, LibTorch's own kernel needs the contiguous layout.
      const torch::Tensor images = in[0].scalar_type() == at::kDouble ? in[0].contiguous() : in[0];
      const torch::Tensor result = torch::batch_norm(images, at_or_none(in, 1), at_or_none(in, 2), mean,
                                                     variance, true, 0.3, 1e-5, false);
      return result + (mean + (3 * variance)).view({-1, 1, 1});
    };
    const Formula of_groups = [&](const Inputs& in) {
      const torch::Tensor images = in[0].scalar_type() == at::kDouble ? in[0].contiguous() : in[0];
      return torch::group_norm(images, groups, at_or_none(in, 1), at_or_none(in, 2));
    };
    within_a_call({.compile = true}, [&] {
      for (const Formula& norm : {of_batch, of_groups}) {
        expect_as_in_float64(norm, x);
        if (x[0].numel() > 0) expect_as_in_float64(with_second_derivative(norm), x, 1e-4);
      }
    });
  }
  expect_served(
      {"native_batch_norm", "native_batch_norm_backward", "native_group_norm", "native_group_norm_backward"},
      30);
}

TEST_F(Kernels, NormsKeepASmallSpreadBesideALargeMean) {
  const torch::Tensor images = with_channels_last(torch::randn({4, 20, 60, 60}) + 1000);
  const auto spread = [](const torch::Tensor& normalized) {
    return normalized.to(torch::kDouble).std().item<double>();
  };
  within_a_call({.compile = true}, [&] {
    EXPECT_NEAR(spread(torch::batch_norm(images, {}, {}, {}, {}, true, 0.1, 0, false)), 1, 1e-4);
    EXPECT_NEAR(spread(torch::group_norm(images, 4, {}, {}, 0)), 1, 1e-4);
    EXPECT_NEAR(spread(torch::layer_norm(images, {60}, {}, {}, 0)), 1, 1e-4);
    const torch::Tensor equal = with_channels_last(torch::full({2, 4, 3, 768}, 1000.1));
    for (const torch::Tensor& normalized : {torch::batch_norm(equal, {}, {}, {}, {}, true, 0.1, 1e-5, false),
                                            torch::group_norm(equal, 2), torch::layer_norm(equal, {768})})
      EXPECT_FALSE(normalized.any().item<bool>());
  });
  expect_served({"native_batch_norm", "native_group_norm", "native_layer_norm"});
}

}  // namespace
}  // namespace fulmen::testing
