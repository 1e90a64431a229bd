#include <algorithm>
#include <cmath>
#include <iomanip>

#include <ATen/CPUGeneratorImpl.h>
#include <torch/utils.h>

#include <fulmen/callbacks/pruning.h>
#include <fulmen/core/messages.h>
#include <fulmen/trainer/model.h>

#include "base/core/random.h"
#include "plugins/callbacks/terminal.h"

namespace fulmen {
namespace {

using detail::concat;

/// `kept`, less the lowest-scoring of those that it still has. Both are flat.
at::Tensor drop_lowest(const at::Tensor& kept, const at::Tensor& scores, const PruneAmount& amount,
                       std::int64_t epoch) {
  const at::Tensor left = kept.nonzero().flatten();
  const at::Tensor order = scores.index_select(0, left).argsort(/*stable=*/true);
  return kept.index_fill(0, left.index_select(0, order.narrow(0, 0, amount.of(epoch, left.numel()))), false);
}

bool is_called(const std::string& name, const std::string& wanted) {
  return name == wanted || name.ends_with("." + wanted);
}

std::int64_t zeros_in(const at::Tensor& mask) {
  return mask.numel() - mask.sum().item<std::int64_t>();
}

}  // namespace

PruneAmount::PruneAmount(double fraction)
    : choose_([fraction](std::int64_t, std::int64_t left) {
        return std::llrint(fraction * static_cast<double>(left));
      }) {
  detail::OptionCheck("ModelPruning").within_unit("amount", fraction);
}

PruneAmount::PruneAmount(Count count)
    : choose_([count](std::int64_t epoch, std::int64_t left) -> std::int64_t {
        if (count > left) {
          throw Error("ModelPruning: amount is ", count, ", but only ", left, " are left in epoch ", epoch,
                      "; use a fraction");
        }
        return count;
      }) {
  detail::OptionCheck("ModelPruning").at_least(0, "amount", count);
}

ModelPruning::ModelPruning(Options options) : options_(std::move(options)) {
  if (structured() != options_.pruning_dim.has_value()) {
    throw Error(
        "ModelPruning: set pruning_dim with ln_structured and random_structured, and only with those");
  }
  if ((options_.pruning_fn == PruningFn::ln_structured) != options_.pruning_norm.has_value()) {
    throw Error("ModelPruning: set pruning_norm with ln_structured, and only with that");
  }
  if (options_.score && (options_.pruning_fn == PruningFn::random_structured ||
                         options_.pruning_fn == PruningFn::random_unstructured)) {
    throw Error("ModelPruning: a random pruning_fn has no use for score; leave one of them out");
  }
  if (options_.resample_parameters && !options_.use_lottery_ticket_hypothesis) {
    throw Error(
        "ModelPruning: resample_parameters is part of rewinding; set use_lottery_ticket_hypothesis too");
  }
  if (options_.parameter_names.empty()) {
    throw Error("ModelPruning: parameter_names is empty; name one, such as \"weight\"");
  }
  detail::OptionCheck("ModelPruning").above_zero("pruning_norm", options_.pruning_norm);
  register_state("masks", masks_);
  register_state("first_values", first_values_);
  register_state("rounds", rounds_);
  register_state("seed", seed_);
}

bool ModelPruning::structured() const {
  return options_.pruning_fn == PruningFn::ln_structured ||
         options_.pruning_fn == PruningFn::random_structured;
}

Value ModelPruning::save_state() const {
  Value state = Callback::save_state();
  state["due"] = to_value(due_);
  return state;
}

void ModelPruning::load_state(const Value& state) {
  Callback::load_state(state);
  if (const Value* due = state.find("due")) from_value(*due, due_);
}

void ModelPruning::setup(Context& ctx) {
  targets_.clear();
  if (ctx.stage() != Stage::fit) return;
  if (options_.make_pruning_permanent) masks_.clear();
  first_values_.clear();
  rounds_ = 0;
  seed_ = ctx.broadcast(detail::global_seed());
  due_ = {};
}

void ModelPruning::on_fit_start(Context& ctx) {
  const bool by_default = options_.parameter_names == Options().parameter_names;
  const auto parameters = ctx.model().named_parameters();
  for (const std::string& wanted : options_.parameter_names) {
    if (by_default || std::ranges::any_of(parameters.keys(),
                                          [&](const std::string& name) { return is_called(name, wanted); })) {
      continue;
    }
    throw Error("ModelPruning: no parameter is called ", std::quoted(wanted), "; the model has ",
                to_value(parameters.keys()));
  }
  for (const auto& [name, mask] : masks_) {
    if (parameters.contains(name)) continue;
    throw Error(
        "ModelPruning: it has a mask for ", name,
        ", which the model lacks; rename that in the checkpoint's callbacks too, or use a new callback");
  }
  for (const auto& [name, parameter] : parameters.pairs()) {
    const auto named = [&full = name](const std::string& wanted) { return is_called(full, wanted); };
    const auto tied = [&tensor = parameter](const Target& other) { return other.parameter.is_same(tensor); };
    if (std::ranges::none_of(options_.parameter_names, named) || std::ranges::any_of(targets_, tied)) {
      continue;
    }
    if ((options_.select && !options_.select(name, parameter)) ||
        (structured() && by_default && parameter.dim() < 2)) {
      continue;
    }
    if (const std::int64_t dim = options_.pruning_dim.value_or(0);
        structured() && (parameter.dim() < 2 || dim < -parameter.dim() || dim >= parameter.dim())) {
      throw Error("ModelPruning: ", name, " has the shape ", parameter.sizes(),
                  ", which has no slices along pruning_dim ", dim, "; leave it out");
    }
    const at::Tensor& mask =
        masks_.try_emplace(name, torch::ones(parameter.sizes(), torch::kBool)).first->second;
    if (mask.sizes() != parameter.sizes()) {
      throw Error("ModelPruning: ", name, " has changed its shape since it was pruned; use a new callback");
    }
    if (options_.use_lottery_ticket_hypothesis) {
      first_values_.try_emplace(name, parameter.detach().cpu().clone());
    }
    targets_.push_back(
        {.name = name, .parameter = parameter, .pruned = mask.logical_not().to(parameter.device())});
  }
  if (targets_.empty()) {
    throw Error("ModelPruning: parameter_names and select leave nothing to prune of ",
                to_value(parameters.keys()));
  }
  mask_all_copies(ctx);
}

// An average of zeros stays zero, so it needs this once in a round.
void ModelPruning::mask_all_copies(const Context& ctx) const {
  const torch::NoGradGuard no_grad;
  for (const Target& target : targets_) {
    for (const at::Tensor& copy : ctx.copies_of(target.parameter)) {
      copy.masked_fill_(target.pruned.to(copy.device()), 0);
    }
  }
}

void ModelPruning::on_before_optimizer_step(Context& /*ctx*/) {
  for (const Target& target : targets_) {  // So that pruned weights count for nothing in clipping.
    const at::Tensor& gradient = target.parameter.grad();
    if (gradient.defined() && !gradient.is_sparse()) gradient.masked_fill_(target.pruned, 0);
  }
}

void ModelPruning::on_after_optimizer_step(Context& /*ctx*/) {
  const torch::NoGradGuard no_grad;
  for (const Target& target : targets_) target.parameter.masked_fill_(target.pruned, 0);
}

void ModelPruning::on_validation_epoch_end(Context& ctx) {
  if (!options_.prune_on_train_epoch_end && ctx.stage() == Stage::fit && !ctx.sanity_checking())
    due_.round = true;
}

void ModelPruning::on_train_epoch_end(Context& /*ctx*/) {
  if (options_.prune_on_train_epoch_end) due_.round = true;
}

at::Generator ModelPruning::generator() const {
  return at::detail::createCPUGenerator(seed_ + (0x9e3779b9U * static_cast<std::uint64_t>(rounds_)));
}

at::Tensor ModelPruning::scores(const Target& target, at::Generator& draws) const {
  const at::IntArrayRef shape = target.parameter.sizes();
  if (options_.pruning_fn == PruningFn::random_unstructured) return torch::rand(shape, draws);
  if (options_.pruning_fn == PruningFn::random_structured) {
    return torch::rand({target.parameter.size(options_.pruning_dim.value_or(0))}, draws);
  }
  at::Tensor each = options_.score ? options_.score(target.name, target.parameter) : target.parameter.abs();
  if (!each.defined() || each.sizes() != shape) {
    throw Error("ModelPruning: score must give a tensor of the shape ", shape, " for ", target.name);
  }
  each = each.detach().to(at::kCPU, at::kDouble);
  return structured() ? each.transpose(0, options_.pruning_dim.value_or(0))
                            .flatten(1)
                            .norm(options_.pruning_norm.value_or(2), 1)
                      : each;
}

void ModelPruning::choose(std::int64_t epoch, at::Generator& draws) {
  if (!structured() && options_.use_global_unstructured) {
    std::vector<at::Tensor> kept;
    std::vector<at::Tensor> all_scores;
    for (const Target& target : targets_) {
      kept.push_back(masks_.at(target.name).flatten());
      all_scores.push_back(scores(target, draws).flatten());
    }
    const at::Tensor all = drop_lowest(torch::cat(kept), torch::cat(all_scores), options_.amount, epoch);
    for (std::int64_t offset = 0; const Target& target : targets_) {
      masks_[target.name] =
          all.narrow(0, offset, target.parameter.numel()).view(target.parameter.sizes()).clone();
      offset += target.parameter.numel();
    }
    return;
  }
  for (const Target& target : targets_) {
    at::Tensor& mask = masks_.at(target.name);
    if (structured()) {
      mask = mask.clone();
      const at::Tensor slices = mask.transpose(0, options_.pruning_dim.value_or(0));
      const at::Tensor kept =
          drop_lowest(slices.flatten(1).any(1), scores(target, draws), options_.amount, epoch);
      slices.index_fill_(0, kept.logical_not().nonzero().flatten(), false);
    } else {
      mask = drop_lowest(mask.flatten(), scores(target, draws).flatten(), options_.amount, epoch)
                 .view(mask.sizes());
    }
  }
}

void ModelPruning::on_train_batch_start(Context& /*ctx*/) {
  if (!std::exchange(due_.rewind, false)) return;
  const torch::NoGradGuard no_grad;
  const at::Generator draws = at::detail::createCPUGenerator(generator().current_seed() + 1);
  for (const Target& target : targets_) {
    const at::Tensor& first = first_values_.at(target.name);
    target.parameter.copy_(options_.resample_parameters
                               ? first.take(torch::randint(first.numel(), first.sizes(), draws, torch::kLong))
                               : first);
    target.parameter.masked_fill_(target.pruned, 0);
  }
}

void ModelPruning::on_scores_recorded(Context& ctx) {
  if (!std::exchange(due_.round, false) ||
      (options_.apply_pruning && !options_.apply_pruning(ctx.current_epoch())))
    return;
  const torch::NoGradGuard no_grad;
  ++rounds_;
  at::Generator draws = generator();
  ctx.on_rank_zero("ModelPruning", [&] { choose(ctx.current_epoch(), draws); });
  masks_ = ctx.broadcast(masks_);
  for (Target& target : targets_)
    target.pruned = masks_.at(target.name).logical_not().to(target.parameter.device());
  mask_all_copies(ctx);
  due_.rewind = options_.use_lottery_ticket_hypothesis;
  if (options_.verbose) {
    rank_zero_info(concat("after pruning in epoch ", ctx.current_epoch(), ":\n", report()));
  }
}

double ModelPruning::sparsity() const {
  std::int64_t zeros = 0;
  std::int64_t all = 0;
  for (const auto& [name, mask] : masks_) {
    zeros += zeros_in(mask);
    all += mask.numel();
  }
  return all == 0 ? 0 : static_cast<double>(zeros) / static_cast<double>(all);
}

std::string ModelPruning::report() const {
  const auto percent = [](double share) {
    return concat(std::fixed, std::setprecision(1), 100 * share, '%');
  };
  detail::TableRows rows = {{"Parameter", "Size", "Pruned", "Sparsity"}};
  for (const auto& [name, mask] : masks_) {
    rows.push_back({name, detail::count_text(mask.numel()), detail::count_text(zeros_in(mask)),
                    percent(static_cast<double>(zeros_in(mask)) / static_cast<double>(mask.numel()))});
  }
  rows.push_back({"Total", "", "", percent(sparsity())});
  return detail::table_text(rows);
}

}  // namespace fulmen
