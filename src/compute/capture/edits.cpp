#include "compute/capture/edits.h"

#include <ranges>

#include "base/core/text.h"
#include "compute/capture/graph_writer.h"
#include "compute/capture/program_json.h"
#include "compute/exported/modes.h"

namespace fulmen::detail {
namespace {

using Json = nlohmann::json;

/// Calls `visit` on each object within, outer ones first.
void for_each_object(Json& json, const std::function<void(Json&)>& visit) {
  if (json.is_object()) visit(json);
  if (!json.is_structured()) return;
  for (Json& part : json) for_each_object(part, visit);
}

/// Takes out what ties a program to the machine and the types of its export. The nodes that remain are
/// those that `read_graph` gives.
void loosen(Json& object) {
  object.erase("stack_trace");
  for (const char* key : {"device", "as_device"}) {
    if (object.contains(key) && object[key].contains("type") && object[key]["type"] != "meta")
      object[key] = cpu_device();
  }
  if (!object.contains("nodes") || !object["nodes"].is_array()) return;
  std::erase_if(object["nodes"].get_ref<Json::array_t&>(),
                [](const Json& node) { return node.at("target") == metadata_assertion; });
}

Json alias_node(const Json& input, const Json& output) {
  return {{"target", "torch.ops.aten.alias.default"},
          {"inputs", Json::array({{{"name", "self"}, {"arg", input}, {"kind", 1}}})},
          {"outputs", Json::array({output})},
          {"metadata", Json::object()}};
}

/// Does to the JSON of `before` what has made `after` of it.
void follow_changes(Json& graph, const Graph& before, const Graph& after) {
  for (std::size_t i = 0; i < before.nodes.size(); ++i) {
    const Node& old = before.nodes[i];
    const Node& now = after.nodes[i];
    Json& node = graph["nodes"][i];
    if (now.kind == Node::Kind::identity) {
      node = alias_node(tensor_argument(after.names[now.inputs[0].slot]), node["outputs"][0]);
      continue;
    }
    for (std::size_t inner = 0; Json& input : node["inputs"]) {
      if (!input["arg"].contains("as_graph")) continue;
      follow_changes(input["arg"]["as_graph"]["graph"], old.graphs[inner], now.graphs[inner]);
      ++inner;
    }
    for (std::size_t k = 0; now.op && k < now.inputs.size(); ++k) {
      const c10::IValue& value = now.inputs[k].constant;
      if (concat(value) == concat(old.inputs[k].constant)) continue;
      const c10::Argument& wanted = now.op->schema().arguments()[k];
      auto& inputs = node["inputs"].get_ref<Json::array_t&>();
      const auto given =
          std::ranges::find_if(inputs, [&](const Json& one) { return one.at("name") == wanted.name(); });
      Json& input =
          given != inputs.end() ? *given : inputs.emplace_back(Json{{"name", wanted.name()}, {"kind", 2}});
      input["arg"] = constant_argument(value, *wanted.real_type());
    }
  }
}

/// Takes out the nodes whose results nobody reads, unless they do more than give results.
void drop_unused_nodes(Archive& archive) {
  const Graph graph = program_of(archive, {}).graph;
  Json& nodes = archive.main.program["graph_module"]["graph"]["nodes"];
  std::vector<bool> needed(graph.slots);
  const auto need = [&](Slot slot) { needed[slot] = true; };
  for_each_slot(graph.outputs, need);
  auto read = graph.nodes.rbegin();
  for (std::size_t i = nodes.size(); i-- > 0;) {
    if (nodes[i]["target"] == metadata_assertion) continue;
    const Node& node = *read++;
    bool gives_values = false;
    bool is_needed = !node.graphs.empty() || (node.op && node.op->schema().is_mutable());
    for_each_slot(node.outputs, [&](Slot slot) {
      gives_values = true;
      is_needed = is_needed || needed[slot];
    });
    if (is_needed || !gives_values) {
      for_each_slot(node.inputs, need);
    } else {
      nodes.erase(i);
    }
  }
}

/// Lets a node that asks for a size of a dropped input ask one of the `kept` ones, if that has the same.
void redirect_size(Json& node, const Json& graph, const std::vector<Json>& kept) {
  const Json& size =
      graph.at("sym_int_values").at(node["outputs"][0].front().at("as_name").get<std::string>());
  for (const Json& input : kept) {
    const Json* meta = meta_for(input, graph);
    for (std::size_t d = 0; meta != nullptr && d < meta->at("sizes").size(); ++d) {
      if (meta->at("sizes")[d] != size) continue;
      node["inputs"][0]["arg"] = input;
      node["inputs"][1]["arg"] = {{"as_int", d}};
      return;
    }
  }
}

/// A loss such as `mse_loss` broadcasts the prediction with the target, and the export then takes the result
/// for the prediction. This gives a node for each tensor that has only passed through.
Json passing_nodes(const Json& broadcast, const Json& graph) {
  Json nodes = Json::array();
  const Json& results = broadcast.at("outputs").front().at("as_tensors");
  for (std::size_t i = 0; const Json& given : broadcast.at("inputs").front().at("arg").at("as_tensors")) {
    const Json input = {{"as_tensor", given}};
    const Json output = {{"as_tensor", results.at(i++)}};
    if (!std::ranges::equal(form_in(*meta_for(input, graph)).extents,
                            form_in(*meta_for(output, graph)).extents, {}, &Extent::example,
                            &Extent::example))
      return Json::array({broadcast});
    nodes.push_back(alias_node(input, output));
  }
  return nodes;
}

/// Takes out the nodes that read one of `gone`, to which it adds their results.
void drop_readers(Json& graph, std::set<std::string>& gone, const std::vector<Json>& kept_inputs) {
  Json kept = Json::array();
  for (Json& original : graph["nodes"]) {
    if (original["target"] == "torch.ops.aten.sym_size.int") redirect_size(original, graph, kept_inputs);
    const bool broadcasts = original["target"] == "torch.ops.aten.broadcast_tensors.default";
    for (Json& node : broadcasts ? passing_nodes(original, graph) : Json::array({original})) {
      bool reads = false;
      for_each_name(node["inputs"], [&](const Json& name) { reads = reads || gone.contains(name); });
      if (reads) {
        for_each_name(node["outputs"], [&](const Json& name) { gone.insert(name.get<std::string>()); });
      } else {
        kept.push_back(node);
      }
    }
  }
  graph["nodes"] = kept;
}

/// Takes the leaves for which `drops` holds out of a tree of inputs or outputs. Returns which of the tree's
/// own children have gone.
std::vector<bool> drop_leaves(Json& tree, const std::function<bool()>& drops) {
  const Json keys = child_keys(tree);
  Json children = Json::array();
  Json kept_keys = Json::array();
  std::vector<bool> dropped;
  for (Json& child : tree["children_spec"]) {
    dropped.push_back(child["type"].is_null() && drops());
    if (dropped.back()) continue;
    drop_leaves(child, drops);
    if (!keys.empty()) kept_keys.push_back(keys.at(dropped.size() - 1));
    children.push_back(child);
  }
  tree["children_spec"] = children;
  if (!keys.empty()) tree["context"] = kept_keys.dump();
  return dropped;
}

void drop_inputs(Json& module, const std::vector<std::size_t>& places) {
  Json& specs = module["signature"]["input_specs"];
  Json& call = module["module_call_graph"][0]["signature"];
  Json tree = Json::parse(call["in_spec"].get<std::string>());
  auto place = static_cast<std::size_t>(std::ranges::count_if(specs, std::not_fn(is_argument)));
  Json names = Json::array();
  std::size_t argument = 0;
  for (Json& positional_or_named : tree[1]["children_spec"]) {
    for (const bool is_gone :
         drop_leaves(positional_or_named, [&] { return std::ranges::count(places, place++) > 0; })) {
      if (!is_gone && argument < call["forward_arg_names"].size())
        names.push_back(call["forward_arg_names"][argument]);
      ++argument;
    }
  }
  call["in_spec"] = tree.dump();
  if (!call["forward_arg_names"].is_null()) call["forward_arg_names"] = names;
  for (const std::size_t gone : places | std::views::reverse) {
    specs.erase(gone);
    module["graph"]["inputs"].erase(gone);
  }
}

void drop_scalar_outputs(Json& module) {
  Json& graph = module["graph"];
  Json& specs = module["signature"]["output_specs"];
  std::size_t kept = 0;
  for (std::size_t i = specs.size(); i-- > 0;) {
    if (!specs[i].contains("user_output")) continue;
    if (const Json* meta = meta_for(graph["outputs"][i], graph);
        meta != nullptr && !meta->at("sizes").empty()) {
      ++kept;
      continue;
    }
    specs.erase(i);
    graph["outputs"].erase(i);
  }
  module["module_call_graph"][0]["signature"]["out_spec"] =
      Json::array({1, tree_of(kept == 1 ? std::nullopt : std::optional(kept))}).dump();
}

/// Drops the conditions that could be read `before`, and that speak of inputs which are gone.
void drop_stale_guards(Json& program, Json before) {
  Json kept = Json::array();
  for (const Json& guard : before.value("guards_code", Json::array())) {
    before["guards_code"] = program["guards_code"] = Json::array({guard});
    if (InputCheck(program).has_guards() || !InputCheck(before).unread_guards().empty())
      kept.push_back(guard);
  }
  program["guards_code"] = kept;
}

}  // namespace

void keep_evaluation(Archive& archive, bool is_of_evaluation) {
  if (!archive.description.is_none()) return;
  const bool is_ready = is_of_evaluation || archive.evaluation;
  if (archive.evaluation) archive.main = *std::exchange(archive.evaluation, std::nullopt);
  Json& module = archive.main.program["graph_module"];
  for_each_object(module["graph"], loosen);
  for (Json& entry : module["module_call_graph"] | std::views::drop(1)) entry["signature"] = nullptr;
  if (is_ready) return;
  const ExportedProgram program = program_of(archive, {});
  Graph switched = program.graph;
  switch_to_evaluation(switched, program.state_names(), [](const std::string&) { return true; });
  follow_changes(module["graph"], program.graph, switched);
  drop_unused_nodes(archive);
}

void take_weights(Archive& archive, const torch::nn::Module& module) {
  const ExportedProgram program = program_of(archive, {});
  const Target& from = program.exported;
  const Target to{.device = at::kCPU,
                  .type = target_of(leading_tensor(module), {}, from).no_narrower_than(from).type};
  const StateDict parameters = module.named_parameters();
  const StateDict buffers = module.named_buffers();
  std::map<const void*, at::Tensor> converted;  // Tied weights stay one tensor.
  archive.weights.clear();
  for (const ExportedProgram::Input& input : program.inputs) {
    if (!input.tensor.defined()) continue;
    const at::Tensor* live =
        parameters.contains(input.name) ? parameters.find(input.name) : buffers.find(input.name);
    at::Tensor& tensor = converted[(live != nullptr ? *live : input.tensor).unsafeGetTensorImpl()];
    if (!tensor.defined()) {
      tensor = retargeted(input.tensor.detach(), from, to);
      if (live != nullptr)
        tensor = at::empty_like(tensor).copy_(live->detach()).set_requires_grad(live->requires_grad());
    }
    (input.is_unsaved() ? archive.main.constants : archive.weights)[input.name] = tensor;
  }
  const Json* type_of_view = nullptr;  // It reads the same bits in another way.
  for_each_object(archive.main.program["graph_module"]["graph"], [&](Json& object) {
    if (object.contains("target") && object["target"] == "torch.ops.aten.view.dtype")
      type_of_view = &object.at("inputs").at(1).at("arg");
    if (&object == type_of_view) return;
    for (const char* key : {"dtype", "as_scalar_type"}) {
      if (object.contains(key) && object[key].is_number())
        object[key] = number_of(retargeted(element_type_of(object[key]), from, to));
    }
  });
}

bool keep_predictions(Archive& archive, std::size_t count) {
  Json program = archive.main.program;
  Json& module = program["graph_module"];
  Json& graph = module["graph"];
  std::vector<Json> kept;
  std::vector<std::size_t> dropped;
  std::set<std::string> gone;
  for (const std::size_t place : user_inputs(module)) {
    if (kept.size() < count) {
      kept.push_back(graph["inputs"][place]);
    } else {
      dropped.push_back(place);
      for_each_name(graph["inputs"][place], [&](const Json& name) { gone.insert(name.get<std::string>()); });
    }
  }
  drop_readers(graph, gone, kept);
  drop_scalar_outputs(module);
  bool is_whole = !graph["outputs"].empty();
  for_each_name(graph["outputs"], [&](const Json& name) { is_whole = is_whole && !gone.contains(name); });
  if (!is_whole) return false;
  drop_inputs(module, dropped);
  drop_stale_guards(program, archive.main.program);
  archive.main.program = std::move(program);
  drop_unused_nodes(archive);
  return true;
}

}  // namespace fulmen::detail
