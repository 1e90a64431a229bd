// Batch norm and group norm of images whose channels are last. Each takes two passes over the pixels: one for
// sums in each channel, and one that scales and shifts each channel.
#include <cmath>

#include "compute/kernels/routes.h"

namespace fulmen::detail {
namespace {

using OptionalTensor = const std::optional<at::Tensor>&;
using Three = std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor>>;

/// Pixels that are normalized together: a whole batch, or one image. Each `width` channels share their
/// statistics.
class Normalized {
 public:
  Normalized(const Matrix& input, std::int64_t width, const float* weight)
      : input_(input),
        parts_(input),
        width_(width),
        weight_(weight),
        sums_(2 * parts_.count * input.columns),
        factors_(4 * input.columns) {}

  double values_of_a_group() const { return static_cast<double>(input_.rows * width_); }

  /// Calls `note(group, mean, variance)`, which returns the scale.
  template <class Note>
  void forward(const Matrix& result, const float* bias, const Note& note) {
    parts_.for_each([&](std::int64_t part) {
      vectorized().column_moments(sums(part, 0), sums(part, 1), parts_.of(input_, part));
    });
    for (std::int64_t first = 0; first < input_.columns; first += width_) {
      const auto average = [&](const auto& term) {
        double sum = 0;
        for (std::int64_t part = 0; part < parts_.count; ++part) {
          const auto rows = static_cast<double>(parts_.of(input_, part).rows);
          for (std::int64_t c = first; c < first + width_; ++c)
            sum += term(rows, sums(part, 0)[c], sums(part, 1)[c]);
        }
        return sum / values_of_a_group();
      };
      const double mean = average([](double rows, double own, double /*squares*/) { return rows * own; });
      const double variance = average([&](double rows, double own, double squares) {
        return squares + (rows * (own - mean) * (own - mean));
      });
      const double scale = note(first / width_, mean, variance);
      for (std::int64_t c = first; c < first + width_; ++c)
        set_factors(c, mean, scale * weight(c), bias != nullptr ? bias[c] : 0, 0);
    }
    apply_factors(result, {});
  }

  /// `result` may have no data. `mean` and `scale` have a value for each group.
  void backward(const Matrix& result, float* of_weight, float* of_bias, const Matrix& gradient,
                const float* mean, const float* scale) {
    for (std::int64_t c = 0; c < input_.columns; ++c) factors_[c] = mean[c / width_];
    parts_.for_each([&](std::int64_t part) {
      vectorized().column_gradients(sums(part, 0), sums(part, 1), parts_.of(gradient, part),
                                    parts_.of(input_, part), factors_.data());
    });
    const std::int64_t stride = 2 * input_.columns;
    vectorized().sum_rows(of_bias, {sums(0, 0), parts_.count, input_.columns, stride});
    vectorized().sum_rows(of_weight, {sums(0, 1), parts_.count, input_.columns, stride});
    for (std::int64_t first = 0, group = 0; first < input_.columns; first += width_, ++group) {
      double shift = 0;
      double slope = 0;
      for (std::int64_t c = first; c < first + width_; ++c) {
        of_weight[c] *= scale[group];
        shift -= weight(c) * of_bias[c];
        slope -= weight(c) * of_weight[c];
      }
      const double share = scale[group] / values_of_a_group();
      for (std::int64_t c = first; c < first + width_; ++c)
        set_factors(c, mean[group], slope * share * scale[group], shift * share, scale[group] * weight(c));
    }
    if (result.data != nullptr) apply_factors(result, gradient);
  }

 private:
  double weight(std::int64_t channel) const { return weight_ != nullptr ? weight_[channel] : 1; }
  float* sums(std::int64_t part, int which) { return &sums_[((2 * part) + which) * input_.columns]; }

  void set_factors(std::int64_t channel, double mean, double of_input, double shift, double of_gradient) {
    for (const double factor : {mean, of_input, shift, of_gradient}) {
      factors_[channel] = static_cast<float>(factor);
      channel += input_.columns;
    }
  }

