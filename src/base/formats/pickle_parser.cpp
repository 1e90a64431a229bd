#include <algorithm>
#include <unordered_map>

#include "base/core/text.h"
#include "base/formats/limits.h"
#include "base/formats/opcodes.h"
#include "base/formats/pickle_graph.h"

namespace fulmen::detail {
namespace {

using Id = PickleGraph::Id;
using Kind = PickleGraph::Kind;
using Node = PickleGraph::Node;

class Parser {
 public:
  explicit Parser(Cursor& bytes) : bytes_(bytes) { graph_.nodes.emplace_back(); }

  PickleGraph run() && {
    const std::uint64_t start = bytes_.consumed();
    for (Op op = bytes_.number<Op>(); op != Op::stop; op = bytes_.number<Op>()) {
      if (!read_leaf(op) && !read_container(op) && !read_bookkeeping(op)) {
        throw Error("it is damaged, or uses pickle opcode ", static_cast<int>(op),
                    "; save it with protocol 2 or later");
      }
    }
    graph_.root = top();
    graph_.size = bytes_.consumed() - start;
    return std::move(graph_);
  }

 private:
  bool read_leaf(Op op) {
    switch (op) {
      case Op::none: return push(0);
      case Op::new_true: return add({.kind = Kind::boolean, .number = 1});
      case Op::new_false: return add({.kind = Kind::boolean});
      case Op::uint1: return add({.kind = Kind::integer, .number = bytes_.number<std::uint8_t>()});
      case Op::uint2: return add({.kind = Kind::integer, .number = bytes_.number<std::uint16_t>()});
      case Op::int4: return add({.kind = Kind::integer, .number = bytes_.number<std::int32_t>()});
      case Op::int_line: return add_decimal(line());
      case Op::long1: return add_long(counted<std::uint8_t>());
      case Op::long4: return add_long(counted<std::uint32_t>());
      case Op::binfloat:
        return add({.kind = Kind::real,
                    .number = static_cast<std::int64_t>(__builtin_bswap64(bytes_.number<std::uint64_t>()))});
      case Op::string1:
      case Op::bytes1:
      case Op::unicode1: return add({.kind = Kind::text, .text = counted<std::uint8_t>()});
      case Op::string4:
      case Op::bytes4:
      case Op::unicode4: return add({.kind = Kind::text, .text = counted<std::uint32_t>()});
      case Op::bytearray8:
      case Op::bytes8:
      case Op::unicode8: return add({.kind = Kind::text, .text = counted<std::uint64_t>()});
      case Op::global: {
        const std::string module = line();
        return add({.kind = Kind::global, .text = module + "." + line()});
      }
      case Op::stack_global: {
        const std::vector<Id> parts = pop(2);
        const auto part = [&](std::size_t i) { return graph_.nodes[parts[i]].text.substr(0, longest_name); };
        return add({.kind = Kind::global, .text = part(0) + "." + part(1)});
      }
      default: return false;
    }
  }

  bool read_container(Op op) {
    switch (op) {
      case Op::empty_dict: return add({.kind = Kind::dict});
      case Op::empty_set:
      case Op::empty_list: return add({.kind = Kind::list});
      case Op::empty_tuple: return add({.kind = Kind::tuple});
      case Op::tuple1: return add({.kind = Kind::tuple, .items = pop(1)});
      case Op::tuple2: return add({.kind = Kind::tuple, .items = pop(2)});
      case Op::tuple3: return add({.kind = Kind::tuple, .items = pop(3)});
      case Op::frozenset:
      case Op::tuple: return add({.kind = Kind::tuple, .items = pop_to_mark()});
      case Op::append: return extend(Kind::list, pop(1));
      case Op::add_items:
      case Op::appends: return extend(Kind::list, pop_to_mark());
      case Op::set_item: return extend(Kind::dict, pop(2));
      case Op::set_items: return extend(Kind::dict, pop_to_mark());
      case Op::persistent_id: return add({.kind = Kind::storage, .items = pop(1)});
      case Op::old_object: return add_old_object(pop_to_mark());
      case Op::new_object_ex: pop(1); [[fallthrough]];
      case Op::new_object:
      case Op::reduce: return add({.kind = Kind::call, .items = pop(2)});
      case Op::build: {
        const Id state = pop(1).front();
        graph_.nodes[top()].state = state;
        return true;
      }
      default: return false;
    }
  }

