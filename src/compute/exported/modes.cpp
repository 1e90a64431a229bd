#include "compute/exported/modes.h"

#include <algorithm>
#include <map>

#include <ATen/core/grad_mode.h>

#include <fulmen/core/messages.h>

#include "base/core/text.h"
#include "compute/exported/writes.h"

namespace fulmen::detail {
namespace {

using StateNames = std::vector<std::string>;

std::optional<ModeArgument> mode_argument(const Node& node) {
  if (!node.op) return std::nullopt;
  return find_mode_argument(node.op->schema(), [&](std::size_t index) {
    const Operand& input = node.inputs[index];
    return input.kind == Operand::Kind::constant ? std::optional(input.constant) : std::nullopt;
  });
}

bool draws_at_random(const Node& node) {
  return node.op && node.op->hasTag(at::Tag::nondeterministic_seeded) && !mode_argument(node);
}

bool gives_numbers(const Node& node) {
  return !node.outputs.empty() && node.outputs[0].kind == Operand::Kind::number;
}

/// The state's name for each slot of the graph that has one.
std::map<Slot, std::string> named_slots(const Graph& graph, const StateNames& state) {
  std::map<Slot, std::string> names;
  for (std::size_t i = 0; i < state.size() && i < graph.inputs.size(); ++i) {
    if (graph.inputs[i].kind == Operand::Kind::tensor) names[graph.inputs[i].slot] = state[i];
  }
  return names;
}

std::string name_of(const Operand& operand, const std::map<Slot, std::string>& names) {
  return operand.kind == Operand::Kind::tensor && names.contains(operand.slot) ? names.at(operand.slot) : "";
}

/// Layers that drop whole samples or blocks have no operator of their own, and pass their input on in
/// evaluation. This does that for the call that `random` is part of.
void bypass_drop_layer(std::vector<Node>& nodes, std::size_t random) {
  const std::string module = nodes[random].module;
  const auto belongs = [&](const Node& node) { return node.module == module || gives_numbers(node); };
  while (random > 0 && belongs(nodes[random - 1])) --random;
  std::vector<Node*> call;
  std::set<Slot> made;
  std::set<Slot> taken;
  for (std::size_t i = random; i < nodes.size() && belongs(nodes[i]); ++i) {
    if (gives_numbers(nodes[i]) || nodes[i].outputs.empty()) continue;
    call.push_back(&nodes[i]);
    for_each_leaf(nodes[i].inputs, [&](const Operand& input) {
      if (input.kind == Operand::Kind::tensor && !made.contains(input.slot)) taken.insert(input.slot);
    });
    for_each_slot(nodes[i].outputs, [&](Slot slot) { made.insert(slot); });
  }
  if (taken.size() != 1) return;
  const Operand input{.kind = Operand::Kind::tensor, .slot = *taken.begin()};
  for (Node* node : call) *node = {.inputs = {input}, .outputs = {node->outputs[0]}};
}

/// A decomposed graph has no operator for some of PyTorch's own dropouts either.
bool is_drop_layer(const std::string& module_class) {
  static const std::set<std::string> own = {"Dropout",   "Dropout1d",    "Dropout2d",
                                            "Dropout3d", "AlphaDropout", "FeatureAlphaDropout"};
  const auto names = [&](const char* part) { return module_class.find(part) != std::string::npos; };
  return own.contains(module_class) || names("DropPath") || names("DropBlock") || names("StochasticDepth");
}

/// Whether a node, or a region that lies wholly within one module, is where a drop layer draws its mask.
bool draws_drop_mask(const Node& node) {
  if (!is_drop_layer(node.module_class)) return false;
  bool draws = draws_at_random(node);
  bool is_own = true;
  for (const Graph& region : node.graphs) {
    for_each_node(region, [&](const Node& inner) {
      draws = draws || draws_at_random(inner);
      is_own = is_own && (inner.module == node.module || gives_numbers(inner));
    });
  }
  return draws && is_own;
}

}  // namespace

std::optional<ModeArgument> find_mode_argument(
    const c10::FunctionSchema& schema,
    const std::function<std::optional<c10::IValue>(std::size_t)>& constant) {
  const auto find = [&](std::initializer_list<const char*> names) -> std::optional<std::size_t> {
    for (const char* name : names) {
      if (const std::optional<int> index = schema.argumentIndexWithName(name)) return *index;
    }
    return std::nullopt;
  };
  const auto is_zero = [&](std::size_t index) {
    const std::optional<c10::IValue> value = constant(index);
    return value && value->isScalar() && value->toScalar().equal(0.0);
  };
  if (const auto rate = find({"dropout_p"}); rate && constant(*rate)) {  // Attention has no flag.
    const bool drops = !is_zero(*rate);
    return ModeArgument{*rate, drops ? std::optional(true) : std::nullopt, drops, 0.0};
  }
  const auto statistics = find({"running_mean"});
  if (schema.name() == "aten::_native_batch_norm_legit_no_training") return ModeArgument{0, false, true, {}};
  // A norm without running statistics uses those of its input in both modes.
  if (statistics ? constant(*statistics).has_value() : schema.name().find("_norm") != std::string::npos) {
    return std::nullopt;
  }
  const auto flag = find({"train", "training", "use_input_stats"});
  const std::optional<c10::IValue> value = flag ? constant(*flag) : std::nullopt;
  if (!value || !value->isBool()) return std::nullopt;
  const auto rate = find({"p", "dropout"});
  return ModeArgument{*flag, value->toBool(), !rate || !is_zero(*rate), false};
}

void FileModes::note(const ModeArgument& argument) {
  if (!argument.training) return;
  (*argument.training ? trains_ : evaluates_) = true;
  matters_ = matters_ || argument.matters;
}

void FileModes::note_change(const std::string& name) {
  changed_.insert(name);
  note_doubt("a change of " + name);
}

void FileModes::expect(bool training, const std::string& file) const {
  const auto warn = [&](const auto&... parts) {
    if (!warned_.exchange(true)) rank_zero_warn(concat(file, parts...));
  };
  constexpr std::string_view fixed = " was exported in evaluation mode";
  const std::string_view remedy = is_of_evaluation_ ? "; to train on, start from the checkpoint of its run"
                                                    : "; in Python, call model.train() before you export it";
  if (!exported_in_evaluation()) {
    if (training || doubts_.empty() || warned_) return;
    warn(" does this in evaluation too, which Python's code may do only in training: ",
         printable(join(doubts_)), "; to be sure, ", remedy_);
  } else if (training && matters_) {
    throw Error(file, fixed, ", so it cannot run in training mode", remedy,
                ", or keep it in that mode with eval() or --model.stay_in_eval");
  } else if (training) {
    warn(fixed, ", so it lacks whatever the model does only in training", remedy);
  } else if (matters_ && at::GradMode::is_enabled()) {
    warn(fixed, ", so it trains without dropout and with fixed statistics", remedy);
  }
}

std::set<std::string> survey_modes(const Graph& graph, const StateNames& state, FileModes& modes) {
  std::set<std::string> modules;
  for_each_node(graph, [&](const Node& node) {
    const std::optional<ModeArgument> argument = mode_argument(node);
    if (argument) modes.note(*argument);
    if (argument || draws_at_random(node)) modules.insert(node.module);
  });
  Graph evaluating = graph;
  switch_to_evaluation(evaluating, state, [](const std::string&) { return true; });
  for_each_node(evaluating, [&](const Node& node) {
    if (draws_at_random(node))
      modes.note_doubt(node.name + (node.module.empty() ? "" : " in " + node.module));
  });
  for (const std::size_t input : changed_inputs(evaluating)) {
    if (input < state.size() && !state[input].empty()) modes.note_change(state[input]);
  }
  return modules;
}

bool is_repeatable(const Graph& graph) {
  bool repeats = true;
  for_each_node(graph, [&](const Node& node) {
    const std::optional<ModeArgument> mode = mode_argument(node);
    repeats = repeats && !draws_at_random(node) && !(mode && mode->matters && mode->training != false);
  });
  return repeats;
}

std::set<std::string> layers_in_training(const Graph& graph) {
  std::set<std::string> layers;
  for_each_node(graph, [&](const Node& node) {
    const std::optional<ModeArgument> argument = mode_argument(node);
    const bool is_layer = is_drop_layer(node.module_class) || node.name.find("_norm") != std::string::npos;
    if (is_layer && argument && argument->training == true) layers.insert(printable(node.module));
  });
  return layers;
}

StateNames switch_to_evaluation(Graph& graph, const StateNames& state,
                                const std::function<bool(const std::string&)>& evaluates) {
  std::map<Slot, std::string> names = named_slots(graph, state);
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    Node& node = graph.nodes[i];
    if (evaluates(node.module) && draws_drop_mask(node)) {
      bypass_drop_layer(graph.nodes, i);
      continue;
    }
    StateNames passed;
    for (std::size_t at = first_passed_input(node).value_or(SIZE_MAX); at < node.inputs.size(); ++at) {
      passed.push_back(name_of(node.inputs[at], names));
    }
    // A norm that is called again counts on from what its last call has given.
    StateNames given;
    for (Graph& inner : node.graphs) given = switch_to_evaluation(inner, passed, evaluates);
    const bool counts = node.op && (node.name == "aten::add_" || node.name == "aten::add") &&
                        name_of(node.inputs[0], names).ends_with("num_batches_tracked");
    if (counts) given = {name_of(node.inputs[0], names)};
    for (std::size_t k = 0; k < std::min(given.size(), node.outputs.size()); ++k) {
      if (node.outputs[k].is_computed()) names[node.outputs[k].slot] = given[k];
    }
    if (!node.op || !evaluates(node.module)) continue;

    if (const std::optional<ModeArgument> argument = mode_argument(node)) {
      if (argument->training == true) node.inputs[argument->index] = {.constant = argument->in_evaluation};
    } else if (counts) {
      node = {.inputs = {node.inputs[0]}, .outputs = node.outputs};
    }
  }
  StateNames outputs;
  for (const Operand& output : graph.outputs) outputs.push_back(name_of(output, names));
  return outputs;
}

}  // namespace fulmen::detail
