#include "frontends/recipe/model/own_loss.h"

#include <iomanip>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

std::string output_name(const OwnLoss::Results& results, std::size_t index) {
  return index < results.keys.size() && !results.keys[index].empty() ? results.keys[index]
                                                                     : std::to_string(index);
}

/// The real outputs without dimensions, or else those of one element.
std::vector<std::size_t> scalars_in(const std::vector<at::Tensor>& outputs) {
  std::vector<std::size_t> scalars;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].defined() && outputs[i].is_floating_point() && outputs[i].numel() == 1)
      scalars.push_back(i);
  }
  const auto has_dimensions = [&](std::size_t index) { return outputs[index].dim() > 0; };
  if (!std::ranges::all_of(scalars, has_dimensions)) std::erase_if(scalars, has_dimensions);
  return scalars;
}

}  // namespace

std::size_t OwnLoss::output_in(const Results& results) {
  if (output_) return *output_;
  scalars_ = scalars_in(results.outputs);
  std::vector<std::string> names;
  names.reserve(scalars_.size());
  for (const std::size_t index : scalars_) names.push_back(printable(output_name(results, index)));
  if (scalars_.empty()) {
    throw Error("model.loss is output, but the model's first output is ",
                tensor_text(results.outputs.front()),
                ", and none is a scalar; return the mean loss, or choose another loss");
  }
  const std::string wanted = options_.output.empty() ? "loss" : options_.output;
  std::vector<std::size_t> found = scalars_;
  std::erase_if(found, [&](std::size_t index) {
    return output_name(results, index) != wanted && std::to_string(index) != wanted;
  });
  if (found.empty() && options_.output.empty()) {
    found = scalars_;
    if (found.size() > 1)
      std::erase_if(found, [&](std::size_t index) { return !results.outputs[index].requires_grad(); });
  }
  if (found.size() == 1) return output_.emplace(found.front());
  throw Error(
      "the model's scalar outputs are ", join(names), ", and ",
      options_.output.empty() ? "nothing says which is its loss" : concat("none is ", std::quoted(wanted)),
      "; name it, as in --model.loss_output=", names.front(), ", or return it under the key \"loss\"");
}

Score OwnLoss::score(const Results& results, const std::vector<at::Tensor>& targets, Context* split) {
  const std::size_t index = output_in(results);
  const at::Tensor loss = results.outputs[index].reshape({});
  if (options_.weight == LossWeight::samples) return {.loss = loss};
  std::vector<LossTerm> terms = results.terms;
  std::erase_if(terms, [&](const LossTerm& term) { return term.output != index; });
  if (split != nullptr && !options_.weight) expect_one_weight(terms, *split);
  return {.loss = loss, .weight = weight_of(terms, targets)};
}

at::Tensor OwnLoss::weight_of(const std::vector<LossTerm>& terms,
                              const std::vector<at::Tensor>& targets) const {
  using enum LossTerm::Kind;
  const auto total_of = [&](LossTerm::Kind kind) {
    at::Tensor total;
    for (const LossTerm& term : terms) {
      if (term.kind == kind) total = total.defined() ? total + term.count : term.count;
    }
    return total;
  };
  if (at::Tensor labels = total_of(mean_by_labels); labels.defined()) return labels;
  const bool has_labels = !targets.empty() && !targets.front().is_complex();
  if (has_labels && options_.weight == LossWeight::labels) return targets.front().ne(ignored_class).sum();
  const bool is_known = !terms.empty() && std::ranges::count(terms, other, &LossTerm::kind) == 0;
  if (is_known) return total_of(mean_by_shape);
  if (!has_labels) return {};
  if (targets.front().is_floating_point() || targets.front().ne(ignored_class).all().item<bool>()) return {};
  throw Error("the labels hold ", ignored_class,
              ", and the model's file does not show what its loss is a mean of; say so with "
              "--model.loss_weight=labels, for those that are not ",
              ignored_class, ", or =samples");
}

void OwnLoss::expect_one_weight(const std::vector<LossTerm>& terms, Context& ctx) {
  constexpr std::string_view remedy =
      ", so no weight is known to make ranks or accumulated batches equal one large batch; train without "
      "them, or "
      "accept that with --model.loss_weight=labels or =samples";
  if (std::ranges::count(terms, LossTerm::Kind::other, &LossTerm::kind) > 0) {
    throw Error("the model's file does not show what its loss is a mean of", remedy);
  }
  if (terms.size() < 2) return;
  std::vector<double> counts;
  counts.reserve(terms.size());
  for (const LossTerm& term : terms) counts.push_back(ctx.batch_size() > 0 ? term.count.item<double>() : 0);
  const at::Tensor own = torch::tensor(counts, at::kDouble);
  const at::Tensor all = ctx.all_reduce(own);
  if (!first_counts_.defined() || !first_counts_.any().item<bool>()) first_counts_ = all;
  if ((own * first_counts_.sum()).allclose(first_counts_ * own.sum())) return;
  throw Error("the model's loss adds up means of ",
              join(std::span(first_counts_.const_data_ptr<double>(), counts.size())),
              " values in one batch and of ", join(counts), " in another", remedy);
}

std::vector<at::Tensor> OwnLoss::predictions(const Results& results) {
  if (scalars_.empty()) scalars_ = scalars_in(results.outputs);
  std::vector<at::Tensor> others;
  for (std::size_t i = 0; i < results.outputs.size(); ++i) {
    if (std::ranges::count(scalars_, i) == 0) others.push_back(results.outputs[i]);
  }
  return others.empty() ? results.outputs : others;
}

bool probe_label_shift(const std::function<double(const at::Tensor&, const at::Tensor&)>& loss,
                       at::IntArrayRef shape) {
  // Any vocabulary has the tokens 0 to 2.
  const at::Tensor window = torch::arange(shape[1]).remainder(3).expand(shape).contiguous();
  const auto reads = [&](bool of_labels, std::int64_t position) {
    std::set<double> losses;
    for (std::int64_t token = 0; token < 3 && losses.size() < 2; ++token) {
      const at::Tensor changed = window.clone();
      changed.select(1, position).fill_(token);
      const double value = of_labels ? loss(window.clone(), changed) : loss(changed, window.clone());
      if (!std::isnan(value)) losses.insert(value);
    }
    return losses.size() > 1;
  };
  // A model that shifts has no position for the first label, and no label for the last position.
  if (reads(/*of_labels=*/true, 0)) return false;
  if (shape[1] > 1 && reads(/*of_labels=*/true, -1) && !reads(/*of_labels=*/false, -1)) return true;
  throw Error(
      "the model's loss does not show whether it shifts its labels; set --model.shifts_labels=true if it "
      "compares "
      "each position with the next label, and to false if it wants the next tokens as its labels");
}

}  // namespace fulmen::detail
