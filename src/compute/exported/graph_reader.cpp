#include "compute/exported/graph_reader.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <numeric>

#include <torch/version.h>

#include "base/core/text.h"
#include "compute/exported/archive.h"
#include "compute/exported/arithmetic.h"
#include "compute/exported/origin.h"

// The names are those of torch/_export/serde/schema.py.
namespace fulmen::detail {
namespace {

using Json = nlohmann::json;

/// The one key of a union, and its value.
std::pair<const std::string&, const Json&> choice_of(const Json& choice) {
  const auto& entries = choice.get_ref<const Json::object_t&>();
  if (entries.size() != 1) throw Error("it is damaged: an argument has ", entries.size(), " kinds");
  return {entries.begin()->first, entries.begin()->second};
}

/// JSON has no infinity or NaN, so those are text.
double real_in(const Json& value) {
  const std::optional<double> named =
      value.is_string() ? parse_number<double>(value.get<std::string>()) : std::nullopt;
  return named ? *named : value.get<double>();
}

c10::IValue constant_in(const std::string& kind, const Json& value) {
  if (kind == "as_none") return {};
  if (kind == "as_int") return value.get<std::int64_t>();
  if (kind == "as_float") return real_in(value);
  if (kind == "as_bool") return value.get<bool>();
  if (kind == "as_string") return value.get<std::string>();
  if (kind == "as_complex") return c10::complex<double>(real_in(value.at("real")), real_in(value.at("imag")));
  if (kind == "as_device") {
    const Json& index = value.at("index");
    return at::Device(value.at("type").get<std::string>() + (index.is_null() ? "" : ":" + index.dump()));
  }
  if (kind == "as_memory_format") return memory_format_of(value);
  if (kind == "as_layout") return layout_of(value);
  throw Error("it has an argument of the kind ", std::quoted(printable(kind)),
              kind == "as_custom_obj"
                  ? ", which needs Python; export the model without custom objects"
                  : ", which this Fulmen cannot read; upgrade Fulmen, or export the model without it");
}

/// Whether an operator reads or writes a file, or tampers with memory or with autograd.
bool has_outside_effects(std::string_view name) {
  constexpr auto refused = std::to_array<std::string_view>(
      {"aten::from_file", "aten::save", "aten::_print", "aten::_backward", "aten::set_data",
       "aten::_reshape_alias", "aten::_reshape_alias_copy"});
  return std::ranges::count(refused, name) > 0;
}

/// "torch.ops.aten.add.Tensor" gives "aten::add" and "Tensor".
c10::OperatorName operator_name(const std::string& target) {
  std::istringstream text(target.substr(std::string_view("torch.ops.").size()));
  std::array<std::string, 3> parts;
  for (std::string& part : parts) std::getline(text, part, '.');
  return {parts[0] + "::" + parts[1], parts[2] == "default" ? "" : parts[2]};
}

std::vector<std::int64_t> dim_order_of(const Json& meta) {
  // A stride that depends on values has no example, and is that of an outer dimension.
  std::vector<std::int64_t> strides;
  for (const Json& stride : meta.at("strides")) {
    const Json& example = stride.contains("as_int") ? stride : stride.at("as_expr").at("hint");
    strides.push_back(example.is_null() ? INT64_MAX : example.at("as_int").get<std::int64_t>());
  }
  std::vector<std::int64_t> order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::int64_t dimension) { return strides[dimension]; });
  return order;
}

class GraphReader {
 public:
  GraphReader(const Json& json, const std::vector<std::string>& namespaces, GraphNotes& notes)
      : json_(json), namespaces_(namespaces), notes_(notes) {}

  Graph read() {
    Graph graph;
    for (const Json& input : json_.at("inputs")) graph.inputs.push_back(operand(input, /*defines=*/true));
    for (const Json& node : json_.at("nodes")) {
      if (node.at("target") != metadata_assertion) graph.nodes.push_back(read_node(node));
    }
    for (const Json& output : json_.at("outputs")) graph.outputs.push_back(operand(output));
    graph.slots = slots_.size();
    graph.names.resize(graph.slots);
    for (const auto& [name, slot] : slots_) graph.names[slot] = name;
    return graph;
  }

 private:
  Slot slot_of(const std::string& name, bool defines) {
    if (defines) return slots_.try_emplace(name, slots_.size()).first->second;
    const auto found = slots_.find(name);
    if (found == slots_.end()) throw Error("it is damaged: nothing gives ", std::quoted(printable(name)));
    return found->second;
  }

  Operand operand(const Json& argument, bool defines = false) {
    const auto [kind, value] = choice_of(argument);
    return operand_of(kind, value, defines);
  }