  bool read_bookkeeping(Op op) {
    switch (op) {
      case Op::protocol: bytes_.take(1); return true;
      case Op::frame: bytes_.take(8); return true;
      case Op::pop: pop(1); return true;
      case Op::pop_mark: pop_to_mark(); return true;
      case Op::mark:
        if (marks_.size() > 2 * std::size_t{limits::nesting}) limits::too_deep();
        marks_.push_back(stack_.size());
        return true;
      case Op::put1: return remember(bytes_.number<std::uint8_t>());
      case Op::put4: return remember(bytes_.number<std::uint32_t>());
      case Op::memoize: return remember(static_cast<std::uint32_t>(memo_.size()));
      case Op::get1: return recall(bytes_.number<std::uint8_t>());
      case Op::get4: return recall(bytes_.number<std::uint32_t>());
      default: return false;
    }
  }

  [[noreturn]] static void damaged() { throw Error("it is damaged: its pickle makes no sense"); }

  static void expect_few(std::size_t count, std::size_t limit) {
    if (count >= limit) throw Error("it is past the limit of ", limit, " objects");
  }

  template <class Length>
  std::string counted() {
    return std::string(bytes_.take(bytes_.number<Length>()));
  }

  std::string line() {
    std::string text;
    for (char c = bytes_.number<char>(); c != '\n'; c = bytes_.number<char>()) {
      if (text.size() == longest_name) damaged();
      text += c;
    }
    return text;
  }

  bool add_long(const std::string& digits) {
    if (digits.size() > sizeof(std::int64_t)) return add({.kind = Kind::large_integer});
    std::int64_t number = !digits.empty() && static_cast<signed char>(digits.back()) < 0 ? -1 : 0;
    std::memcpy(&number, digits.data(), digits.size());
    return add({.kind = Kind::integer, .number = number});
  }

  /// How Python 2 writes an int that does not fit 32 bits.
  bool add_decimal(const std::string& digits) {
    const std::optional<std::int64_t> number = parse_number<std::int64_t>(digits);
    if (!number) damaged();
    return add({.kind = Kind::integer, .number = *number});
  }

  /// An instance of one of Python 2's old-style classes: the class, and then its arguments.
  bool add_old_object(const std::vector<Id>& parts) {
    if (parts.empty()) damaged();
    push(parts.front());
    add({.kind = Kind::tuple, .items = {parts.begin() + 1, parts.end()}});
    return add({.kind = Kind::call, .items = pop(2)});
  }

  bool add(Node node) {
    expect_few(graph_.nodes.size(), limits::objects);
    for (const Id item : node.items) {
      if (graph_[item].depth > 2 * limits::nesting) limits::too_deep();
      node.depth = std::max(node.depth, static_cast<std::uint8_t>(graph_[item].depth + 1));
    }
    graph_.nodes.push_back(std::move(node));
    return push(static_cast<Id>(graph_.nodes.size() - 1));
  }

  bool extend(Kind container, const std::vector<Id>& items) {
    Node& node = graph_.nodes[top()];
    if (node.kind == Kind::call && node.container == Kind::none) node.container = container;
    if ((node.kind != container && node.container != container) ||
        (container == Kind::dict && items.size() % 2 != 0)) {
      damaged();
    }
    expect_few(node.items.size(), limits::objects);
    node.items.insert(node.items.end(), items.begin(), items.end());
    return true;
  }

  bool push(Id id) {
    expect_few(stack_.size(), limits::pending_objects);
    stack_.push_back(id);
    return true;
  }

  Id top() const {
    if (stack_.empty()) damaged();
    return stack_.back();
  }

  std::vector<Id> pop(std::size_t count) {
    if (count > stack_.size()) damaged();
    std::vector<Id> popped(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  std::vector<Id> pop_to_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) damaged();
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }

  bool remember(std::uint32_t slot) {
    expect_few(memo_.size(), limits::objects);
    memo_[slot] = top();
    return true;
  }

  bool recall(std::uint32_t slot) {
    const auto found = memo_.find(slot);
    if (found == memo_.end()) damaged();
    return push(found->second);
  }

  static constexpr std::size_t longest_name = 256;

  Cursor& bytes_;
  PickleGraph graph_;
  std::vector<Id> stack_;
  std::vector<std::size_t> marks_;
  std::unordered_map<std::uint32_t, Id> memo_;
};

}  // namespace

PickleGraph parse_pickle(Cursor& bytes) {
  return Parser(bytes).run();
}

}  // namespace fulmen::detail
