// `scaled_dot_product_attention`. Without dropout, LibTorch has one kernel for it, which calls MKL itself.
// With dropout, it comes down to `bmm` and `_safe_softmax`.
#include <cmath>

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>

#include "compute/kernels/matrix_product.h"
#include "compute/kernels/routes.h"

namespace fulmen::detail {
namespace {

/// One head of one sample.
Matrix head_of(const at::Tensor& tensor, std::int64_t sample, std::int64_t head) {
  Matrix matrix = matrix_of(tensor);
  matrix.data += (sample * tensor.stride(0)) + (head * tensor.stride(1));
  return matrix;
}

/// It takes a block of queries at a time, with all the keys that those see.
struct Attention {
  static constexpr std::int64_t most_queries = 96;
  /// With more, a block's weights would not stay in the cache.
  static constexpr std::int64_t most_keys = 2048;

  static std::optional<Attention> of(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                     double dropout, bool is_causal, const std::optional<at::Tensor>& mask,
                                     std::optional<double> scale) {
    const auto has_heads = [](const at::Tensor& tensor) {
      return has_floats(tensor) && tensor.dim() == 4 && tensor.stride(3) == 1 && tensor.size(3) > 1;
    };
    if (dropout != 0 || !has_heads(query) || !has_heads(key) || !has_heads(value) ||
        key.sizes() != value.sizes() || key.size(0) != query.size(0) || query.size(1) % key.size(1) != 0 ||
        key.size(3) != query.size(3) || key.size(2) > most_keys ||
        key.size(0) * key.size(1) < usable_threads()) {
      return {};
    }
    Attention attention{query, key,       value,
                        {},    is_causal, static_cast<float>(scale.value_or(1 / std::sqrt(query.size(3))))};
    if (!mask || !mask->defined()) return attention;
    const std::array sizes = {query.size(0), query.size(1), query.size(2), key.size(2)};
    if (!has_floats(*mask) || !at::is_expandable_to(mask->sizes(), sizes)) return {};
    attention.mask = mask->expand(sizes);
    return attention.mask.stride(3) == 1 ? std::optional(attention) : std::nullopt;
  }

  struct Block {
    std::int64_t sample, head, key_head, top;
    /// A row for each query, and a column for each key.
    Matrix weights, spare;
    const float* log_sums;

    Matrix queries_of(const at::Tensor& tensor) const {
      return head_of(tensor, sample, head).block(top, 0, weights.rows, tensor.size(3));
    }
    Matrix keys_of(const at::Tensor& tensor) const {
      return head_of(tensor, sample, key_head).block(0, 0, weights.columns, tensor.size(3));
    }
  };

  /// The blocks that share their keys go to one thread, in order.
  template <class Work>
  void for_each_block(const Work& work) const {
    const std::int64_t queries = query.size(2);
    const std::int64_t keys = key.size(2);
    const std::int64_t group = query.size(1) / key.size(1);
    const std::int64_t height = at::divup(queries, at::divup(queries, most_queries));
    in_parallel(key.size(0) * key.size(1), group * queries * keys * query.size(3),
                [&](std::int64_t first, std::int64_t end) {
                  const at::Tensor memory = empty_floats({2, height * keys});
                  std::array<float, most_queries> log_sums{};
                  for (std::int64_t i = first * group; i < end * group; ++i) {
                    for (std::int64_t top = 0; top < queries; top += height) {
                      const std::int64_t rows = std::min(height, queries - top);
                      const std::int64_t columns = is_causal ? std::min(keys, top + rows) : keys;
                      const auto matrix = [&](int which) {
                        return Matrix{rows_of(memory).row(which), rows, columns, columns};
                      };
                      const std::int64_t head = i % query.size(1);
                      const Block block{i / query.size(1), head,      head / group,   top,
                                        matrix(0),         matrix(1), log_sums.data()};
                      weigh(block, log_sums.data());
                      work(block);
                    }
                  }
                });
  }

