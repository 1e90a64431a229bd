#include "compute/exported/loss_terms.h"

#include <ATen/core/Reduction.h>
#include <torch/types.h>

namespace fulmen::detail {
namespace {

using Arguments = std::vector<c10::IValue>;

bool is_any_of(const Node& node, std::initializer_list<std::string_view> names) {
  return node.op &&
         std::ranges::count(names, std::string_view(node.name).substr(node.name.find("::") + 2)) > 0;
}

const Operand* argument_of(const Node& node, const char* name) {
  const std::optional<int> index = node.op ? node.op->schema().argumentIndexWithName(name) : std::nullopt;
  return index ? &node.inputs[*index] : nullptr;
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

class MeanFinder {
 public:
  struct Mean {
    Operand count;
    bool counts_labels;
  };

  MeanFinder(Graph& graph, const std::vector<bool>& data, const std::vector<bool>& learned)
      : graph_(graph), of_data_(dependent_slots(graph, data)), learned_(dependent_slots(graph, learned)) {
    for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
      for_each_slot(graph.nodes[i].outputs, [&](Slot slot) { producers_.try_emplace(slot, i); });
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
      terms.empty() ? add_means(value, means) : void(std::ranges::copy(terms, std::back_inserter(open)));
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

  /// The values of which a node gives a sum with constant factors, if it does.
  std::vector<Operand> terms_of(const Node& node) const {
    const std::vector<Operand>& in = node.inputs;
    if (passes_on(node) || (is_any_of(node, {"mean", "sum"}) && is_scalar(in[0]))) return {in[0]};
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

  void add_means(const Operand& value, std::vector<Mean>& means) {
    const std::size_t place = producers_.at(value.slot);
    const Node node = graph_.nodes[place];  // The graph is about to grow.
    const auto elements = [](const Arguments& given) { return c10::IValue(given[0].toTensor().numel()); };
    if (node.kind == Node::Kind::autocast || node.kind == Node::Kind::grad_mode) {
      add_means_within(place, value, means);
    } else if (is_any_of(node, {"cross_entropy_loss", "nll_loss", "nll_loss2d", "nll_loss_nd"})) {
      if (!reduces_by(node, at::Reduction::Mean)) return;
      const std::vector inputs = {node.inputs[0], node.inputs[1], *argument_of(node, "weight"),
                                  *argument_of(node, "ignore_index")};
      means.push_back({add_node(inputs, count_classes), true});
    } else if (is_any_of(node, {"binary_cross_entropy", "binary_cross_entropy_with_logits", "huber_loss",
                                "kl_div", "l1_loss", "mse_loss", "smooth_l1_loss", "soft_margin_loss"})) {
      if (reduces_by(node, at::Reduction::Mean))
        means.push_back({add_node({node.inputs[0]}, elements), false});
    } else if (is_any_of(node, {"mean"})) {
      means.push_back({add_node({node.inputs[0]}, elements), false});
    } else if (is_any_of(node, {"div", "div_"})) {
      const Node* above = producer_of(bare(node.inputs[0]));
      const Operand count = bare(node.inputs[1]);
      const bool is_sum =
          above != nullptr && (is_any_of(*above, {"sum"}) || reduces_by(*above, at::Reduction::Sum));
      const bool is_tensor = count.kind == Operand::Kind::tensor;
      if (is_sum && (!is_tensor || (is_scalar(count) && !learned_[count.slot])))
        means.push_back({count, is_tensor});
    }
  }

  void add_means_within(std::size_t place, const Operand& value, std::vector<Mean>& means) {
    Node& node = graph_.nodes[place];
    const auto index = static_cast<std::size_t>(std::ranges::find(node.outputs, value.slot, &Operand::slot) -
                                                node.outputs.begin());
    if (node.graphs.size() != 1 || node.graphs[0].outputs.size() != node.outputs.size()) return;
    Graph& inner = node.graphs[0];
    const Operand result = inner.outputs[index];
    for (const Mean& mean :
         MeanFinder(inner, passed_on(node, of_data_), passed_on(node, learned_)).means_in(result)) {
      inner.outputs.push_back(mean.count);
      means.push_back({node.outputs.emplace_back(new_value()), mean.counts_labels});
    }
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
    for (const auto& [count, counts_labels] : finder.means_in(outputs[i])) {
      program.graph.outputs.push_back(count);
      terms.push_back({.output = own, .counts_labels = counts_labels});
    }
    ++own;
  }
  return terms;
}

}  // namespace fulmen::detail
