#include <algorithm>
#include <array>

#include <torch/types.h>

#include "base/core/text.h"
#include "base/formats/dtypes.h"
#include "base/formats/limits.h"
#include "base/formats/numpy.h"

namespace fulmen::detail {
namespace {

using Id = PickleGraph::Id;
using Kind = PickleGraph::Kind;
using Node = PickleGraph::Node;
using Ids = PickleGraph::Ids;

struct StorageId {
  std::string key;
  at::ScalarType type;
  std::uint64_t bytes;
  /// Before PyTorch 1.0, a storage could be a view that starts this many elements into another.
  std::int64_t offset;
};

/// The class of storage whose elements are laid out like those of `name`.
std::string plain_storage(std::string name) {
  if (name.starts_with("torch.cuda.")) name.erase(name.find("cuda."), std::string_view("cuda.").size());
  if (name == "torch.QInt32Storage") return "torch.IntStorage";
  const bool bytes =
      name.ends_with(".UntypedStorage") || name == "torch.QInt8Storage" || name.starts_with("torch.QUInt");
  return bytes ? "torch.ByteStorage" : name;
}

/// Empty for a kind of storage that is not known here.
std::optional<StorageId> identify(const PickleGraph& graph, const Node& storage) {
  // "storage", class, key, device, size and, in the older format, the view.
  const Ids fields = graph.as(Kind::tuple, storage.items, 0).items;
  const DtypeNames* dtype =
      find_dtype(&DtypeNames::storage, plain_storage(graph.as(Kind::global, fields, 1).text));
  if (dtype == nullptr) return std::nullopt;
  const std::string& key = graph.as(Kind::text, fields, 2).text;
  if (key.size() > 256) PickleGraph::damaged();
  const bool is_view = graph.is(Kind::tuple, fields, 5);
  return StorageId{.key = key,
                   .type = dtype->type,
                   .bytes = byte_size({graph.as(Kind::integer, fields, 4).number}, dtype->type),
                   .offset = is_view ? graph.as(Kind::integer, graph.tuple(fields[5]), 1).number : 0};
}

/// For each node, whether a tensor or an array lies anywhere within it.
std::vector<bool> holders_of_tensors(const PickleGraph& graph) {
  std::vector<std::pair<Id, Id>> parents;
  std::vector<Id> pending;
  for (Id id = 0; id < graph.nodes.size(); ++id) {
    const Node& node = graph.nodes[id];
    for (const Id item : node.items) parents.emplace_back(item, id);
    if (node.state != 0) parents.emplace_back(node.state, id);
    const bool maker = node.text.starts_with("torch._utils._rebuild") || makes_numpy_array(node.text);
    if (node.kind == Kind::storage || (node.kind == Kind::global && maker)) pending.push_back(id);
  }
  std::ranges::sort(parents);
  std::vector<bool> holds(graph.nodes.size());
  while (!pending.empty()) {
    const Id id = pending.back();
    pending.pop_back();
    if (holds[id]) continue;
    holds[id] = true;
    for (const auto& edge : std::ranges::equal_range(parents, id, {}, &std::pair<Id, Id>::first)) {
      pending.push_back(edge.second);
    }
  }
  return holds;
}

/// What a node stands for, once the calls that are known here have been unwrapped.
struct Resolved {
  /// The forms from `latin1` on are made of their items.
  enum class Form : std::uint8_t { leaf, tensor, latin1, complex, numpy, path, tuple, list, dict, pairs };
  Form form = Form::leaf;
  Id id = 0;
  Ids items = {};
};

class Unpickler {
 public:
  Unpickler(const PickleGraph& graph, const LoadStorage& load, const OnUnread& on_unread)
      : graph_(graph), load_(load), on_unread_(on_unread) {}

  Value run() {
    budget_ = (1U << 20U) + (graph_.size * limits::expansion);
    check_expansion(graph_.root, 0);  // First, so that a refusal has cost no memory.
    return build(graph_.root);
  }

