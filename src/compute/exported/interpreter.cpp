#include "compute/exported/interpreter.h"

#include <ranges>

#include <ATen/ScalarOps.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <fulmen/core/error.h>
#include <fulmen/trainer/recompute.h>

#include "base/core/text.h"
#include "compute/exported/arithmetic.h"
#include "compute/exported/mixed_types.h"
#include "compute/exported/norms.h"

namespace fulmen::detail {
namespace {

using Values = std::vector<c10::IValue>;

const c10::IValue& leaf_value(const Operand& leaf, const Values& values) {
  return leaf.is_computed() ? values[leaf.slot] : leaf.constant;
}

/// The conversions that Python's bindings make.
c10::IValue converted(const c10::IValue& value, const c10::Type& type) {
  const bool is_whole = value.isInt() || value.isBool();
  switch (type.kind()) {
    case c10::TypeKind::TensorType:
      if (value.isNone()) return at::Tensor();
      return value.isScalar() ? at::native::wrapped_scalar_tensor(value.toScalar()) : value;
    case c10::TypeKind::FloatType: return is_whole ? value.toScalar().toDouble() : value;
    case c10::TypeKind::IntType: return is_whole ? value.toScalar().toLong() : value;
    case c10::TypeKind::BoolType: return is_whole ? value.toScalar().toBool() : value;
    case c10::TypeKind::DeviceObjType: return value.isString() ? at::Device(value.toStringRef()) : value;
    default: return value;
  }
}

/// A number that is given for a list fills its `length`.
c10::IValue argument_value(const Operand& operand, const c10::TypePtr& type, std::int32_t length,
                           const Values& values) {
  if (const auto* optional = type->castRaw<c10::OptionalType>()) {
    return operand.is_none() ? c10::IValue()
                             : argument_value(operand, optional->getElementType(), length, values);
  }
  const auto* list_type = type->castRaw<c10::ListType>();
  if (list_type == nullptr || operand.constant.isList()) return converted(leaf_value(operand, values), *type);
  c10::impl::GenericList list(list_type->getElementType());
  const auto add = [&](const Operand& item) {
    list.push_back(argument_value(item, list_type->getElementType(), 1, values));
  };
  if (operand.kind == Operand::Kind::list) {
    for (const Operand& item : operand.items) add(item);
  } else {
    for (std::int32_t i = 0; i < length; ++i) add(operand);
  }
  return list;
}

c10::IValue argument_value(const Node& node, std::size_t index, const Values& values) {
  const c10::Argument& argument = node.op->schema().arguments()[index];
  return argument_value(node.inputs[index], argument.type(), argument.N().value_or(1), values);
}

void store(const Operand& output, c10::IValue result, Values& values) {
  if (output.is_computed()) {
    values[output.slot] = std::move(result);
  } else if (output.kind == Operand::Kind::list) {
    const c10::ArrayRef<c10::IValue> items = result.toListRef();
    TORCH_CHECK(items.size() == output.items.size(), "it gave ", items.size(), " tensors here and ",
                output.items.size(), " in the export, where that number is fixed");
    for (std::size_t i = 0; i < items.size(); ++i) store(output.items[i], items[i], values);
  }
}

bool is_true(const c10::IValue& condition) {
  return condition.isTensor() ? condition.toTensor().is_nonzero() : condition.toScalar().toBool();
}

/// `settings` are those of `torch.autocast`: the device's type, the element type, and whether it is on.
Values run_autocast(const Graph& graph, std::span<const c10::IValue> settings,
                    std::span<const c10::IValue> inputs) {
  namespace autocast = at::autocast;
  const at::DeviceType device = at::Device(settings[0].toStringRef()).type();
  autocast::increment_nesting();
  const auto restore = c10::make_scope_exit(
      [device, enabled = autocast::is_autocast_enabled(device), type = autocast::get_autocast_dtype(device)] {
        if (autocast::decrement_nesting() == 0) autocast::clear_cache();
        autocast::set_autocast_enabled(device, enabled);
        autocast::set_autocast_dtype(device, type);
      });
  if (!settings[1].isNone()) autocast::set_autocast_dtype(device, settings[1].toScalarType());
  autocast::set_autocast_enabled(device, settings[2].toBool());
  return interpret(graph, inputs);
}

Values run_recomputed(const std::shared_ptr<const Graph>& graph, const Values& inputs) {
  // The second copy of the tensors is for `recompute` to see.
  using Results = std::pair<Values, std::vector<at::Tensor>>;
  const auto tensors_of = [](const Values& values) {
    std::vector<at::Tensor> tensors;
    for (const c10::IValue& value : values)
      tensors.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
    return tensors;
  };
  const auto run = [graph, inputs, tensors_of](const std::vector<at::Tensor>& /*inputs*/) {
    Values results = interpret(*graph, inputs);
    return Results(results, tensors_of(results));
  };
  auto [results, tensors] = recompute(run, tensors_of(inputs));
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (tensors[i].defined()) results[i] = tensors[i];
  }
  return results;
}

/// A decomposed graph has neither `detach` nor `no_grad`, but its nodes still name the calls.
void run_operator(const Node& node, Values& stack) {
  const bool cuts_gradient = node.python_call == "wrap_with_set_grad_enabled" ||
                             (node.name == "aten::alias" && node.python_call.starts_with("detach"));
  const at::AutoGradMode mode(at::GradMode::is_enabled() && !cuts_gradient);
  node.statistics == Node::Statistics::none ? call_operator(node, stack) : call_norm(node, stack);
  if (!cuts_gradient) return;
  for (c10::IValue& result : stack) {
    if (result.isTensor() && result.toTensor().defined()) result = result.toTensor().detach();
  }
}

/// Replaces a node's inputs with its outputs.
void run_node(const Node& node, Values& stack) {
  const auto passed = std::span(stack).subspan(first_passed_input(node).value_or(0));
  switch (node.kind) {
    case Node::Kind::dispatch: run_operator(node, stack); break;
    case Node::Kind::function: stack = {node.function(stack)}; break;
    case Node::Kind::arithmetic: stack = {calculate(node.name, stack)}; break;
    case Node::Kind::identity: break;
    case Node::Kind::grad_mode: {
      const at::AutoGradMode mode(stack[0].toBool());
      stack = interpret(node.graphs[0], passed);
      break;
    }
    case Node::Kind::autocast: stack = run_autocast(node.graphs[0], stack, passed); break;
    case Node::Kind::cond: stack = interpret(node.graphs[is_true(stack[0]) ? 0 : 1], passed); break;
    case Node::Kind::recompute: stack = run_recomputed(node.recomputed, stack); break;
    case Node::Kind::while_loop:
      while (is_true(interpret(node.graphs[0], stack).at(0))) {
        std::ranges::move(interpret(node.graphs[1], stack), stack.begin());
      }
      break;
  }
}

void expect_fitting_graphs(const Node& node) {
  const std::optional<std::size_t> first = first_passed_input(node);
  if (!first) return;
  const bool loops = node.kind == Node::Kind::while_loop;
  bool fits = node.graphs.size() == (loops || node.kind == Node::Kind::cond ? 2 : 1);
  for (const Graph& inner : node.graphs) fits = fits && *first + inner.inputs.size() == node.inputs.size();
  if (fits && (!loops || node.graphs[1].outputs.size() <= node.inputs.size())) return;
  throw Error("it is damaged: ", node.name, " does not fit its graphs");
}

void convert_constants(Node& node) {
  for (std::size_t i = 0; node.op && i < node.inputs.size(); ++i) {
    bool is_constant = true;
    for_each_slot({node.inputs[i]}, [&](Slot) { is_constant = false; });
    if (is_constant) node.inputs[i] = {.constant = argument_value(node, i, {})};
  }
}

}  // namespace

