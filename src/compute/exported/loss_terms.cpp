#include "compute/exported/loss_terms.h"

#include <ATen/core/Reduction.h>
#include <torch/types.h>

#include "base/core/dispatch.h"

namespace fulmen::detail {
namespace {

using Arguments = std::vector<c10::IValue>;

bool is_any_of(const Node& node, std::initializer_list<std::string_view> names) {
  return node.op && std::ranges::count(names, bare_name(node.name)) > 0;
}

bool reduces_by(const Node& node, at::Reduction::Reduction reduction) {
  const Operand* given = argument_of(node, "reduction");
  return given != nullptr && given->constant == c10::IValue(static_cast<std::int64_t>(reduction));
}

bool passes_on(const Node& node) {
  return is_any_of(node,
                   {"_to_copy", "alias", "clone", "neg", "reshape", "squeeze", "to", "type_as", "unsqueeze"});
}

/// What `cross_entropy` and `nll_loss` divide by. It takes the scores, the target, the classes' weights and
/// the class to ignore.
c10::IValue count_classes(const Arguments& given) {
  const at::Tensor& target = given[1].toTensor();
  if (target.is_floating_point()) return target.numel() / target.size(target.dim() > 1 ? 1 : 0);
  const at::Tensor counted = target.ne(given[3].toInt());
  if (given[2].isNone()) return counted.sum();
  return given[2].toTensor().detach().index({target.masked_select(counted).to(at::kLong)}).sum(at::kDouble);
}

c10::IValue count_elements(const Arguments& given) {
  return given[0].toTensor().numel();
}

c10::IValue count_numbers(const Arguments& given) {
  return given[0].toTensor().isnan().logical_not().sum();
}

class MeanFinder {
 public:
  using enum LossTerm::Kind;
  struct Mean {
    Operand count;
    LossTerm::Kind kind;
  };

  MeanFinder(Graph& graph, const std::vector<bool>& data, const std::vector<bool>& learned)
      : graph_(graph), of_data_(dependent_slots(graph, data)), learned_(dependent_slots(graph, learned)) {
    for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
      for_each_slot(graph.nodes[i].outputs, [&](Slot slot) { producers_.try_emplace(slot, i); });
      note_reductions(graph.nodes[i]);
    }
  }

  bool is_scalar(const Operand& value) const {
    const Node* node = producer_of(value);
    const auto is_it = [&](const Operand& output) {
      return output.slot == value.slot && output.dim_order.empty();
    };
    return node != nullptr && std::ranges::any_of(node->outputs, is_it);
  }

  /// The means that `loss` is a weighted sum of. A penalty on the weights alone is the same in every batch.
  std::vector<Mean> means_in(const Operand& loss) {
    std::vector<Mean> means;
    std::set<Slot> seen;
    for (std::vector<Operand> open = {loss}; !open.empty();) {
      const Operand value = open.back();
      open.pop_back();
      if (!is_data(value) || producer_of(value) == nullptr || !seen.insert(value.slot).second) continue;
      const std::vector<Operand> terms = terms_of(*producer_of(value));
      std::ranges::copy(terms, std::back_inserter(open));
      if (terms.empty() && !add_means(value, means)) means.push_back({{.constant = 0}, other});
    }
    return means;
  }

 private:
  const Node* producer_of(const Operand& value) const {
    const auto found = value.kind == Operand::Kind::tensor ? producers_.find(value.slot) : producers_.end();
    return found != producers_.end() ? &graph_.nodes[found->second] : nullptr;
  }

  /// A number is a size, and so differs from batch to batch.
  bool is_data(const Operand& value) const {
    return value.kind == Operand::Kind::number ||
           (value.kind == Operand::Kind::tensor && of_data_[value.slot]);
  }

  void note_reductions(const Node& node) {
    bool is_reduced = true;
    bool is_coupled = false;
    for_each_slot(node.inputs, [&](Slot slot) {
      is_reduced = is_reduced && (!of_data_[slot] || reduced_.contains(slot));
      is_coupled = is_coupled || coupled_.contains(slot);
    });
    for_each_leaf(node.outputs, [&](const Operand& output) {
      if (output.kind != Operand::Kind::tensor || !of_data_[output.slot]) return;
      const bool is_total = output.dim_order.empty() && is_any_of(node, {"mean", "sum"});
      if (is_reduced || output.dim_order.empty()) reduced_.insert(output.slot);
      if (is_coupled || (is_total && !learned_[output.slot])) coupled_.insert(output.slot);
    });
  }

  /// The values of which a node gives a sum with constant factors, if it does.
  std::vector<Operand> terms_of(const Node& node) const {
    const std::vector<Operand>& in = node.inputs;
    if (passes_on(node) || (is_any_of(node, {"mean", "sum"}) && reduced_.contains(in[0].slot)))
      return {in[0]};
    if (is_any_of(node, {"cat", "stack"})) return in[0].items;
    if (is_any_of(node, {"mean"}) && producer_of(in[0]) != nullptr &&
        is_any_of(*producer_of(in[0]), {"mean"}))
      return {in[0]};
    if (is_any_of(node, {"add", "add_", "rsub", "sub", "sub_"})) return {in[0], in[1]};
    if (is_any_of(node, {"div", "div_", "mul", "mul_"}) && !is_data(in[1])) return {in[0]};
    if (is_any_of(node, {"mul", "mul_"}) && !is_data(in[0])) return {in[1]};
    return {};
  }