 private:
  using Form = Resolved::Form;

  Resolved resolve(Id id) const {
    for (int hops = 0; hops < limits::nesting; ++hops) {
      const Node& node = graph_[id];
      if (node.kind == Kind::tuple) return {Form::tuple, id, node.items};
      if (node.kind == Kind::list) return {Form::list, id, node.items};
      if (node.kind == Kind::dict) return {Form::dict, id, node.items};
      if (node.kind != Kind::call) return {Form::leaf, id};
      const Id inner = wrapped_by(node);
      if (inner == 0) return resolve_call(id);
      id = inner;
    }
    return {Form::leaf, id};
  }

  /// Python 2 and 3 differ on the module of the built-in types.
  std::string_view callee(const Node& call) const {
    const std::string_view name = graph_.callee(call);
    const bool built_in = name.starts_with("builtins.") || name.starts_with("__builtin__.");
    return built_in ? name.substr(name.find('.') + 1) : name;
  }

  static bool is_namespace(std::string_view name) {
    return name.starts_with("__torch__.") || name == "argparse.Namespace" || name == "types.SimpleNamespace";
  }

  /// The node that has all of a call's data, or 0.
  Id wrapped_by(const Node& call) const {
    constexpr auto wrappers = std::to_array<std::string_view>(
        {"collections.Counter", "collections.deque", "frozenset", "set", "torch.Size",
         "torch._utils._rebuild_xla_tensor", "torch.nn.parameter.Parameter"});
    const std::string_view name = callee(call);
    const Ids arguments = graph_.arguments(call);
    if (call.container != Kind::none) return 0;
    if (is_namespace(name)) return call.state;
    const bool wraps = std::ranges::count(wrappers, name) > 0 || name.starts_with("torch.jit._pickle.") ||
                       name.starts_with("torch._utils._rebuild_parameter") ||
                       name.starts_with("torch._utils._rebuild_device_tensor") ||
                       (name == "bytearray" && arguments.size() == 1);
    return wraps && !arguments.empty() ? arguments[0] : 0;
  }

  Resolved resolve_call(Id id) const {
    const Node& call = graph_[id];
    const std::string_view name = callee(call);
    const Ids arguments = graph_.arguments(call);
    if (call.container != Kind::none) {  // Any class that was filled like a dict or a list.
      return {call.container == Kind::dict ? Form::dict : Form::list, id, Ids(call.items).subspan(2)};
    }
    if (name == "collections.OrderedDict" && !arguments.empty()) {  // As Python 2 writes it.
      return {Form::pairs, id, sequence(arguments[0])};
    }
    if (name == "collections.OrderedDict" || name == "collections.defaultdict" || is_namespace(name)) {
      return {Form::dict, id};
    }
    if (name == "collections.deque") return {Form::list, id};
    if (name.starts_with("torch._utils._rebuild_tensor")) return {Form::tensor, id, arguments};
    if (name.starts_with("torch._tensor._rebuild_from_type") && arguments.size() > 2 &&
        graph_[arguments[0]].text.starts_with("torch._utils._rebuild_tensor")) {
      return {Form::tensor, id, graph_.as(Kind::tuple, arguments, 2).items};
    }
    if (name == "_codecs.encode" || name == "bytearray" || name == "bytes") {
      return {Form::latin1, id, arguments};
    }
    if (name == "complex") return {Form::complex, id, arguments};
    if (name.starts_with("pathlib.") && name.ends_with("PosixPath")) return {Form::path, id, arguments};
    if (const auto array = describe_numpy(graph_, call)) return {Form::numpy, id, array->data};
    return {Form::leaf, id};
  }

  Ids sequence(Id id) const {
    if (graph_[id].kind != Kind::list && graph_[id].kind != Kind::tuple) PickleGraph::damaged();
    return graph_[id].items;
  }

