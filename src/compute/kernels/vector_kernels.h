#pragma once

#include "compute/kernels/matrix.h"
#include "compute/kernels/windows.h"

namespace fulmen::detail {

/// The right side of a product, cut into panels of `VectorKernels::panel_columns`. Its rows can be read up to
/// a whole number of vectors.
struct Panels {
  const float* data;
  std::int64_t row_stride, panel_stride;
};

/// The windows of a convolution on images whose channels are last. As a matrix, it has a row for each window,
/// and a column for each of a window's values.
struct Patches {
  float* images;
  std::int64_t channels;
  Windows down, across;
};

/// Square tiles on images whose channels are last, `down` by `across` on each. They lie two pixels apart.
struct Tiles {
  float* images;
  std::int64_t channels, height, width, down, across;
  std::int64_t top_padding = 0, left_padding = 0;
};

/// Some tiles after Winograd's transform: 16 matrices, each with a row of channels for each tile.
struct Planes {
  float* data;
  std::int64_t tiles, stride;
};

/// For each column, `gradient * of_gradient + (input - mean) * of_input + shift`.
struct ColumnFactors {
  const float *mean, *of_input, *shift;
  const float* of_gradient = nullptr;
};

struct AdamStep {
  float beta1, one_less_beta1, beta2, one_less_beta2, eps;
  /// The weight, times the first, is added to the gradient, as in Adam. The second scales the weight, as in
  /// AdamW.
  float coupled_decay, weight_factor;
  /// With the corrections for the moments' bias.
  float step_size, root_factor;
};

/// The innermost loops, in one instruction set. vectorized/ has their code, and says what each does. Unless
/// it says otherwise, they want the elements of a row to be adjacent.
struct VectorKernels {
  using Size = std::int64_t;
  /// `size` results, each from the inputs at its own place.
  using Unary = void(Size size, float* result, const float* input);
  using Binary = void(Size size, float* result, const float* first, const float* second);

  Size lanes;
  /// The columns of a product that stay in registers.
  Size panel_columns;

  // products.h
  void (*copy)(Matrix to, Matrix from);
  void (*multiply)(const Matrix& result, const Matrix& start, const Matrix& a, const Panels& b);

  // elementwise.h
  Unary *gelu, *relu, *silu, *tanh, *tanh_gelu;
  Binary *add, *gelu_backward, *relu_backward, *silu_backward, *tanh_backward, *tanh_gelu_backward;
  void (*clamp)(Size size, float* values, std::uint16_t* inside, float least, float most);
  void (*clamp_backward)(Size size, float* result, const float* gradient, const std::uint16_t* inside);
  void (*adam)(Size size, float* weight, float* mean, float* square, const float* gradient,
               const AdamStep& step);

  // softmax.h
  Unary* log_softmax;
  void (*scaled_exp)(Size size, float* result, const float* input, float factor);
  float (*softmax)(Size size, float* result, const float* input, float scale, const float* mask);
  void (*softmax_backward)(Size size, float* gradient, const float* output, float scale);

  // norms.h
  void (*sum_rows)(float* sum, const Matrix& rows);
  void (*column_moments)(float* mean, float* squares, const Matrix& rows);
  void (*column_gradients)(float* sum, float* weighted, const Matrix& gradient, const Matrix& input,
                           const float* mean);
  void (*scale_columns)(const Matrix& result, const Matrix& input, const Matrix& gradient,
                        const ColumnFactors& factors);
  void (*layer_norm)(const Matrix& result, float* mean, float* scale, const Matrix& input,
                     const float* weight, const float* bias, float eps);
  void (*layer_norm_backward)(const Matrix& result, float* of_weight, float* of_bias, const Matrix& gradient,
                              const Matrix& input, const float* mean, const float* scale,
                              const float* weight);

  // images.h
  void (*read_patches)(const Matrix& to, const Patches& patches, Size top, Size left);
  void (*add_patches)(const Matrix& from, const Patches& patches, Size top);
  void (*depthwise)(float* result, const Patches& patches, const float* weight, const float* bias, Size line);
  void (*depthwise_backward)(float* of_images, float* of_weight, const float* gradient,
                             const Patches& patches, const float* weight, Size line);
  void (*max_pool)(float* greatest, std::int64_t* where, const float* image, Size channels, Windows down,
                   Windows across, Size row);

  // winograd.h
  using ToPlanes = void(const Planes& planes, const Tiles& tiles, Size first);
  using FromPlanes = void(const Planes& planes, const Tiles& tiles, Size first, const float* bias);
  ToPlanes *images_to_planes, *filters_to_planes, *gradients_to_planes;
  FromPlanes *results_from_planes, *filters_from_planes;

  // twister.h
  void (*twist)(std::uint32_t* state);
  void (*draw_bernoulli)(Size size, float* result, const std::uint32_t* words, std::uint64_t limit);
};

extern const VectorKernels avx2_kernels, avx512_kernels;

/// Those for this processor, or null. LibTorch's ATEN_CPU_CAPABILITY caps the instruction set.
const VectorKernels* best_vector_kernels();

/// Call it only where `chosen_kernels` allows that.
inline const VectorKernels& vectorized() {
  static const VectorKernels& kernels = *best_vector_kernels();
  return kernels;
}

}  // namespace fulmen::detail
