#include <span>

#include <torch/types.h>

#include <fulmen/core/error.h>

#include "checkpoint/dtypes.h"
#include "checkpoint/limits.h"
#include "checkpoint/pickle_graph.h"
#include "checkpoint/tensor_view.h"

namespace fulmen::detail {
namespace {

using Id = PickleGraph::Id;
using Kind = PickleGraph::Kind;
using Node = PickleGraph::Node;
using Ids = std::span<const Id>;

[[noreturn]] void damaged() {
  throw Error("it is damaged: a tensor's description makes no sense");
}

/// Typed access to a graph whose contents nobody has vouched for.
class Nodes {
 public:
  explicit Nodes(const PickleGraph& graph) : graph_(graph) {}

  const Node& operator[](Id id) const { return graph_.nodes[id]; }

  const Node& as(Kind kind, Ids ids, std::size_t index) const {
    if (index >= ids.size() || (*this)[ids[index]].kind != kind) damaged();
    return (*this)[ids[index]];
  }

  std::vector<std::int64_t> integers(Ids ids, std::size_t index) const {
    const std::vector<Id>& items = as(Kind::tuple, ids, index).items;
    expect_dimensions(items.size());
    std::vector<std::int64_t> numbers(items.size());
    for (std::size_t i = 0; i < items.size(); ++i) numbers[i] = as(Kind::integer, items, i).number;
    return numbers;
  }

 private:
  const PickleGraph& graph_;
};

struct StorageId {
  std::string key;
  at::ScalarType type;
  std::uint64_t bytes;
};

/// Empty for a kind of storage that is not known here, such as a quantized one.
std::optional<StorageId> identify(const Nodes& nodes, const Node& storage) {
  const Ids fields = nodes.as(Kind::tuple, storage.items, 0).items;  // "storage", class, key, device, size
  std::string name = nodes.as(Kind::global, fields, 1).text;
  if (name.starts_with("torch.cuda.")) name.erase(name.find("cuda."), std::string_view("cuda.").size());
  const DtypeNames* dtype =
      find_dtype(&DtypeNames::storage, name.ends_with(".UntypedStorage") ? "torch.ByteStorage" : name);
  if (dtype == nullptr) return std::nullopt;
  const std::string& key = nodes.as(Kind::text, fields, 2).text;
  if (key.size() > 256) damaged();
  return StorageId{.key = key,
                   .type = dtype->type,
                   .bytes = byte_size({nodes.as(Kind::integer, fields, 4).number}, dtype->type)};
}

/// What a node stands for, once the calls that are known here have been seen through.
struct Meaning {
  enum class Form : std::uint8_t { leaf, tensor, bytes, tuple, list, dict };
  Form form = Form::leaf;
  Id id = 0;
  Ids items = {};
};

class Unpickler {
 public:
  Unpickler(const PickleGraph& graph, const LoadStorage& load) : graph_(graph), nodes_(graph), load_(load) {}

  Value run() {
    budget_ = (1U << 20U) + (graph_.size * limits::unfolding);
    weigh(graph_.root, 0);  // First, so that a refusal has cost no memory.
    return build(graph_.root);
  }

 private:
  using Form = Meaning::Form;

  Meaning interpret(Id id) const {
    for (int hops = 0; hops < limits::nesting; ++hops) {
      const Node& node = nodes_[id];
      if (node.kind == Kind::tuple) return {Form::tuple, id, node.items};
      if (node.kind == Kind::list) return {Form::list, id, node.items};
      if (node.kind == Kind::dict) return {Form::dict, id, node.items};
      if (node.kind != Kind::call) return {Form::leaf, id};

      const std::string_view name =
          nodes_[node.items[0]].kind == Kind::global ? nodes_[node.items[0]].text : std::string_view();
      const Ids arguments =
          nodes_[node.items[1]].kind == Kind::tuple ? Ids(nodes_[node.items[1]].items) : Ids();
      if (node.container !=
          Kind::none) {  // OrderedDict, or any other class that was filled like a dict or a list.
        return {node.container == Kind::dict ? Form::dict : Form::list, id, Ids(node.items).subspan(2)};
      }
      if (name == "collections.OrderedDict") return {Form::dict, id};
      if (name.starts_with("torch._utils._rebuild_tensor")) return {Form::tensor, id, arguments};
      if (name == "_codecs.encode") return {Form::bytes, id, arguments};
      if (name == "torch._tensor._rebuild_from_type_v2" && arguments.size() > 2 &&
          nodes_[arguments[0]].text.starts_with("torch._utils._rebuild_tensor")) {
        return {Form::tensor, id, nodes_.as(Kind::tuple, arguments, 2).items};
      }
      if (name.starts_with("__torch__.") || name == "argparse.Namespace") {
        id = node.state;
      } else if (!arguments.empty() && wraps_its_argument(name)) {
        id = arguments[0];
      } else {
        return {};
      }
    }
    return {};
  }