void prepare(Graph& graph) {
  std::vector<bool> needed(graph.slots);
  for_each_slot(graph.outputs, [&](Slot slot) { needed[slot] = true; });
  for (Node& node : graph.nodes | std::views::reverse) {
    expect_fitting_graphs(node);
    convert_constants(node);
    node.statistics = statistics_of(node);
    node.needs_one_type = std::make_shared<std::atomic<bool>>(false);
    for (Graph& inner : node.graphs) prepare(inner);
    const auto note = [&](Slot slot) {
      if (!needed[slot]) node.last_uses.push_back(slot);
      needed[slot] = true;
    };
    for_each_slot(node.outputs, note);
    for_each_slot(node.inputs, note);
  }
}

void recompute_modules(Graph& graph, const std::set<std::string>& modules) {
  const auto owner_of = [&](const Node& node) {
    const auto owner = std::ranges::find_if(
        modules, [&](const std::string& name) { return (node.module + '.').starts_with(name + '.'); });
    return owner != modules.end() ? *owner : std::string();
  };
  // The last node that reads each value.
  std::vector<std::size_t> read_until(graph.slots);
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    for_each_slot(graph.nodes[i].inputs, [&](Slot slot) { read_until[slot] = i; });
  }
  for_each_slot(graph.outputs, [&](Slot slot) { read_until[slot] = graph.nodes.size(); });

  std::vector<Node> nodes;
  for (std::size_t first = 0, end = 0; first < graph.nodes.size(); first = end) {
    const std::string owner = owner_of(graph.nodes[first]);
    while (end < graph.nodes.size() && owner_of(graph.nodes[end]) == owner) ++end;
    const std::span call = std::span(graph.nodes).subspan(first, end - first);
    if (owner.empty()) {
      std::ranges::move(call, std::back_inserter(nodes));
      continue;
    }
    Graph inner{.inputs = {}, .nodes = {call.begin(), call.end()}, .outputs = {}, .slots = graph.slots};
    std::set<Slot> known;
    for (const Node& node : inner.nodes) {
      for_each_leaf(node.inputs, [&](const Operand& leaf) {
        if (leaf.is_computed() && known.insert(leaf.slot).second) inner.inputs.push_back(leaf);
      });
      for_each_leaf(node.outputs, [&](const Operand& leaf) {
        if (leaf.is_computed() && known.insert(leaf.slot).second && read_until[leaf.slot] >= end) {
          inner.outputs.push_back(leaf);
        }
      });
    }
    Node node{
        .kind = Node::Kind::recompute, .name = "recompute", .inputs = inner.inputs, .outputs = inner.outputs};
    node.module = owner;
    prepare(inner);
    node.recomputed = std::make_shared<const Graph>(std::move(inner));
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
}

