#include "combinations/model.h"

#include <fulmen/exported/exported_module.h>
#include <fulmen/trainer/recompute.h>

#include "combinations/optimizers.h"
#include "support/support.h"

namespace fulmen::testing {
namespace {

std::vector<Tokens> parts_of(const Tokens& batch) {
  return {batch};
}

std::vector<Tokens> parts_of(const TwoParts& batch) {
  return {std::get<0>(batch), std::get<1>(batch)};
}

/// Takes each row of 8 numbers for an image of two channels.
torch::Tensor as_images(const torch::Tensor& rows, const torch::Tensor& stencil) {
  const std::int64_t count = rows.size(0);
  const torch::Tensor images = rows.view({count, 2, 2, 2}).permute({0, 3, 1, 2});
  const torch::Tensor mixed = torch::conv2d(images, stencil, {}, /*stride=*/1, /*padding=*/1);
  const torch::Tensor pixels = torch::silu(torch::group_norm(mixed, 1, {}, {}, /*eps=*/0.1))
                                   .permute({0, 2, 3, 1})
                                   .reshape({count, 1, 4, 2});
  const torch::Tensor attended =
      torch::scaled_dot_product_attention(pixels, pixels, pixels).reshape({count, 8});
  return torch::layer_norm(attended, {8}, {}, {}, /*eps=*/0.1).to(rows.scalar_type());
}

}  // namespace

template <class Batch>
DrawnModel<Batch>::DrawnModel(const Choices& choices) : choices_(choices) {
  const ModelChoices& model = choices.model;
  this->automatic_optimization = !model.manual;
  this->register_state("history", history);
  this->register_state("final_outside", final_outside);
  head_->bias.detach().zero_();  // Only the optimizer changes it, so it shows that something was trained.
  if (model.batch_norm) norm_ = this->register_module("norm", torch::nn::BatchNorm1d(2));
  if (model.exported) {
    const ExportedOptions options{.derive_evaluation = true,
                                  .recompute = std::vector<std::string>(model.recompute ? 1 : 0, "*")};
    exported_ = this->register_module("exported", load_exported(data_file("exported/block.pt2"), options));
    exported_->named_children()["norm"]->train(model.batch_norm);
    exported_->named_children()["drop"]->train(model.dropout);
  }
  if (model.complex_weights)
    filter_ = this->register_parameter("filter", torch::randn({5}, torch::kComplexFloat));
  if (model.images) stencil_ = this->register_parameter("stencil", torch::randn({2, 2, 3, 3}) / 4);
  if (model.tied_weights) decoder_ = this->register_parameter("decoder", backbone_->weight);
  if (model.outside_tensor) {
    const auto type = choices.precision == "fp64"        ? torch::kDouble
                      : choices.precision == "bf16_true" ? torch::kBFloat16
                                                         : torch::kFloat;
    outside_ = torch::zeros({3}, type).requires_grad_();
  }
}

template <class Batch>
torch::Tensor DrawnModel<Batch>::forward(const torch::Tensor& x) {
  const auto encode = [this](const torch::Tensor& input) {
    torch::Tensor hidden = backbone_(input).tanh();
    // Four values for each channel, as batch norm refuses a single one.
    if (norm_) hidden = norm_(hidden.view({input.size(0), 2, 4})).flatten(1);
    return torch::dropout(hidden, choices_.model.dropout ? 0.2 : 0, this->is_training());
  };
  torch::Tensor hidden = choices_.model.recompute ? recompute(encode, x) : encode(x);
  if (exported_) hidden = hidden + exported_->forward(x);
  if (stencil_.defined()) hidden = hidden + as_images(hidden, stencil_);
  if (filter_.defined()) {
    const torch::Tensor padded = torch::constant_pad_nd(hidden, {0, 0, 1, 0});  // MKL takes no empty batch.
    const torch::Tensor modes = torch::fft::rfft(padded.to(c10::toRealValueType(filter_.scalar_type())));
    hidden = torch::fft::irfft(modes * filter_, 8).slice(0, 1).to(hidden.scalar_type());
  }
  torch::Tensor guess = head_(hidden);
  if (decoder_.defined()) guess = guess + hidden.matmul(decoder_).slice(1, 1);
  return outside_.defined() ? guess + outside_ : guess;
}

/// The sum of each part's mean, or else one mean over all tokens, which is NaN if there is none.
template <class Batch>
torch::Tensor DrawnModel<Batch>::loss_of(const std::vector<Tokens>& parts, Context& ctx) {
  torch::Tensor sum = torch::zeros({});
  double tokens = 0;
  for (const Tokens& part : parts) {
    // Small enough for float16 at the scaler's first factor.
    const torch::Tensor errors = 0.05 * (forward(part.x) - part.y).square();
    sum = sum + (choices_.model.loss_weights ? (errors * part.mask).sum() : errors.mean());
    tokens += part.mask.sum().item<double>();
  }
  if (!choices_.model.loss_weights) return sum;
  ctx.set_loss_weight(tokens);
  return sum / tokens;
}

template <class Batch>
torch::Tensor DrawnModel<Batch>::training_loss(const Batch& batch, Context& ctx) {
  const torch::Tensor loss = loss_of(parts_of(batch), ctx);
  ctx.log("train_loss", loss, {.on_epoch = true, .on_step = true});
  return loss * (choices_.model.overflow && ctx.global_step() == 1 ? 1e4 : 1);
}

template <class Batch>
torch::Tensor DrawnModel<Batch>::training_step(const Batch& batch, Context& ctx) {
  if (this->automatic_optimization) return training_loss(batch, ctx);
  optimize(batch, ctx);
  return {};
}

/// A group that an epoch leaves open goes on in the next.
template <class Batch>
void DrawnModel<Batch>::optimize(const Batch& batch, Context& ctx) {
  torch::optim::Optimizer& optimizer = ctx.optimizers()[0];
  const bool steps = (ctx.batch_idx() + 1) % choices_.accumulate == 0;
  const auto backward = [&] {
    torch::Tensor loss = training_loss(batch, ctx);
    ctx.backward(loss, {.sync = steps});
    if (steps && !choices_.optimizer.clipping.empty()) {
      ctx.clip_gradients(optimizer, clip_limit, clip_algorithm(choices_.optimizer));
    }
    return loss;
  };
  if (choices_.optimizer.kind == "LBFGS") {
    ctx.step(optimizer, [&] {
      optimizer.zero_grad();
      return backward();
    });
  } else {
    backward();
    if (!steps) return;
    ctx.step(optimizer);
    optimizer.zero_grad();
  }
  step_scheduler("step", ctx);
}

template <class Batch>
void DrawnModel<Batch>::step_scheduler(const std::string& interval, const Context& ctx) const {
  const OptimizerChoices& chosen = choices_.optimizer;
  if (chosen.scheduler.empty() || chosen.interval != interval) return;
  if (chosen.scheduler == "plateau" && !ctx.callback_metrics().contains(chosen.monitor)) return;
  ctx.optimizers().scheduler().step(ctx.callback_metrics());
}

template <class Batch>
void DrawnModel<Batch>::validation_step(const Tokens& batch, Context& ctx) {
  ctx.log("val_loss", loss_of({batch}, ctx));
  const torch::Tensor guess = forward(batch.x);
  ctx.log("val_rmse", root_mean_squared_error(guess, batch.y));
  ctx.collect("guess", guess);
}

template <class Batch>
Optimizers DrawnModel<Batch>::configure_optimizers(Context& ctx) {
  std::vector<torch::Tensor> trained = this->parameters();
  if (outside_.defined()) trained.push_back(outside_);
  return {make_optimizer(choices_, trained, ctx)};
}

template <class Batch>
void DrawnModel<Batch>::record(const std::vector<std::string>& names, const Context& ctx) {
  Metrics& row = history.emplace_back();
  for (const std::string& name : names) row[name] = ctx.callback_metrics().at(name);
}

template <class Batch>
void DrawnModel<Batch>::on_validation_epoch_end(Context& ctx) {
  if (!ctx.sanity_checking()) record({"val_loss", "val_rmse"}, ctx);
}

template <class Batch>
void DrawnModel<Batch>::on_train_epoch_end(Context& ctx) {
  record({"train_loss_epoch"}, ctx);
  if (!this->automatic_optimization) step_scheduler("epoch", ctx);
}

template <class Batch>
void DrawnModel<Batch>::on_fit_end(Context& ctx) {
  if (outside_.defined()) final_outside = outside_.detach().clone();
  // Not the buffers, which the ranks share only after a step.
  require_agreement(ctx, Value::List{to_value(this->parameters()), final_outside, to_value(history)});
}

template class DrawnModel<Tokens>;
template class DrawnModel<TwoParts>;

}  // namespace fulmen::testing
