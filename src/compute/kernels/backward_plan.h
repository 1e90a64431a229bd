#pragma once

#include <set>
#include <string>
#include <vector>

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>

namespace fulmen::detail {

/// Runs a backward pass on the CPU without autograd's engine, whose queues and futures cost more than a small
/// model's arithmetic. It takes the nodes in the engine's order, so both give the same bits.
///
/// The plan is made from each step's own graph, which takes microseconds. So it is never out of date, and
/// only its memory is kept.
class BackwardPlan {
 public:
  /// Returns false, having done nothing, if the graph needs the engine. It says why, once for each cause.
  bool try_backward(const at::Tensor& loss, bool retain_graph);

 private:
  using Node = torch::autograd::Node;

  struct Entry {
    /// The edges from nodes that have yet to run.
    int waiting = 0;
    torch::autograd::variable_list gradients;
  };

  /// Returns why there can be no plan, or nothing.
  std::string plan(Node* root);
  void run(Node* root, bool retain_graph);

  ska::flat_hash_map<Node*, Entry> entries_;
  std::vector<Node*> open_;
  std::set<std::string> reported_;
};

}  // namespace fulmen::detail
