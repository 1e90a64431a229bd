#include "frontends/recipe/model/losses.h"

#include "base/core/conversion.h"
#include "base/core/text.h"

namespace fulmen::detail {
namespace {

[[noreturn]] void refuse_shapes(const at::Tensor& output, const at::Tensor& target, std::string_view remedy) {
  throw Error("the model gives ", tensor_text(output), " for a target of ", tensor_text(target), "; ",
              remedy);
}

at::Tensor shaped_like(const at::Tensor& output, const at::Tensor& target) {
  if (output.sizes() == target.sizes()) return with_type(target, output.scalar_type(), "the target");
  if (!same_but_for_ones(output.sizes(), target.sizes())) {
    refuse_shapes(output, target, "give the target that shape, or choose another model.loss");
  }
  return with_type(target, output.scalar_type(), "the target").reshape(output.sizes());
}

/// Whether the target has class numbers, or probabilities, for logits with their classes in `dimension`.
bool has_classes_in(std::int64_t dimension, const at::Tensor& logits, const at::Tensor& target) {
  if (target.sizes() == logits.sizes()) {
    const at::Tensor shares = shaped_like(logits, target);
    return shares.ge(0).all().item<bool>() && (shares.sum(dimension) - 1).abs().lt(0.01).all().item<bool>();
  }
  std::vector<std::int64_t> rest = logits.sizes().vec();
  rest.erase(rest.begin() + dimension);
  return same_but_for_ones(rest, target.sizes());
}

/// PyTorch has the classes in the second dimension, and language models have them in the last.
std::int64_t class_dimension(const at::Tensor& logits, const at::Tensor& target,
                             std::optional<std::int64_t> given) {
  if (given && (*given >= logits.dim() || *given < -logits.dim())) {
    throw Error("model.class_dim is ", *given, ", and the model gives ", tensor_text(logits),
                "; choose one of its dimensions");
  }
  std::set<std::int64_t> fitting = {1, logits.dim() - 1};
  if (given) fitting = {at::maybe_wrap_dim(*given, logits.dim())};
  std::erase_if(fitting, [&](std::int64_t dimension) { return !has_classes_in(dimension, logits, target); });
  if (fitting.size() == 1) return *fitting.begin();
  refuse_shapes(
      logits, target,
      fitting.empty()
          ? "cross_entropy needs a class number for each row of logits, or probabilities that sum to 1"
          : "say which dimension has the classes, with --model.class_dim=1 or -1");
}

at::Tensor weights_of_classes(const LossOptions& options, std::int64_t count, const at::Tensor& logits) {
  if (options.class_weights.empty()) return {};
  if (std::ssize(options.class_weights) != count) {
    throw Error("model.class_weights has ", options.class_weights.size(), " numbers, and there are ", count,
                " classes; give one for each, in their order");
  }
  return torch::tensor(options.class_weights, logits.scalar_type());
}

Score score_classes(const at::Tensor& output, const at::Tensor& target, const LossOptions& options,
                    const ToDevice& to_device) {
  if (output.dim() < 2 || (output.dim() == 2 && output.size(1) == 1)) {
    refuse_shapes(output, target, "cross_entropy needs a logit for each class, so use bce_with_logits");
  }
  const std::int64_t dimension = class_dimension(output, target, options.class_dim);
  const std::int64_t count = output.size(dimension);
  const at::Tensor logits = output.movedim(dimension, -1).reshape({-1, count});
  const at::Tensor weights = weights_of_classes(options, count, logits);
  const auto loss_for = [&](const at::Tensor& wanted) {
    return torch::cross_entropy_loss(logits, wanted, weights.defined() ? to_device(weights) : weights,
                                     at::Reduction::Mean, ignored_class, options.label_smoothing);
  };
  if (target.sizes() == output.sizes()) {
    const at::Tensor shares = shaped_like(output, target).movedim(dimension, -1).reshape({-1, count});
    const at::Tensor moved = to_device(shares);
    return {.loss = loss_for(moved),
            .accuracy = logits.argmax(1).eq(moved.argmax(1)).to(at::kFloat).mean(),
            .predictions = logits,
            .targets = shares.argmax(1)};
  }
  const at::Tensor classes = with_type(target, at::kLong, "the target").flatten();
  const at::Tensor counted = classes.ne(ignored_class);
  if (const at::Tensor wrong = counted & (classes.lt(0) | classes.ge(count)); wrong.any().item<bool>()) {
    throw Error("the target has the class ", classes.masked_select(wrong)[0].item<std::int64_t>(),
                ", and the model gives logits for ", count, "; number the classes from 0 to ", count - 1);
  }
  const at::Tensor weight = counted.sum();
  const at::Tensor moved = to_device(classes);
  return {.loss = loss_for(moved),
          .accuracy = logits.argmax(1).eq(moved).sum() / weight,
          .weight = weights.defined() ? weights.index({classes.masked_select(counted)}).sum() : weight,
          .predictions = logits,
          .targets = classes};
}

Score score_binary(const at::Tensor& output, const at::Tensor& target, const LossOptions& options,
                   const ToDevice& to_device) {
  const at::Tensor wanted = shaped_like(output, target);
  if (const at::Tensor wrong = wanted.lt(0) | wanted.gt(1); wrong.any().item<bool>()) {
    throw Error("the target has the value ", wanted.masked_select(wrong)[0].item<double>(),
                "; bce_with_logits needs values from 0 to 1");
  }
  at::Tensor weights = weights_of_classes(options, 2, output);
  if (weights.defined()) weights = to_device(at::lerp(weights[0], weights[1], wanted));
  const double smoothing = options.label_smoothing;
  const at::Tensor moved = to_device(wanted);
  return {.loss = torch::binary_cross_entropy_with_logits(
              output, smoothing > 0 ? (moved * (1 - smoothing)) + (smoothing / 2) : moved, weights),
          .accuracy = output.gt(0).eq(moved.gt(0.5)).to(at::kFloat).mean(),
          .predictions = output.flatten(),
          .targets = wanted.gt(0.5).flatten().to(at::kLong)};
}

}  // namespace

Score score(Loss loss, const at::Tensor& output, const at::Tensor& target, const LossOptions& options,
            const ToDevice& to_device) {
  if (!output.defined())
    throw Error("the model's first output is None; export it so that a tensor comes first");
  // Mixed precision would round the target too.
  const at::Tensor wide =
      with_type(output, c10::promoteTypes(output.scalar_type(), at::kFloat), "the output");
  if (loss == Loss::cross_entropy) return score_classes(wide, target, options, to_device);
  if (loss == Loss::bce_with_logits) return score_binary(wide, target, options, to_device);
  const at::Tensor wanted = shaped_like(wide, target);
  const at::Tensor moved = to_device(wanted);
  if (options.masks_missing) {
    const at::Tensor errors = (wide - moved).masked_fill(moved.isnan(), 0).abs();
    const at::Tensor count = wanted.isnan().logical_not().sum();
    return {.loss = (loss == Loss::mse ? errors.square() : errors).sum() / count.clamp_min(1),
            .weight = count,
            .predictions = wide,
            .targets = wanted};
  }
  if (loss == Loss::mse && wide.is_complex())
    return {.loss = at::view_as_real(wide - moved).square().sum(-1).mean(),
            .predictions = wide,
            .targets = wanted};
  return {.loss = loss == Loss::mse ? torch::mse_loss(wide, moved) : torch::l1_loss(wide, moved),
          .predictions = wide,
          .targets = wanted};
}

at::Tensor with_type(const at::Tensor& tensor, at::ScalarType type, std::string_view name) {
  if (tensor.scalar_type() == type) return tensor;
  const bool drops_imaginary = tensor.is_complex() && !at::isComplexType(type);
  const at::Tensor spoilt = first_spoilt_value(tensor, type);
  if (!drops_imaginary && !spoilt.defined()) return tensor.to(type);
  throw Error(name, " is ", tensor_text(tensor), ", with values that ", c10::getDtypeNames(type).first,
              " cannot hold", spoilt.defined() ? concat(", such as ", spoilt.item()) : "",
              "; check that it is the right array");
}

}  // namespace fulmen::detail
