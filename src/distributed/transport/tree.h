#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace fulmen::detail {

/// The largest all-reduce that goes along the tree.
inline constexpr std::size_t tree_bytes = 64U << 10U;

/// Adds to a backend that has `send` and `recv`, such as Gloo, the collectives that a large job needs.
///
/// A small all-reduce goes up and down a binary tree, so a rank sends three messages at most, where a ring
/// has it send several for each rank of the job. `gather` and `scatter` take tensors of different sizes, and
/// their root is rank 0.
c10::intrusive_ptr<c10d::Backend> make_tree(c10::intrusive_ptr<c10d::Backend> links);

/// Sets `result` to the sum, the least or the greatest of `a` and `b`.
void reduce_pair(at::Tensor result, const at::Tensor& a, const at::Tensor& b, c10d::ReduceOp::RedOpType op);

}  // namespace fulmen::detail