  /// A count without what keeps it from being 0, as in `mask.sum().clamp(min=1)`.
  Operand bare(Operand value) const {
    for (const Node* node = producer_of(value); node != nullptr; node = producer_of(value)) {
      const bool guards =
          is_any_of(*node, {"add", "clamp", "clamp_min", "clip", "maximum"}) && !is_data(node->inputs[1]);
      if (!guards && !passes_on(*node)) break;
      value = node->inputs[0];
    }
    return value;
  }

  /// Returns false for a value that is no mean.
  bool add_means(const Operand& value, std::vector<Mean>& means) {
    const std::size_t place = producers_.at(value.slot);
    const Node node = graph_.nodes[place];  // The graph is about to grow.
    if (node.kind == Node::Kind::autocast || node.kind == Node::Kind::grad_mode) {
      return add_means_within(place, value, means);
    }
    const std::optional<Mean> mean =
        is_any_of(node, {"div", "div_"}) ? quotient_as_mean(node) : reduction_as_mean(node);
    if (mean) means.push_back(*mean);
    return mean.has_value();
  }

  std::optional<Mean> quotient_as_mean(const Node& node) const {
    const Node* above = producer_of(bare(node.inputs[0]));
    if (above == nullptr || (!is_any_of(*above, {"sum"}) && !reduces_by(*above, at::Reduction::Sum)))
      return std::nullopt;
    const Operand count = bare(node.inputs[1]);
    if (count.kind != Operand::Kind::tensor) return Mean{count, mean_by_shape};
    return is_scalar(count) && !learned_[count.slot] ? std::optional(Mean{count, mean_by_labels})
                                                     : std::nullopt;
  }

  std::optional<Mean> reduction_as_mean(const Node& node) {
    const bool is_mean = is_any_of(node, {"mean", "nanmean"}) || reduces_by(node, at::Reduction::Mean);
    if (!is_mean || is_any_of(node, {"ctc_loss"}) || coupled_.contains(node.inputs[0].slot))
      return std::nullopt;
    if (is_any_of(node, {"cross_entropy_loss", "nll_loss", "nll_loss2d", "nll_loss_nd"})) {
      return Mean{add_node({node.inputs[0], node.inputs[1], *argument_of(node, "weight"),
                            *argument_of(node, "ignore_index")},
                           count_classes),
                  mean_by_labels};
    }
    if (is_any_of(node, {"nanmean"})) return Mean{add_node({node.inputs[0]}, count_numbers), mean_by_labels};
    return Mean{add_node({node.inputs[0]}, count_elements), mean_by_shape};
  }

  bool add_means_within(std::size_t place, const Operand& value, std::vector<Mean>& means) {
    Node& node = graph_.nodes[place];
    const auto index = static_cast<std::size_t>(std::ranges::find(node.outputs, value.slot, &Operand::slot) -
                                                node.outputs.begin());
    if (node.graphs.size() != 1 || node.graphs[0].outputs.size() != node.outputs.size()) return false;
    Graph& inner = node.graphs[0];
    const Operand result = inner.outputs[index];
    const std::vector<Mean> within =
        MeanFinder(inner, passed_on(node, of_data_), passed_on(node, learned_)).means_in(result);
    for (const Mean& mean : within) {
      inner.outputs.push_back(mean.count);
      means.push_back({node.outputs.emplace_back(new_value()), mean.kind});
    }
    return !within.empty();
  }

  Operand new_value() { return {.kind = Operand::Kind::number, .slot = graph_.slots++}; }

  Operand add_node(std::vector<Operand> inputs, std::function<c10::IValue(const Arguments&)> function) {
    graph_.nodes.push_back({.kind = Node::Kind::function,
                            .name = "the count of a loss",
                            .inputs = std::move(inputs),
                            .outputs = {new_value()},
                            .function = std::move(function)});
    return graph_.nodes.back().outputs.front();
  }

  Graph& graph_;
  std::vector<bool> of_data_;
  std::vector<bool> learned_;
  /// The values that have the batch only by way of scalars, and those into which a total of its data has
  /// gone.
  std::set<Slot> reduced_;
  std::set<Slot> coupled_;
  /// The place of the node that first gives each slot.
  std::map<Slot, std::size_t> producers_;
};

}  // namespace

std::vector<LossTerm> add_loss_counts(ExportedProgram& program) {
  using enum ExportedProgram::Input::Kind;
  MeanFinder finder(program.graph, program.inputs_of(user), program.inputs_of(parameter));
  const std::vector<Operand> outputs = program.graph.outputs;
  std::vector<LossTerm> terms;
  for (std::size_t i = 0, own = 0; i < outputs.size(); ++i) {
    if (program.mutations.contains(i)) continue;
    for (const auto& [count, kind] : finder.means_in(outputs[i])) {
      program.graph.outputs.push_back(count);
      terms.push_back({.output = own, .kind = kind});
    }
    ++own;
  }
  return terms;
}

}  // namespace fulmen::detail