  Operand operand_of(const std::string& kind, const Json& value, bool defines) {
    using enum Operand::Kind;
    if (kind == "as_tensor") {
      const std::string name = value.at("name");
      Operand named{.kind = tensor, .slot = slot_of(name, defines)};
      const Json& known = json_.at("tensor_values");
      if (defines && known.contains(name)) named.dim_order = dim_order_of(known.at(name));
      return named;
    }
    if (kind == "as_name") return {.kind = number, .slot = slot_of(value, defines)};
    if (kind == "as_scalar_type") return {.kind = element_type, .constant = element_type_of(value)};
    if (kind == "as_sym_int" || kind == "as_sym_float" || kind == "as_sym_bool" ||
        kind == "as_optional_tensor") {
      return operand(value, defines);
    }
    if (!value.is_array()) return {.constant = constant_in(kind, value)};
    static const std::map<std::string, std::string> nested = {
        {"as_nested_tensors", "as_tensors"}, {"as_int_lists", "as_ints"}, {"as_float_lists", "as_floats"}};
    const std::string item_kind = nested.contains(kind) ? nested.at(kind) : kind.substr(0, kind.size() - 1);
    Operand all{.kind = list};
    for (const Json& item : value) all.items.push_back(operand_of(item_kind, item, defines));
    return all;
  }

  Node read_node(const Json& json) {
    static const std::map<std::string, Node::Kind> higher_order = {
        {"torch.ops.higher_order.wrap_with_set_grad_enabled", Node::Kind::grad_mode},
        {"torch.ops.higher_order.wrap_with_autocast", Node::Kind::autocast},
        {"torch.ops.higher_order.cond", Node::Kind::cond},
        {"torch.ops.higher_order.while_loop", Node::Kind::while_loop}};
    const std::string target = json.at("target");
    Node node{.name = arithmetic_name(target)};
    if (!node.name.empty()) {
      node.kind = Node::Kind::arithmetic;
      read_in_order(json.at("inputs"), node);
    } else if (higher_order.contains(target)) {
      node = {.kind = higher_order.at(target), .name = target.substr(target.rfind('.') + 1)};
      read_in_order(json.at("inputs"), node);
    } else if (const std::optional<c10::OperatorHandle> op = find_operator(target)) {
      node = {.kind = Node::Kind::dispatch, .name = op->schema().name(), .op = op};
      read_by_schema(json.at("inputs"), node);
    } else {
      for (const Json& input : json.at("inputs"))
        read_inner_graph(input.at("arg"), node);  // It may lack more.
    }
    for (const Json& output : json.at("outputs")) node.outputs.push_back(operand(output, /*defines=*/true));
    if (node.kind != Node::Kind::dispatch) node.outputs = flattened(node.outputs);
    read_origin(json.at("metadata"), node, notes_.foreign_modules);
    return node;
  }

  std::optional<c10::OperatorHandle> find_operator(const std::string& target) {
    if (!target.starts_with("torch.ops.")) {
      notes_.missing.insert(printable(target));
      return std::nullopt;
    }
    c10::OperatorName name = operator_name(target);
    // The export drops a `contiguous` that had nothing to do, and in another layout `view` would need it.
    if (name == c10::OperatorName("aten::view", "")) name.name = "aten::reshape";
    const std::string space = name.name.substr(0, name.name.find(':'));
    std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    const bool allowed = space == "aten" || std::ranges::count(namespaces_, space) > 0;
    if (op && allowed && !has_outside_effects(name.name)) return op;
    (op || has_outside_effects(name.name) ? notes_.refused : notes_.missing)
        .insert(printable(target.substr(std::string_view("torch.ops.").size())));
    return std::nullopt;
  }

  bool read_inner_graph(const Json& argument, Node& node) {
    if (!argument.contains("as_graph")) return false;
    node.graphs.push_back(read_graph(argument.at("as_graph").at("graph"), namespaces_, notes_));
    node.graphs.back().outputs = flattened(node.graphs.back().outputs);
    return true;
  }

  void read_in_order(const Json& inputs, Node& node) {
    for (const Json& input : inputs) {
      if (!read_inner_graph(input.at("arg"), node)) node.inputs.push_back(operand(input.at("arg")));
    }
    node.inputs = flattened(node.inputs);
  }

  void read_by_schema(const Json& inputs, Node& node) {
    std::map<std::string, Operand> given;
    const bool was_view = node.name == "aten::reshape";
    for (const Json& input : inputs) {
      given[was_view && input.at("name") == "size" ? "shape" : input.at("name").get<std::string>()] =
          operand(input.at("arg"));
    }
    for (const c10::Argument& argument : node.op->schema().arguments()) {
      if (auto found = given.extract(argument.name())) {
        node.inputs.push_back(std::move(found.mapped()));
      } else if (argument.default_value()) {
        node.inputs.push_back({.constant = *argument.default_value()});
      } else {
        throw Error("it calls ", node.name, " without its argument ", argument.name());
      }
    }
    if (given.empty()) return;
    throw Error("it calls ", node.name, " with the argument ", std::quoted(printable(given.begin()->first)),
                ", which this LibTorch lacks; export it with PyTorch ", TORCH_VERSION);
  }

  static std::vector<Operand> flattened(const std::vector<Operand>& operands) {
    std::vector<Operand> leaves;
    for_each_leaf(operands, [&](const Operand& leaf) { leaves.push_back(leaf); });
    return leaves;
  }

  const Json& json_;
  const std::vector<std::string>& namespaces_;
  GraphNotes& notes_;
  std::map<std::string, Slot> slots_;
};

}  // namespace

Graph read_graph(const Json& graph, const std::vector<std::string>& namespaces, GraphNotes& notes) {
  return GraphReader(graph, namespaces, notes).read();
}

}  // namespace fulmen::detail
