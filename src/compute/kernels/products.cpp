// `mm`, `addmm`, `bmm` and `baddbmm`, to which `matmul`, `linear`, `einsum` and their derivatives come down.
#include <ATen/ExpandUtils.h>

#include "compute/kernels/matrix_product.h"
#include "compute/kernels/routes.h"

namespace fulmen::detail {
namespace {

/// The `index`-th matrix of a tensor, as broadcasting to the size of `shape` would give it.
Matrix broadcast_matrix(const at::Tensor& tensor, std::int64_t index, const Matrix& shape) {
  const auto stride = [&](std::int64_t dim) {
    return tensor.dim() >= -dim && tensor.size(dim) > 1 ? tensor.stride(dim) : 0;
  };
  return {floats_of(tensor) + (index * stride(-3)), shape.rows, shape.columns, stride(-2), stride(-1)};
}

/// `start`, if there is one, plus the product of two tensors that have `dims` dimensions.
std::optional<at::Tensor> product_of(std::int64_t dims, const at::Tensor* start, const at::Tensor& a,
                                     const at::Tensor& b) {
  if (!has_floats(a) || !has_floats(b) || a.dim() != dims || b.dim() != dims || a.size(-1) != b.size(-2))
    return {};
  const std::int64_t count = dims == 3 ? a.size(0) : 1;
  if ((dims == 3 && b.size(0) != count) || !prefers_own_product(a.size(-2), b.size(-1), a.size(-1)))
    return {};
  at::DimVector sizes(a.sizes());
  sizes.back() = b.size(-1);
  if (start != nullptr && (!has_floats(*start) || !at::is_expandable_to(start->sizes(), sizes))) return {};

  at::Tensor result = empty_floats(sizes);
  in_parallel(count, a.size(-2) * a.size(-1) * b.size(-1), [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t i = first; i < end; ++i) {
      const auto nth = [i](const at::Tensor& tensor) {
        return broadcast_matrix(tensor, i, matrix_of(tensor));
      };
      const Matrix into = rows_of(result).block(i * a.size(-2), 0, a.size(-2), b.size(-1));
      own_product(into, start != nullptr ? broadcast_matrix(*start, i, into) : Matrix(), nth(a), nth(b));
    }
  });
  return result;
}

template <std::int64_t dims>
std::optional<at::Tensor> plain_product(const at::Tensor& a, const at::Tensor& b) {
  return product_of(dims, nullptr, a, b);
}

template <std::int64_t dims>
std::optional<at::Tensor> added_product(const at::Tensor& start, const at::Tensor& a, const at::Tensor& b,
                                        const at::Scalar& beta, const at::Scalar& alpha) {
  if (!beta.equal(1) || !alpha.equal(1)) return {};
  return product_of(dims, &start, a, b);
}

/// `linear` gets here only in inference mode. For a few rows, its views and copies would take most of the
/// time.
std::optional<at::Tensor> small_linear(const at::Tensor& input, const at::Tensor& weight,
                                       const std::optional<at::Tensor>& bias) {
  if (!has_floats(input) || !has_floats(weight) || input.dim() != 2 || weight.dim() != 2 ||
      input.size(1) != weight.size(1) || !is_absent_or_vector(bias, weight.size(0)) ||
      input.size(0) * weight.numel() > work_of_a_thread / 2) {
    return {};
  }
  at::Tensor result = empty_floats({input.size(0), weight.size(0)});
  own_product(matrix_of(result), {floats_or_null(bias), input.size(0), weight.size(0), 0}, matrix_of(input),
              matrix_of(weight).t());
  return result;
}

}  // namespace

void route_products() {
  route<at::_ops::linear, small_linear>();
  route<at::_ops::mm, plain_product<2>>();
  route<at::_ops::bmm, plain_product<3>>();
  route<at::_ops::addmm, added_product<2>>();
  route<at::_ops::baddbmm, added_product<3>>();
}

}  // namespace fulmen::detail
