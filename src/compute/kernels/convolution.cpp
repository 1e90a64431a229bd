// Convolutions of images whose channels are last, as matrix products with their patches. The weights stay in
// their layout, and the patches are read as the product needs them.

#include <ATen/ATen.h>

#include "compute/kernels/matrix_product.h"
#include "compute/kernels/routes.h"
#include "compute/kernels/winograd.h"

namespace fulmen::detail {
namespace {

class Convolution {
 public:
  /// Empty unless it is such a convolution, and LibTorch would give its result with channels last.
  static std::optional<Convolution> of(const at::Tensor& images, const at::Tensor& weight,
                                       c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                                       c10::SymIntArrayRef dilation, bool transposed,
                                       c10::SymIntArrayRef output_padding, const c10::SymInt& groups) {
    const auto is_last = [](const at::Tensor& tensor) {
      return tensor.suggest_memory_format() == channels_last;
    };
    const auto has_one_or_two = [](c10::SymIntArrayRef list) { return list.size() == 1 || list.size() == 2; };
    if (!has_floats(images) || !has_floats(weight) || images.dim() != 4 || weight.dim() != 4 || transposed ||
        std::ranges::any_of(output_padding, [](const c10::SymInt& one) { return one != 0; }) ||
        !std::ranges::all_of(std::array{stride, padding, dilation}, has_one_or_two) ||
        dilation.front() != 1 || dilation.back() != 1 || (!is_last(images) && !is_last(weight))) {
      return {};
    }
    const bool is_depthwise = groups > 1 && groups == images.size(1) && groups == weight.size(0);
    if (is_depthwise ? weight.size(1) != 1 : groups != 1 || weight.size(1) != images.size(1)) return {};
    const Windows down{images.size(2), weight.size(2), stride.front().expect_int(),
                       padding.front().expect_int()};
    const Windows across{images.size(3), weight.size(3), stride.back().expect_int(),
                         padding.back().expect_int()};
    if (!down.is_valid() || !across.is_valid()) return {};
    return Convolution(images, weight, down, across, is_depthwise);
  }

  std::array<std::int64_t, 4> output_sizes() const {
    return {images_.size(0), outputs_, patches_.down.count(), patches_.across.count()};
  }

  /// `bias` may be null.
  at::Tensor forward(float* bias) const {
    at::Tensor result = empty_images(output_sizes());
    if (is_depthwise_) {
      in_parallel(images_.size(0) * patches_.down.count(),
                  patches_.across.count() * length_ * work_of_an_element,
                  [&](std::int64_t first, std::int64_t end) {
                    for (std::int64_t line = first; line < end; ++line)
                      vectorized().depthwise(floats_of(result), patches_, floats_of(weight_), bias, line);
                  });
    } else if (winograd_) {
      winograd_->forward(result, bias);
    } else {
      with_patches([&](const Factor& patches) {
        own_product(pixels_of(result), {bias, windows_, outputs_, 0}, patches, filters().t());
      });
    }
    return result;
  }

  /// Those of the images and the weight. `gradient` has its channels last.
  std::array<at::Tensor, 2> backward(const at::Tensor& gradient, bool of_images, bool of_weight) const {
    if (is_depthwise_) return depthwise_backward(gradient);
    std::array<at::Tensor, 2> of;
    if (of_weight) {
      of[1] = empty_images(weight_.sizes());
      if (winograd_) {
        winograd_->backward_to_weight(of[1], gradient);
      } else {
        with_patches([&](const Factor& patches) {
          own_product({floats_of(of[1]), outputs_, length_, length_}, {}, pixels_of(gradient).t(), patches);
        });
      }
    }
    if (of_images) {
      of[0] = empty_images(images_.sizes());
      if (winograd_) {
        winograd_->backward_to_images(of[0], gradient);
      } else if (is_pointwise()) {
        own_product(pixels_of(of[0]), {}, pixels_of(gradient), filters());
      } else if (has_stride_one() && !has_few_windows()) {
        convolve_back(of[0], gradient);
      } else {
        spread_back(of[0], gradient);
      }
    }
    return of;
  }

