#pragma once

#include "compute/kernels/vectorized/elementwise.h"
#include "compute/kernels/vectorized/images.h"
#include "compute/kernels/vectorized/norms.h"
#include "compute/kernels/vectorized/products.h"
#include "compute/kernels/vectorized/softmax.h"
#include "compute/kernels/vectorized/twister.h"
#include "compute/kernels/vectorized/winograd.h"

namespace fulmen::detail::CPU_CAPABILITY {

inline constexpr VectorKernels table = {.lanes = lanes,
                                        .panel_columns = panel_columns,
                                        .copy = copy,
                                        .multiply = multiply,
                                        .gelu = each<gelu, float>,
                                        .relu = each<relu, float>,
                                        .silu = each<silu, float>,
                                        .tanh = each<tanh, float>,
                                        .tanh_gelu = each<tanh_gelu, float>,
                                        .add = each<add, float, float>,
                                        .gelu_backward = each<gelu_backward, float, float>,
                                        .relu_backward = each<relu_backward, float, float>,
                                        .silu_backward = each<silu_backward, float, float>,
                                        .tanh_backward = each<tanh_backward, float, float>,
                                        .tanh_gelu_backward = each<tanh_gelu_backward, float, float>,
                                        .clamp = clamp,
                                        .clamp_backward = clamp_backward,
                                        .adam = adam,
                                        .log_softmax = log_softmax,
                                        .scaled_exp = scaled_exp,
                                        .softmax = softmax,
                                        .softmax_backward = softmax_backward,
                                        .sum_rows = sum_rows,
                                        .column_moments = column_moments,
                                        .column_gradients = column_gradients,
                                        .scale_columns = scale_columns,
                                        .layer_norm = layer_norm,
                                        .layer_norm_backward = layer_norm_backward,
                                        .read_patches = read_patches,
                                        .add_patches = add_patches,
                                        .depthwise = depthwise,
                                        .depthwise_backward = depthwise_backward,
                                        .max_pool = max_pool,
                                        .images_to_planes = to_planes<4>,
                                        .filters_to_planes = to_planes<3>,
                                        .gradients_to_planes = to_planes<2>,
                                        .results_from_planes = from_planes<2>,
                                        .filters_from_planes = from_planes<3>,
                                        .twist = twist,
                                        .draw_bernoulli = draw_bernoulli};

}  // namespace fulmen::detail::CPU_CAPABILITY