  void apply_factors(const Matrix& result, const Matrix& gradient) const {
    const auto row = [&](std::int64_t index) { return &factors_[index * input_.columns]; };
    parts_.for_each([&](std::int64_t part) {
      vectorized().scale_columns(parts_.of(result, part), parts_.of(input_, part),
                                 gradient.data != nullptr ? parts_.of(gradient, part) : gradient,
                                 {row(0), row(1), row(2), row(3)});
    });
  }

  Matrix input_;
  RowParts parts_;
  std::int64_t width_;
  const float* weight_;
  /// Two rows for each part.
  std::vector<float> sums_;
  /// The four rows of `ColumnFactors`.
  std::vector<float> factors_;
};

bool are_pixels(const at::Tensor& input, std::initializer_list<std::optional<at::Tensor>> of_channels) {
  return has_floats(input) && has_channels_last(input) && !input.is_contiguous() &&
         std::ranges::all_of(of_channels,
                             [&](OptionalTensor one) { return is_absent_or_vector(one, input.size(1)); });
}

Three only(std::array<bool, 3> wanted, const at::Tensor& first, const at::Tensor& second,
           const at::Tensor& third) {
  return std::tuple(wanted[0] ? first : at::Tensor(), wanted[1] ? second : at::Tensor(),
                    wanted[2] ? third : at::Tensor());
}

Three batch_norm(const at::Tensor& input, OptionalTensor weight, OptionalTensor bias,
                 OptionalTensor running_mean, OptionalTensor running_variance, bool training, double momentum,
                 double eps) {
  if (!training || !are_pixels(input, {weight, bias, running_mean, running_variance}) ||
      (floats_or_null(running_mean) == nullptr) != (floats_or_null(running_variance) == nullptr)) {
    return {};
  }
  const at::Tensor result = empty_images(input.sizes());
  const at::Tensor means = empty_floats({input.size(1)});
  const at::Tensor scales = empty_floats({input.size(1)});
  const auto writable = [](OptionalTensor running) {
    return running && running->defined() ? running->data_ptr<float>() : nullptr;
  };
  const std::array running = {writable(running_mean), writable(running_variance)};
  const std::array saved = {floats_of(means), floats_of(scales)};
  Normalized batch(pixels_of(input), 1, floats_or_null(weight));
  const double unbiased = batch.values_of_a_group() / (batch.values_of_a_group() - 1);
  batch.forward(pixels_of(result), floats_or_null(bias), [&](std::int64_t c, double mean, double variance) {
    const auto update = [&](float* values, double latest) {
      if (values != nullptr)
        values[c] = static_cast<float>((momentum * latest) + ((1 - momentum) * values[c]));
    };
    update(running[0], mean);
    update(running[1], variance * unbiased);
    saved[0][c] = static_cast<float>(mean);
    return saved[1][c] = variance + eps == 0 ? 0 : static_cast<float>(1 / std::sqrt(variance + eps));
  });
  return std::tuple(result, means, scales);
}

Three batch_norm_backward(const at::Tensor& gradient, const at::Tensor& input, OptionalTensor weight,
                          OptionalTensor /*running_mean*/, OptionalTensor /*running_variance*/,
                          OptionalTensor mean, OptionalTensor scale, bool training, double /*eps*/,
                          std::array<bool, 3> wanted) {
  if (!training || !are_pixels(input, {weight, mean, scale}) || !has_floats(gradient) ||
      gradient.sizes() != input.sizes() || floats_or_null(mean) == nullptr ||
      floats_or_null(scale) == nullptr) {
    return {};
  }
  const at::Tensor dense = gradient.contiguous(channels_last);
  const at::Tensor of_input = wanted[0] ? empty_images(input.sizes()) : at::Tensor();
  const at::Tensor of_weight = empty_floats({input.size(1)});
  const at::Tensor of_bias = empty_floats({input.size(1)});
  Normalized(pixels_of(input), 1, floats_or_null(weight))
      .backward(wanted[0] ? pixels_of(of_input) : Matrix(), floats_of(of_weight), floats_of(of_bias),
                pixels_of(dense), floats_or_null(mean), floats_or_null(scale));
  return only(wanted, of_input, of_weight, of_bias);
}

Matrix image_of(const at::Tensor& images, std::int64_t index) {
  const std::int64_t pixels = images.size(2) * images.size(3);
  return pixels_of(images).block(index * pixels, 0, pixels, images.size(1));
}

/// With fewer images than threads, the threads share each image.
template <class Work>
void for_each_image(const at::Tensor& images, const Work& work) {
  const std::int64_t count = images.size(0);
  in_parallel(count, count < usable_threads() ? 0 : images.numel() / count * work_of_an_element,
              [&](std::int64_t first, std::int64_t end) {
                for (std::int64_t n = first; n < end; ++n) work(n);
              });
}

bool are_groups(const at::Tensor& input, const c10::SymInt& count, const c10::SymInt& channels,
                const c10::SymInt& pixels, std::int64_t groups) {
  return count == input.size(0) && channels == input.size(1) && pixels == input.size(2) * input.size(3) &&
         groups > 0 && input.size(1) % groups == 0;
}

Three group_norm(const at::Tensor& input, OptionalTensor weight, OptionalTensor bias,
                 const c10::SymInt& count, const c10::SymInt& channels, const c10::SymInt& pixels,
                 std::int64_t groups, double eps) {
  if (!are_pixels(input, {weight, bias}) || !are_groups(input, count, channels, pixels, groups)) return {};
  const at::Tensor result = empty_images(input.sizes());
  const at::Tensor means = empty_floats({input.size(0), groups});
  const at::Tensor scales = empty_floats({input.size(0), groups});
  for_each_image(input, [&](std::int64_t n) {
    Normalized(image_of(input, n), input.size(1) / groups, floats_or_null(weight))
        .forward(image_of(result, n), floats_or_null(bias),
                 [&](std::int64_t group, double mean, double variance) {
                   matrix_of(means).row(n)[group] = static_cast<float>(mean);
                   return matrix_of(scales).row(n)[group] = static_cast<float>(1 / std::sqrt(variance + eps));
                 });
  });
  return std::tuple(result, means, scales);
}

Three group_norm_backward(const at::Tensor& gradient, const at::Tensor& input, const at::Tensor& mean,
                          const at::Tensor& scale, OptionalTensor weight, const c10::SymInt& count,
                          const c10::SymInt& channels, const c10::SymInt& pixels, std::int64_t groups,
                          std::array<bool, 3> wanted) {
  const auto is_of_groups = [&](const at::Tensor& saved) {
    return has_floats(saved) && saved.is_contiguous() && saved.sizes().equals({input.size(0), groups});
  };
  if (!are_pixels(input, {weight}) || !are_groups(input, count, channels, pixels, groups) ||
      !has_floats(gradient) || gradient.sizes() != input.sizes() || !is_of_groups(mean) ||
      !is_of_groups(scale)) {
    return {};
  }
  const at::Tensor dense = gradient.contiguous(channels_last);
  const at::Tensor of_input = wanted[0] ? empty_images(input.sizes()) : at::Tensor();
  const at::Tensor of_weights = empty_floats(input.sizes().slice(0, 2));
  const at::Tensor of_biases = empty_floats(input.sizes().slice(0, 2));
  for_each_image(input, [&](std::int64_t n) {
    Normalized(image_of(input, n), input.size(1) / groups, floats_or_null(weight))
        .backward(wanted[0] ? image_of(of_input, n) : Matrix(), rows_of(of_weights).row(n),
                  rows_of(of_biases).row(n), image_of(dense, n), rows_of(mean).row(n), rows_of(scale).row(n));
  });
  return only(wanted, of_input, sum_of_rows(rows_of(of_weights)), sum_of_rows(rows_of(of_biases)));
}

}  // namespace

void route_channel_norms() {
  route<at::_ops::native_batch_norm, batch_norm>();
  route<at::_ops::native_batch_norm_backward, batch_norm_backward>();
  route<at::_ops::native_group_norm, group_norm>();
  route<at::_ops::native_group_norm_backward, group_norm_backward>();
}

}  // namespace fulmen::detail