 private:
  Convolution(const at::Tensor& images, const at::Tensor& weight, Windows down, Windows across,
              bool is_depthwise)
      : images_(images.contiguous(channels_last)),
        weight_(is_depthwise ? weight.permute({1, 2, 3, 0}).contiguous() : weight.contiguous(channels_last)),
        patches_{floats_of(images_), images.size(1), down, across},
        outputs_(weight.size(0)),
        windows_(images.size(0) * down.count() * across.count()),
        length_(down.size * across.size * images.size(1)),
        is_depthwise_(is_depthwise),
        winograd_(is_depthwise ? std::nullopt : Winograd::of(patches_, images.size(0), weight_)) {}

  bool has_stride_one() const { return patches_.down.stride == 1 && patches_.across.stride == 1; }
  bool is_pointwise() const { return has_stride_one() && length_ == patches_.channels; }
  /// Then all patches together are smaller than the weight, which is better left where it is.
  bool has_few_windows() const { return windows_ < outputs_; }
  Matrix filters() const { return {floats_of(weight_), outputs_, length_, length_}; }

  void with_patches(c10::function_ref<void(const Factor&)> use) const {
    const auto read = [this](const Matrix& to, std::int64_t top, std::int64_t left) {
      vectorized().read_patches(to, patches_, top, left);
    };
    if (is_pointwise()) {
      use(pixels_of(images_));
    } else if (has_few_windows()) {
      const at::Tensor all = empty_floats({windows_, length_});
      in_parallel(windows_, length_ * work_of_an_element, [&](std::int64_t first, std::int64_t end) {
        read(matrix_of(all).block(first, 0, end - first, length_), first, 0);
      });
      use(matrix_of(all));
    } else {
      use({windows_, length_, read});
    }
  }

  /// At a stride of 1, the images' gradient is a convolution with the mirrored filters.
  void convolve_back(const at::Tensor& result, const at::Tensor& gradient) const {
    const auto back = [](const Windows& windows) {
      return Windows{windows.count(), windows.size, 1, windows.size - 1 - windows.padding};
    };
    const Patches patches{floats_of(gradient), outputs_, back(patches_.down), back(patches_.across)};
    const std::int64_t taps = length_ / patches_.channels;
    const auto read_gradient = [&](const Matrix& to, std::int64_t top, std::int64_t left) {
      vectorized().read_patches(to, patches, top, left);
    };
    const auto read_filters = [&](const Matrix& to, std::int64_t top, std::int64_t left) {
      for (std::int64_t row = 0; row < to.rows;) {
        const std::int64_t tap = taps - 1 - ((top + row) / outputs_);
        const Matrix from = filters().block((top + row) % outputs_, (tap * patches_.channels) + left,
                                            to.rows - row, to.columns);
        vectorized().copy(to.block(row, 0, from.rows, to.columns), from);
        row += from.rows;
      }
    };
    const Matrix pixels = pixels_of(result);
    own_product(pixels, {}, {pixels.rows, taps * outputs_, read_gradient},
                {taps * outputs_, pixels.columns, read_filters});
  }

  /// At any stride, the gradient of each patch is added to its pixels. It takes a few images at a time.
  void spread_back(const at::Tensor& result, const at::Tensor& gradient) const {
    constexpr std::int64_t usual_floats = 1 << 18;
    const std::int64_t count = images_.size(0);
    const std::int64_t windows = windows_ / count;
    const std::int64_t wanted = std::max(outputs_, usual_floats / length_) * usable_threads();
    const std::int64_t at_once = std::min(count, at::divup(wanted, windows));
    const at::Tensor memory = empty_floats({at_once * windows, length_});
    const Patches target{floats_of(result), patches_.channels, patches_.down, patches_.across};
    for (std::int64_t done = 0; done < count; done += at_once) {
      const Matrix part = pixels_of(gradient).block(done * windows, 0, at_once * windows, outputs_);
      const Matrix of_patches = matrix_of(memory).block(0, 0, part.rows, length_);
      own_product(of_patches, {}, part, filters());
      in_parallel(part.rows / windows, windows * length_ * work_of_an_element,
                  [&](std::int64_t first, std::int64_t end) {
                    for (std::int64_t n = first; n < end; ++n) {
                      clear_image(result, done + n);
                      vectorized().add_patches(of_patches.block(n * windows, 0, windows, length_), target,
                                               (done + n) * windows);
                    }
                  });
    }
  }