  void weigh(const Block& block, float* log_sums) const {
    const Matrix& weights = block.weights;
    own_product(weights, {}, block.queries_of(query), block.keys_of(key).t());
    const Matrix masks = mask.defined() ? block.queries_of(mask) : Matrix();
    for (std::int64_t i = 0; i < weights.rows; ++i) {
      const std::int64_t seen = is_causal ? std::min(weights.columns, block.top + i + 1) : weights.columns;
      log_sums[i] = vectorized().softmax(seen, weights.row(i), weights.row(i), scale, masks.row(i));
      std::fill(weights.row(i) + seen, weights.row(i) + weights.columns, 0.0F);
    }
  }

  at::Tensor query, key, value, mask;
  bool is_causal;
  float scale;
};

/// Its samples' heads lie side by side, as LibTorch has them.
at::Tensor empty_by_position(const at::Tensor& like) {
  return empty_floats({like.size(0), like.size(2), like.size(1), like.size(3)}).transpose(1, 2);
}

std::optional<std::tuple<at::Tensor, at::Tensor>> attend(const at::Tensor& query, const at::Tensor& key,
                                                         const at::Tensor& value, double dropout,
                                                         bool is_causal,
                                                         const std::optional<at::Tensor>& mask,
                                                         std::optional<double> scale) {
  const auto attention = Attention::of(query, key, value, dropout, is_causal, mask, scale);
  if (!attention) return {};
  const at::Tensor result = at::empty_like(query);
  if (result.stride(3) != 1) return {};
  const at::Tensor log_sums = empty_by_position(query.narrow(3, 0, 1));
  attention->for_each_block([&](const Attention::Block& block) {
    own_product(block.queries_of(result), {}, block.weights, block.keys_of(value));
    const Matrix to = block.queries_of(log_sums);
    for (std::int64_t i = 0; i < to.rows; ++i) *to.row(i) = block.log_sums[i];
  });
  return std::tuple(result, log_sums.squeeze(3));
}

std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor>> attend_backward(
    const at::Tensor& gradient, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const at::Tensor& /*result*/, const at::Tensor& /*log_sums*/, double dropout, bool is_causal,
    const std::optional<at::Tensor>& mask, std::optional<double> scale) {
  const auto attention = Attention::of(query, key, value, dropout, is_causal, mask, scale);
  if (!attention || !has_floats(gradient) || gradient.sizes() != query.sizes()) return {};
  const at::Tensor of_query = empty_by_position(query);
  const at::Tensor of_key = empty_by_position(key).zero_();
  const at::Tensor of_value = empty_by_position(value).zero_();
  attention->for_each_block([&](const Attention::Block& block) {
    const Matrix& of_scores = block.spare;
    own_product(block.keys_of(of_value), block.keys_of(of_value), block.weights.t(),
                block.queries_of(gradient));
    own_product(of_scores, {}, block.queries_of(gradient), block.keys_of(value).t());
    for (std::int64_t i = 0; i < of_scores.rows; ++i)
      vectorized().softmax_backward(of_scores.columns, of_scores.row(i), block.weights.row(i),
                                    attention->scale);
    own_product(block.queries_of(of_query), {}, of_scores, block.keys_of(key));
    own_product(block.keys_of(of_key), block.keys_of(of_key), of_scores.t(), block.queries_of(query));
  });
  return std::tuple(of_query, of_key, of_value);
}

std::optional<at::Tensor> safe_softmax(const at::Tensor& scores, std::int64_t dim,
                                       std::optional<at::ScalarType> type) {
  if (!has_floats(scores) || scores.dim() == 0 || (dim != -1 && dim != scores.dim() - 1) ||
      !scores.is_contiguous() || type.value_or(at::kFloat) != at::kFloat) {
    return {};
  }
  at::Tensor result = empty_floats(scores.sizes());
  const Matrix from = rows_of(scores);
  const Matrix to = rows_of(result);
  in_parallel(to.rows, to.columns * work_of_an_element, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t i = first; i < end; ++i)
      vectorized().softmax(to.columns, to.row(i), from.row(i), 1, nullptr);
  });
  return result;
}

}  // namespace

void route_attention() {
  route<at::_ops::_scaled_dot_product_flash_attention_for_cpu, attend>();
  route<at::_ops::_scaled_dot_product_flash_attention_for_cpu_backward, attend_backward>();
  route<at::_ops::_safe_softmax, safe_softmax>();
}

}  // namespace fulmen::detail
