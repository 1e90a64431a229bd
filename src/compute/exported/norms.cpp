#include "compute/exported/norms.h"

#include "base/core/text.h"
#include "compute/exported/mixed_types.h"
#include "distributed/parallel/batch_norm_of_ranks.h"

namespace fulmen::detail {
namespace {

/// Python checks this outside the operator, which would make the running variance NaN.
void expect_several_values(Node::Statistics statistics, const at::Tensor& input) {
  if (input.dim() < 2 || input.numel() == 0) return;
  const bool of_batch = statistics == Node::Statistics::of_batch;
  TORCH_CHECK(input.numel() > input.size(1) * (of_batch ? 1 : input.size(0)),
              "a norm needs more than one value for each channel, and got ", tensor_text(input), "; ",
              of_batch ? "set drop_last, or choose a batch size that leaves no rank a single sample"
                       : "give it larger inputs");
}

/// The operators of a decomposed graph lie below `batch_norm`, where the ranks would meet. After the output,
/// they give two tensors for their own backward pass and, if they are functional, the new running statistics.
bool call_on_ranks(const Node& node, std::vector<c10::IValue>& stack) {
  const auto argument = [&](const char* name) {
    const std::optional<int> index = node.op->schema().argumentIndexWithName(name);
    return index ? stack[*index] : c10::IValue();
  };
  const auto tensor = [&](const char* name) {
    return argument(name).toOptional<at::Tensor>().value_or(at::Tensor());
  };
  BatchNormState state{tensor("weight"), tensor("bias"), tensor("running_mean"), tensor("running_var")};
  if (node.name.ends_with("_functional")) {
    for (at::Tensor* running : {&state.running_mean, &state.running_var}) *running = running->clone();
  }
  const auto output = batch_norm_of_ranks(stack[0].toTensor(), state, argument("momentum").toDouble(),
                                          argument("eps").toDouble());
  if (output) stack = {*output, at::Tensor(), at::Tensor(), state.running_mean, state.running_var};
  return output.has_value();
}

}  // namespace

Node::Statistics statistics_of(const Node& node) {
  const auto is_on = [&](const char* flag) {
    const Operand* given = argument_of(node, flag);
    return given != nullptr && given->constant == true;
  };
  if (!node.op || node.name.find("_norm") == std::string::npos) return Node::Statistics::none;
  if (is_on("training") && node.python_call != "instance_norm") return Node::Statistics::of_batch;
  return is_on("training") || is_on("use_input_stats") ? Node::Statistics::of_instance
                                                       : Node::Statistics::none;
}

void call_norm(const Node& node, std::vector<c10::IValue>& stack) {
  if (node.statistics != Node::Statistics::of_batch || !syncs_batch_norm()) {
    expect_several_values(node.statistics, stack[0].toTensor());
  } else if (call_on_ranks(node, stack)) {
    return;
  }
  call_operator(node, stack);
}

}  // namespace fulmen::detail