  std::array<at::Tensor, 2> depthwise_backward(const at::Tensor& gradient) const {
    const std::int64_t count = images_.size(0);
    const std::int64_t lines = patches_.down.count();
    const at::Tensor of_images = empty_images(images_.sizes());
    const at::Tensor of_each = at::zeros({count, length_}, at::kFloat);
    in_parallel(
        count, windows_ / count * length_ * work_of_an_element, [&](std::int64_t first, std::int64_t end) {
          for (std::int64_t n = first; n < end; ++n) {
            clear_image(of_images, n);
            for (std::int64_t line = n * lines; line < (n + 1) * lines; ++line) {
              vectorized().depthwise_backward(floats_of(of_images), matrix_of(of_each).row(n),
                                              floats_of(gradient), patches_, floats_of(weight_), line);
            }
          }
        });
    const at::Tensor sum = empty_floats({length_ / outputs_, outputs_});
    const at::Tensor of_weight = empty_images({outputs_, 1, patches_.down.size, patches_.across.size});
    vectorized().sum_rows(floats_of(sum), matrix_of(of_each));
    vectorized().copy({floats_of(of_weight), outputs_, sum.size(0), sum.size(0)}, matrix_of(sum).t());
    return {of_images, of_weight};
  }

  static void clear_image(const at::Tensor& images, std::int64_t index) {
    const std::int64_t size = images.numel() / images.size(0);
    std::fill_n(floats_of(images) + (index * size), size, 0.0F);
  }

  at::Tensor images_;
  at::Tensor weight_;
  Patches patches_;
  std::int64_t outputs_;
  /// The rows and the columns of the patches.
  std::int64_t windows_, length_;
  bool is_depthwise_;
  std::optional<Winograd> winograd_;
};

std::optional<at::Tensor> convolve(const at::Tensor& images, const at::Tensor& weight,
                                   const std::optional<at::Tensor>& bias, c10::SymIntArrayRef stride,
                                   c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation, bool transposed,
                                   c10::SymIntArrayRef output_padding, const c10::SymInt& groups) {
  const auto convolution =
      Convolution::of(images, weight, stride, padding, dilation, transposed, output_padding, groups);
  if (!convolution || !is_absent_or_vector(bias, weight.size(0))) return {};
  return convolution->forward(floats_or_null(bias));
}

std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor>> convolve_backward(
    const at::Tensor& gradient, const at::Tensor& images, const at::Tensor& weight,
    at::OptionalSymIntArrayRef /*bias_sizes*/, c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
    c10::SymIntArrayRef dilation, bool transposed, c10::SymIntArrayRef output_padding,
    const c10::SymInt& groups, std::array<bool, 3> wanted) {
  const auto convolution =
      Convolution::of(images, weight, stride, padding, dilation, transposed, output_padding, groups);
  if (!convolution || !has_floats(gradient) || !gradient.sizes().equals(convolution->output_sizes()))
    return {};
  const at::Tensor dense = gradient.contiguous(channels_last);
  auto [of_images, of_weight] = convolution->backward(dense, wanted[0], wanted[1]);
  if (wanted[1] && weight.is_contiguous()) of_weight = of_weight.contiguous();  // Autograd's copy is slower.
  const at::Tensor of_bias = wanted[2] ? sum_of_rows(pixels_of(dense)) : at::Tensor();
  return std::tuple(wanted[0] ? of_images : at::Tensor(), wanted[1] ? of_weight : at::Tensor(), of_bias);
}

}  // namespace

void route_convolution() {
  route<at::_ops::convolution, convolve>();
  route<at::_ops::convolution_backward, convolve_backward>();
}

}  // namespace fulmen::detail
