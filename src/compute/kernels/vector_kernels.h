#pragma once

#include "compute/kernels/matrix.h"
#include "compute/kernels/windows.h"

// Loops in AVX-512. Call them only where `chosen_kernels` allows it. Apart from `copy`, they want the
// elements of a row to be adjacent.
namespace fulmen::detail::vectorized {

/// One of the strides of `to` must be 1.
void copy(Matrix to, Matrix from);
void sum_rows(float* sum, const Matrix& rows);

// `size` results, each from the elements at its own place. A backward pass is given the forward one's output.
void relu(std::int64_t size, float* result, const float* input);
void relu_backward(std::int64_t size, float* result, const float* gradient, const float* output);
void tanh(std::int64_t size, float* result, const float* input);
void tanh_backward(std::int64_t size, float* result, const float* gradient, const float* output);

void log_softmax(std::int64_t size, float* result, const float* input);
void scaled_exp(std::int64_t size, float* result, const float* input, float factor);

/// For one `row` of windows on an image whose channels are last: each one's greatest pixels, and their
/// places. A NaN beats all.
void max_pool(float* greatest, std::int64_t* where, const float* image, std::int64_t channels, Windows down,
              Windows across, std::int64_t row);

struct AdamStep {
  float beta1, one_less_beta1, beta2, one_less_beta2, eps;
  /// The weight, times the first, is added to the gradient, as in Adam. The second scales the weight, as in
  /// AdamW.
  float coupled_decay, weight_factor;
  /// With the corrections for the moments' bias.
  float step_size, root_factor;
};
void adam(std::int64_t size, float* weight, float* mean, float* square, const float* gradient,
          const AdamStep& step);

}  // namespace fulmen::detail::vectorized
