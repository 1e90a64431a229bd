// Taking rows by their numbers, and adding to them, as a graph network does along its edges.
#include <span>

#include <ATen/ATen.h>

#include "compute/kernels/routes.h"

namespace fulmen::detail {
namespace {

using Subscripts = c10::List<std::optional<at::Tensor>>;

bool has_rows(const at::Tensor& tensor) {
  return has_floats(tensor) && tensor.dim() == 2 && tensor.size(1) > 1 && tensor.stride(1) == 1 &&
         tensor.stride(0) >= tensor.size(1);
}

/// Empty unless `index` is a list of `table`'s rows.
std::span<const std::int64_t> rows_in(const at::Tensor& table, std::int64_t dim, const at::Tensor& index) {
  if (!has_rows(table) || (dim != 0 && dim != -2) || !index.defined() || index.scalar_type() != at::kLong ||
      index.dim() != 1 || !index.is_contiguous()) {
    return {};
  }
  const std::span rows(index.const_data_ptr<std::int64_t>(), static_cast<std::size_t>(index.numel()));
  const auto is_valid = [count = table.size(0)](std::int64_t row) { return row >= 0 && row < count; };
  return std::ranges::all_of(rows, is_valid) ? rows : rows.first(0);
}

at::Tensor only_subscript(const Subscripts& subscripts) {
  return subscripts.size() == 1 ? subscripts.get(0).value_or(at::Tensor()) : at::Tensor();
}

std::optional<at::Tensor> take_rows(const at::Tensor& table, std::int64_t dim, const at::Tensor& index) {
  const std::span rows = rows_in(table, dim, index);
  if (rows.empty()) return {};
  at::Tensor result = empty_floats({index.size(0), table.size(1)});
  const Matrix from = matrix_of(table);
  const Matrix to = matrix_of(result);
  in_parallel(to.rows, to.columns * work_of_an_element, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t i = first; i < end; ++i) std::copy_n(from.row(rows[i]), to.columns, to.row(i));
  });
  return result;
}

std::optional<at::Tensor> take_subscript(const at::Tensor& table, const Subscripts& subscripts) {
  return take_rows(table, 0, only_subscript(subscripts));
}

/// Each thread has its own rows of the table, so the order of the sums is that of `index`.
at::Tensor* add_to_rows(at::Tensor& table, std::int64_t dim, const at::Tensor& index, const at::Tensor& terms,
                        const at::Scalar& alpha) {
  const std::span rows = rows_in(table, dim, index);
  if (rows.empty() || !has_rows(terms) || !terms.sizes().equals({index.size(0), table.size(1)}) ||
      !alpha.equal(1) || terms.is_alias_of(table)) {
    return nullptr;
  }
  const Matrix to{table.data_ptr<float>(), table.size(0), table.size(1), table.stride(0)};
  const Matrix from = matrix_of(terms);
  const auto add = vectorized().add;
  in_parallel(to.rows, at::divup(terms.numel() * work_of_an_element, to.rows),
              [&](std::int64_t first, std::int64_t end) {
                for (std::int64_t i = 0; i < from.rows; ++i) {
                  if (rows[i] >= first && rows[i] < end)
                    add(to.columns, to.row(rows[i]), to.row(rows[i]), from.row(i));
                }
              });
  return &table;
}

std::optional<at::Tensor> with_added_rows(const at::Tensor& table, std::int64_t dim, const at::Tensor& index,
                                          const at::Tensor& terms, const at::Scalar& alpha) {
  if (!has_rows(table) || !has_rows(terms)) return {};
  at::Tensor result = table.clone(at::MemoryFormat::Contiguous);
  if (add_to_rows(result, dim, index, terms, alpha) == nullptr) return {};
  return result;
}

at::Tensor* add_at_subscript(at::Tensor& table, const Subscripts& subscripts, const at::Tensor& terms,
                             bool accumulates, bool /*is_unchecked*/) {
  return accumulates ? add_to_rows(table, 0, only_subscript(subscripts), terms, 1) : nullptr;
}

}  // namespace

void route_indexing() {
  route<at::_ops::index_select, take_rows>();
  route<at::_ops::index_Tensor, take_subscript>();
  route<at::_ops::index_add, with_added_rows>();
  route<at::_ops::index_add_, add_to_rows>();
  route<at::_ops::_index_put_impl_, add_at_subscript>();
}

}  // namespace fulmen::detail
