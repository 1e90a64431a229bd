#include "compute/capture/free_batch.h"

#include <algorithm>
#include <cmath>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

/// Something from each recording.
template <class T>
using Each = std::array<T, recorded_batch_sizes.size()>;

template <class T, class Get>
auto each(const Each<T>& wholes, const Get& get) {
  Each<std::invoke_result_t<Get, const T&>> parts{};
  std::ranges::transform(wholes, parts.begin(), get);
  return parts;
}

template <class T, class Get>
bool agree(const Each<T>& wholes, const Get& get) {
  return std::ranges::all_of(wholes, [&](const T& whole) { return get(whole) == get(wholes.front()); });
}

/// In the batch size, with the constant first.
struct Polynomial {
  std::array<std::int64_t, 3> coefficients;

  auto operator<=>(const Polynomial&) const = default;

  static std::optional<Polynomial> through(const Each<double>& values) {
    static_assert(recorded_batch_sizes == Each<std::int64_t>{2, 3, 4, 7});
    const auto [at_2, at_3, at_4, at_7] = values;
    const double square = (at_2 - (2 * at_3) + at_4) / 2;
    const double linear = at_3 - at_2 - (5 * square);
    const std::array real = {at_2 - (4 * square) - (2 * linear), linear, square};
    const auto is_whole = [](double number) {
      return std::abs(number) < 1e15 && number == std::floor(number);
    };
    if (!std::ranges::all_of(real, is_whole) || real[0] + (7 * linear) + (49 * square) != at_7)
      return std::nullopt;
    Polynomial fitted{};
    std::ranges::transform(real, fitted.coefficients.begin(), [](double one) { return std::llround(one); });
    return fitted;
  }

  Extent extent() const {
    const auto [constant, linear, square] = coefficients;
    const std::int64_t n = recorded_batch_sizes.front();
    if (linear == 0 && square == 0) return {.example = constant};
    const std::string symbol = concat("Symbol('", batch_symbol, "', positive=True, integer=True)");
    const auto times = [](std::int64_t factor, const std::string& power) {
      return factor == 1 ? power : concat("Mul(Integer(", factor, "), ", power, ")");
    };
    std::vector<std::string> terms;
    if (square != 0) terms.push_back(times(square, concat("Pow(", symbol, ", Integer(2))")));
    if (linear != 0) terms.push_back(times(linear, symbol));
    if (constant != 0) terms.push_back(concat("Integer(", constant, ")"));
    return {.example = constant + (linear * n) + (square * n * n),
            .formula = terms.size() == 1 ? terms.front() : concat("Add(", join(terms), ")")};
  }
};

constexpr std::string_view fix_the_batch =
    "; write that with -1, unflatten or mean, or fix the batch size with batch_dimensions = {std::nullopt}";

bool is_same_constant(const c10::IValue& a, const c10::IValue& b) {
  if (a.isDouble() && b.isDouble() && std::isnan(a.toDouble())) return std::isnan(b.toDouble());
  return a.isGenerator() || a == b;  // The writer refuses a generator.
}

class Merger {
 public:
  Merger(const Each<Recording>& recordings, std::size_t input, std::int64_t dimension)
      : recordings_(each(recordings, [](const Recording& one) { return &one; })),
        merged_(recordings.front()) {
    const auto users =
        std::ranges::find(merged_.inputs, ExportedProgram::Input::Kind::user, &ExportedProgram::Input::kind);
    const Operand& batch =
        merged_.graph.inputs.at(static_cast<std::size_t>(users - merged_.inputs.begin()) + input);
    add_number({{0, 1, 0}}, {.kind = Node::Kind::dispatch,
                             .name = "aten::sym_size",
                             .op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::sym_size", "int"),
                             .inputs = {batch, {.constant = dimension}}});
  }