  void check_expansion(Id id, int depth) {
    if (depth >= limits::nesting) limits::too_deep();
    const Resolved resolved = resolve(id);
    const std::uint64_t cost = cost_of(resolved);
    if (cost > budget_) throw Error("it unfolds past the limit of ", limits::expansion, " times its size");
    budget_ -= cost;
    if (resolved.form < Form::latin1) return;
    for (const Id item : resolved.items) check_expansion(item, depth + 1);
  }

  /// Roughly the bytes that it takes, without its items.
  std::uint64_t cost_of(const Resolved& resolved) const {
    constexpr std::uint64_t tensor_cost = 512;
    if (resolved.form == Form::numpy) {
      const NumpyArray array = *describe_numpy(graph_, graph_[resolved.id]);
      const bool texts = array.type.starts_with('U') || array.type.starts_with('S');
      const std::uint64_t count = texts ? std::min(byte_size(array.sizes, at::kByte), graph_.size) : 0;
      return tensor_cost + (count * sizeof(Value));
    }
    const bool is_tensor = resolved.form == Form::tensor || resolved.form == Form::complex;
    return (is_tensor ? tensor_cost : sizeof(Value)) + graph_[resolved.id].text.size();
  }

  Value build(Id id) {
    const Resolved resolved = resolve(id);
    if (std::optional<Value> value = try_build(resolved)) return *std::move(value);
    if (holders_.empty()) holders_ = holders_of_tensors(graph_);
    return on_unread_({.name = name_, .kind = kind_of(resolved), .holds_tensors = holders_[id]});
  }

  /// Builds an item of a container, under its dotted name.
  Value build(Id id, const Value& key) {
    constexpr std::size_t longest = 200;
    const std::size_t length = name_.size();
    if (length < longest) {
      name_ += length > 0 ? "." : "";
      name_ += key.is<std::string>()    ? key.as_string().substr(0, longest)
               : key.is<std::int64_t>() ? std::to_string(key.as_int())
                                        : "?";
    }
    Value item = build(id);
    name_.resize(length);
    return item;
  }

  std::optional<Value> try_build(const Resolved& resolved) {
    const Ids items = resolved.items;
    switch (resolved.form) {
      case Form::leaf: return leaf(graph_[resolved.id]);
      case Form::tensor: return tensor(items);
      case Form::latin1: return items.empty() ? "" : from_latin1(graph_.as(Kind::text, items, 0).text);
      case Form::complex: {
        const auto part = [&](std::size_t i) { return leaf(graph_.as(Kind::real, items, i))->as_double(); };
        return torch::scalar_tensor(c10::complex<double>(part(0), part(1)), at::kComplexDouble);
      }
      case Form::numpy: return numpy_value(*describe_numpy(graph_, graph_[resolved.id]), build(items[0]));
      case Form::path: {
        std::filesystem::path path;
        for (std::size_t i = 0; i < items.size(); ++i) path /= graph_.as(Kind::text, items, i).text;
        return path.empty() ? "." : path.string();
      }
      case Form::tuple: return Value::Tuple{list(items)};
      case Form::list: return list(items);
      default: return dict(resolved);
    }
  }

  Value::List list(Ids ids) {
    Value::List items;
    for (const Id id : ids) items.push_back(build(id, items.size()));
    return items;
  }

  Value::Dict dict(const Resolved& resolved) {
    const bool paired = resolved.form == Form::pairs;
    Value::Dict entries;
    for (std::size_t i = 0; i < resolved.items.size(); i += paired ? 1 : 2) {
      const Ids pair = paired ? sequence(resolved.items[i]) : resolved.items.subspan(i, 2);
      if (pair.size() != 2) PickleGraph::damaged();
      Value key = build(pair[0]);
      Value item = build(pair[1], key);
      entries.emplace_back(std::move(key), std::move(item));
    }
    return entries;
  }