  static bool wraps_its_argument(std::string_view name) {
    return name.starts_with("torch._utils._rebuild_parameter") || name.starts_with("torch.jit._pickle.") ||
           name == "torch.Size" || name == "builtins.set" || name == "__builtin__.set";
  }

  void weigh(Id id, int depth) {
    if (depth >= limits::nesting) throw Error("it is nested past the limit of ", limits::nesting, " levels");
    const Meaning meaning = interpret(id);
    const Id text = meaning.form == Form::bytes && !meaning.items.empty() ? meaning.items[0] : meaning.id;
    const std::uint64_t cost =
        (meaning.form == Form::tensor ? 512 : sizeof(Value)) + nodes_[text].text.size();
    if (cost > budget_) throw Error("it unfolds past the limit of ", limits::unfolding, " times its size");
    budget_ -= cost;
    if (meaning.form < Form::tuple) return;
    for (const Id item : meaning.items) weigh(item, depth + 1);
  }

  Value build(Id id) {
    const Meaning meaning = interpret(id);
    if (meaning.form == Form::leaf) return leaf(nodes_[meaning.id]);
    if (meaning.form == Form::tensor) return tensor(meaning.items);
    if (meaning.form == Form::bytes) return from_latin1(nodes_.as(Kind::text, meaning.items, 0).text);
    if (meaning.form == Form::dict) {
      Value::Dict entries;
      for (std::size_t i = 0; i < meaning.items.size(); i += 2) {
        entries.emplace_back(build(meaning.items[i]), Value()).second = build(meaning.items[i + 1]);
      }
      return entries;
    }
    Value::List items;
    for (const Id item : meaning.items) items.push_back(build(item));
    return meaning.form == Form::list ? Value(std::move(items)) : Value(Value::Tuple{std::move(items)});
  }

  static Value leaf(const Node& node) {
    switch (node.kind) {
      case Kind::boolean: return node.number != 0;
      case Kind::integer: return node.number;
      case Kind::real: return std::bit_cast<double>(node.number);
      case Kind::text: return node.text;
      default: return {};
    }
  }

  static std::string from_latin1(std::string_view text) {
    std::string bytes;
    unsigned high = 0;
    for (const unsigned char c : text) {
      if (c >= 0xc0) {
        high = (c & 3U) << 6U;
      } else {
        bytes += static_cast<char>(c < 0x80 ? c : high | (c & 0x3fU));
      }
    }
    return bytes;
  }

  // The arguments are the storage, offset, sizes, strides, requires_grad, hooks and, sometimes, the type.
  Value tensor(Ids arguments) {
    const std::optional<StorageId> storage = identify(nodes_, nodes_.as(Kind::storage, arguments, 0));
    if (!storage) return {};
    at::ScalarType type = storage->type;
    if (arguments.size() > 6 && nodes_[arguments[6]].kind == Kind::global) {
      const DtypeNames* dtype = find_dtype(&DtypeNames::torch, nodes_[arguments[6]].text);
      if (dtype == nullptr) return {};
      type = dtype->type;
    }
    const TensorView view{.offset = nodes_.as(Kind::integer, arguments, 1).number,
                          .sizes = nodes_.integers(arguments, 2),
                          .strides = nodes_.integers(arguments, 3),
                          .type = type};
    at::Tensor& memory = loaded_[storage->key];
    if (!memory.defined()) memory = load_(storage->key);
    return view_of(memory, view);
  }

  const PickleGraph& graph_;
  Nodes nodes_;
  const LoadStorage& load_;
  std::uint64_t budget_ = 0;
  std::map<std::string, at::Tensor> loaded_;
};

}  // namespace

std::map<std::string, StorageSize> storages_of(const PickleGraph& graph) {
  const Nodes nodes(graph);
  std::map<std::string, StorageSize> sizes;
  for (const Node& node : graph.nodes) {
    if (node.kind != Kind::storage) continue;
    // The older format names Python modules in the same way.
    if (nodes.as(Kind::text, nodes.as(Kind::tuple, node.items, 0).items, 0).text != "storage") continue;
    if (const auto id = identify(nodes, node)) {
      sizes.try_emplace(id->key, StorageSize{id->bytes, c10::elementSize(id->type)});
    }
  }
  return sizes;
}

Value unpickle(const PickleGraph& graph, const LoadStorage& load) {
  return Unpickler(graph, load).run();
}

}  // namespace fulmen::detail