Values interpret(const Graph& graph, std::span<const c10::IValue> inputs) {
  Values values(graph.slots);
  for (std::size_t i = 0; i < inputs.size(); ++i) store(graph.inputs[i], inputs[i], values);
  Values stack;
  for (const Node& node : graph.nodes) {
    try {
      stack.clear();
      for (std::size_t i = 0; const Operand& input : node.inputs) {
        const bool ready =
            !node.op || input.kind == Operand::Kind::constant || input.kind == Operand::Kind::tensor;
        stack.push_back(ready ? leaf_value(input, values) : argument_value(node, i, values));
        ++i;
      }
      run_node(node, stack);
      TORCH_CHECK(stack.size() >= node.outputs.size(), "it gave too few results");
      for (std::size_t i = 0; i < node.outputs.size(); ++i)
        store(node.outputs[i], std::move(stack[i]), values);
    } catch (c10::Error& error) {  // It keeps its class, by which the tuner knows a lack of memory.
      const std::string module = printable(node.module);
      error.add_context(
          concat("in ", node.name, " of the exported ", module.empty() ? "model" : "module " + module));
      throw;
    }
    for (const Slot slot : node.last_uses) values[slot] = c10::IValue();
  }
  stack.clear();
  for (const Operand& output : graph.outputs) stack.push_back(leaf_value(output, values));
  return stack;
}

}  // namespace fulmen::detail