  Recording merge() && {
    expect_same_calls();
    std::vector<Node>& nodes = merged_.graph.nodes;
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      const auto calls = each(recordings_, [i](const Recording* one) { return &one->graph.nodes[i]; });
      caller_ = nodes[i].name;
      merge_operands(nodes[i].inputs, each(calls, [](const Node* call) { return &call->inputs; }));
      merge_operands(nodes[i].outputs, each(calls, [](const Node* call) { return &call->outputs; }));
      expect_whole_batch(nodes[i]);
    }
    caller_ = "its result";
    merge_operands(merged_.graph.outputs,
                   each(recordings_, [](const Recording* one) { return &one->graph.outputs; }));
    for_each_slot(merged_.graph.inputs, [this](Slot slot) { merge_form(slot); });
    nodes.insert(nodes.begin(), arithmetic_.begin(), arithmetic_.end());
    merged_.graph.slots = merged_.forms.size();
    return std::move(merged_);
  }

 private:
  void expect_same_calls() const {
    const auto call_at = [](const Recording* recording, std::size_t i) {
      const std::vector<Node>& nodes = recording->graph.nodes;
      return i < nodes.size() ? c10::toString(nodes[i].op->operator_name()) : "nothing more";
    };
    for (std::size_t i = 0; i <= merged_.graph.nodes.size(); ++i) {
      for (std::size_t other = 1; other < recordings_.size(); ++other) {
        if (call_at(recordings_[other], i) == call_at(&merged_, i)) continue;
        throw Error(
            "the function calls ", call_at(&merged_, i), " for a batch of ", recorded_batch_sizes.front(),
            " where it calls ", call_at(recordings_[other], i), " for one of ", recorded_batch_sizes[other],
            ", and a graph has no branch or loop; treat the batch as a whole, or name its dimension in "
            "batch_dimensions");
      }
    }
  }

  /// Small batches do not show that a function takes at most so many samples at a time.
  void expect_whole_batch(const Node& node) const {
    const bool splits = node.name == "aten::split";
    if (!splits && node.name != "aten::slice") return;
    const c10::IValue& bound = node.inputs[splits ? 1 : 3].constant;
    if (!bound.isInt() || bound.toInt() <= 0 || bound.toInt() >= INT32_MAX) return;
    const Operand& part = splits ? node.outputs.front().items.back() : node.outputs.front();
    const std::vector<Extent>& extents = merged_.forms[part.slot].extents;
    const std::int64_t dimension =
        c10::maybe_wrap_dim(node.inputs[splits ? 2 : 1].constant.toInt(), std::ssize(extents));
    if (extents[static_cast<std::size_t>(dimension)].formula.empty()) return;
    throw Error("the function takes at most ", bound.toInt(), " samples with ", node.name,
                ", and a graph has no loop; treat the batch as a whole");
  }

  [[noreturn]] void refuse_structure() const {
    throw Error(
        "the function has other tensors in ", caller_,
        " for another batch size; treat the batch as a whole, or name its dimension in batch_dimensions");
  }

  Polynomial fitted(const Each<double>& values, const char* what) const {
    if (const std::optional<Polynomial> polynomial = Polynomial::through(values)) return *polynomial;
    throw Error("the function has ", what, " in ", caller_, " that is ", join(values), " for batches of ",
                join(recorded_batch_sizes), ", which a graph cannot express", fix_the_batch);
  }

  void merge_operands(std::vector<Operand>& merged, const Each<const std::vector<Operand>*>& lists) {
    if (!agree(lists, [](const auto* list) { return list->size(); })) refuse_structure();
    for (std::size_t i = 0; i < merged.size(); ++i) {
      const auto all = each(lists, [i](const std::vector<Operand>* list) { return &(*list)[i]; });
      if (!agree(all, [](const Operand* one) { return std::pair(one->kind, one->slot); })) refuse_structure();
      merge_operands(merged[i].items, each(all, [](const Operand* one) { return &one->items; }));
      if (merged[i].kind == Operand::Kind::tensor) merge_form(merged[i].slot);
      const auto is_same = [&](const Operand* one) {
        return is_same_constant(one->constant, all[0]->constant);
      };
      if (std::ranges::all_of(all, is_same)) continue;
      const auto number = [](const Operand* one) {
        return one->constant.isInt() || one->constant.isDouble() ? one->constant.toScalar().toDouble() : NAN;
      };
      merged[i] = number_for(fitted(each(all, number), "a number"));
    }
  }

  void merge_form(Slot slot) {
    if (!merged_slots_.insert(slot).second) return;
    const auto constants = each(recordings_, [slot](const Recording* one) {
      const auto input = std::ranges::find(one->graph.inputs, slot, &Operand::slot);
      if (input == one->graph.inputs.end()) return Value();
      const ExportedProgram::Input& known =
          one->inputs[static_cast<std::size_t>(input - one->graph.inputs.begin())];
      return known.is_unsaved() ? Value(known.tensor) : Value();
    });
    if (!agree(constants, std::identity())) {
      throw Error(
          "the function has a tensor in ", caller_,
          " that changes from call to call, and whose memory LibTorch has not seen being filled, as with "
          "from_blob or on another thread; make it with operators on this thread, or make it an input");
    }
    const auto forms = each(recordings_, [slot](const Recording* one) { return &one->forms.at(slot); });
    if (!agree(forms, [](const Form* form) { return std::pair(form->type, form->extents.size()); }))
      refuse_structure();
    for (std::size_t d = 0; Extent& extent : merged_.forms[slot].extents) {
      const auto size = [d](const Form* form) { return static_cast<double>(form->extents[d].example); };
      extent = fitted(each(forms, size), "a size").extent();
      ++d;
    }
  }

  Operand add_number(const Polynomial& polynomial, Node node) {
    node.outputs = {{.kind = Operand::Kind::number, .slot = merged_.forms.size()}};
    merged_.forms.push_back({.extents = {polynomial.extent()}});
    return numbers_[polynomial] = arithmetic_.emplace_back(std::move(node)).outputs.front();
  }

  /// By Horner's rule.
  Operand number_for(const Polynomial& polynomial) {
    const auto [constant, linear, square] = polynomial.coefficients;
    if (linear == 0 && square == 0) return {.constant = constant};
    if (const auto known = numbers_.find(polynomial); known != numbers_.end()) return known->second;
    const Operand left = number_for(constant != 0 ? Polynomial{{0, linear, square}} : Polynomial{{0, 1, 0}});
    const Operand right =
        number_for(constant != 0 ? Polynomial{{constant, 0, 0}} : Polynomial{{linear, square, 0}});
    return add_number(
        polynomial,
        {.kind = Node::Kind::arithmetic, .name = constant != 0 ? "add" : "mul", .inputs = {left, right}});
  }

  Each<const Recording*> recordings_;
  Recording merged_;
  /// The operator that is being merged.
  std::string caller_;
  std::set<Slot> merged_slots_;
  std::vector<Node> arithmetic_;
  std::map<Polynomial, Operand> numbers_;
};

}  // namespace

Recording with_free_batch(const Each<Recording>& recordings, std::size_t input, std::int64_t dimension) {
  return Merger(recordings, input, dimension).merge();
}

}  // namespace fulmen::detail