  static std::optional<Value> leaf(const Node& node) {
    switch (node.kind) {
      case Kind::none: return Value();
      case Kind::boolean: return node.number != 0;
      case Kind::integer: return node.number;
      case Kind::real: return std::bit_cast<double>(node.number);
      case Kind::text: return node.text;
      default: return std::nullopt;
    }
  }

  std::string kind_of(const Resolved& resolved) const {
    const Node& node = graph_[resolved.id];
    if (resolved.form == Form::tensor) {
      const Ids storage = graph_.tuple(graph_[resolved.items[0]].items[0]);
      return graph_[graph_.is(Kind::global, resolved.items, 6) ? resolved.items[6] : storage[1]].text;
    }
    if (resolved.form == Form::numpy) {
      return concat("NumPy's ", describe_numpy(graph_, node)->type.substr(0, 16));
    }
    switch (node.kind) {
      case Kind::large_integer: return "an integer past 64 bits";
      case Kind::storage: return "a storage";
      case Kind::global: return node.text;
      default: return std::string(graph_.callee(node).empty() ? "a Python object" : graph_.callee(node));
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

  // The arguments are the storage, offset, sizes, strides, requires_grad, hooks and, sometimes, the type and
  // the flags.
  std::optional<Value> tensor(Ids arguments) {
    const std::optional<StorageId> storage = identify(graph_, graph_.as(Kind::storage, arguments, 0));
    if (!storage) return std::nullopt;
    TensorView view{.offset = graph_.as(Kind::integer, arguments, 1).number,
                    .sizes = graph_.integers(arguments, 2),
                    .strides = graph_.integers(arguments, 3),
                    .type = storage->type};
    if (__builtin_add_overflow(view.offset, storage->offset, &view.offset)) PickleGraph::damaged();
    if (graph_.is(Kind::global, arguments, 6)) {
      const DtypeNames* dtype = find_dtype(&DtypeNames::torch, graph_[arguments[6]].text);
      if (dtype == nullptr) return std::nullopt;
      view.type = dtype->type;
    }
    at::Tensor& memory = loaded_[storage->key];
    if (!memory.defined()) memory = load_(storage->key);
    const at::Tensor stored = view_of(memory, view);
    const bool flagged = arguments.size() > 6 && graph_[arguments.back()].kind == Kind::dict;
    return flagged ? with_flags(stored, graph_[arguments.back()].items) : stored;
  }

  /// A conjugated or negated view is stored as its base and a flag. It stays a view, which costs no memory.
  at::Tensor with_flags(at::Tensor tensor, Ids flags) const {
    if (flags.size() > limits::dimensions) PickleGraph::damaged();
    for (const Id flag : flags) {
      if (graph_[flag].text == "conj") tensor = tensor.conj();
      if (graph_[flag].text == "neg") tensor = at::_neg_view(tensor);
    }
    return tensor;
  }

  const PickleGraph& graph_;
  const LoadStorage& load_;
  const OnUnread& on_unread_;
  std::uint64_t budget_ = 0;
  std::map<std::string, at::Tensor> loaded_;
  /// The dotted name of what is being built.
  std::string name_;
  /// From `holders_of_tensors`, once something could not be built.
  std::vector<bool> holders_;
};

}  // namespace

std::map<std::string, StorageSize> storages_of(const PickleGraph& graph) {
  std::map<std::string, StorageSize> sizes;
  for (const Node& node : graph.nodes) {
    if (node.kind != Kind::storage) continue;
    // The older format names Python modules in the same way.
    if (graph.as(Kind::text, graph.as(Kind::tuple, node.items, 0).items, 0).text != "storage") continue;
    if (const auto id = identify(graph, node)) {
      sizes.try_emplace(id->key, StorageSize{id->bytes, c10::elementSize(id->type)});
    }
  }
  return sizes;
}

Value unpickle(const PickleGraph& graph, const LoadStorage& load, const OnUnread& on_unread) {
  return Unpickler(graph, load, on_unread).run();
}

}  // namespace fulmen::detail
