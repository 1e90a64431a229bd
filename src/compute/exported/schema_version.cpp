#include "compute/exported/schema_version.h"

#include <iomanip>

#include <fulmen/core/error.h>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

using Json = nlohmann::json;

void expect_only(std::initializer_list<std::string_view> known, const Json& object, std::string_view what) {
  for (const auto& [name, value] : object.items()) {
    const bool is_unset = value.empty() || value == false || (value.is_string() && value == Json(""));
    if (is_unset || std::ranges::count(known, name) > 0) continue;
    throw Error("it has a newer schema, in which ", what, " has the field ", std::quoted(printable(name)),
                " that this Fulmen does not know", schema_remedy);
  }
}

void expect_known_tensor(const Json& meta) {
  expect_only({"device", "dtype", "layout", "requires_grad", "sizes", "storage_offset", "strides"}, meta,
              "a tensor");
}

void expect_known_graph(const Json& graph) {
  for (const Json& meta : graph.at("tensor_values")) expect_known_tensor(meta);
  for (const Json& node : graph.at("nodes")) {
    expect_only({"inputs", "is_hop_single_tensor_return", "metadata", "name", "outputs", "target"}, node,
                "a node");
    for (const Json& input : node.at("inputs")) {
      expect_only({"arg", "kind", "name"}, input, "an argument");
      if (input.at("arg").contains("as_graph"))
        expect_known_graph(input.at("arg").at("as_graph").at("graph"));
    }
  }
}

}  // namespace

bool has_newer_schema(const Json& program) {
  const std::int64_t major = program.at("schema_version").at("major");
  const std::int64_t minor = program.at("schema_version").at("minor");
  if (major == known_major) return minor > known_minor;
  throw Error("it has schema ", major, '.', minor, ", and this Fulmen reads those of version ", known_major,
              schema_remedy);
}

void expect_known_fields(const Json& program) {
  const Json& module = program.at("graph_module");
  expect_known_graph(module.at("graph"));
  for (const char* list : {"input_specs", "output_specs"}) {
    for (const Json& choice : module.at("signature").at(list)) {
      for (const Json& spec : choice) {
        expect_only({"arg", "buffer_name", "custom_obj_name", "name", "parameter_name", "persistent",
                     "tensor_constant_name", "user_input_name", "value"},
                    spec, "an input or an output");
      }
    }
  }
}

void expect_known_payload(const Json& entry) {
  expect_only({"is_param", "path_name", "tensor_meta", "use_pickle"}, entry, "a weight");
  expect_known_tensor(entry.at("tensor_meta"));
}

}  // namespace fulmen::detail
