#include "support/subjects.h"

#include <ATen/CPUGeneratorImpl.h>

#include <fulmen/checkpoint/weights.h>
#include <fulmen/data/stream.h>

namespace fulmen::testing {

TrainerOptions logged(TrainerOptions options) {
  options.enable_model_summary = options.enable_progress_bar = false;
  if (options.accelerator.name() == "auto") options.accelerator = "cpu";
  if (options.devices.count() > 1) options.strategy = Strategy::ddp_spawn;
  return options;
}

TrainerOptions quiet(TrainerOptions options) {
  options.enable_checkpointing = options.logger = false;
  return logged(std::move(options));
}

Example samples(std::int64_t count) {
  const at::Generator generator = at::detail::createCPUGenerator(count);
  const torch::Tensor x = torch::randn({count, 4}, generator);
  return {x, x.matmul(torch::linspace(-1, 1, 12).view({4, 3})).sin()};
}

Loader<Example> loader_of(std::int64_t count, const LoaderOptions& options) {
  return tensor_loader(samples(count), options);
}

torch::Tensor flat_weights(const torch::nn::Module& module) {
  std::vector<torch::Tensor> parts;
  for (const auto& item : state_dict(module)) {
    parts.push_back(item->detach().cpu().flatten().to(torch::kDouble));
  }
  return torch::cat(parts);
}

double distance(const torch::nn::Module& a, const torch::nn::Module& b) {
  return (flat_weights(a) - flat_weights(b)).abs().max().item<double>();
}

Net::Net() {
  const torch::NoGradGuard no_grad;
  const at::Generator generator = at::detail::createCPUGenerator(1);
  for (const torch::Tensor& parameter : parameters()) parameter.normal_(0, 0.5, generator);
}

torch::Tensor Net::forward(const torch::Tensor& x) {
  const torch::Tensor hidden = torch::dropout(fc1(x).tanh(), dropout, is_training());
  return fc2(between ? between(hidden) : hidden);
}

torch::Tensor Net::training_step(const Batch& batch, Context& ctx) {
  if (in_training) in_training(ctx);
  if (step) return step(batch, ctx);
  torch::Tensor value = loss(batch);
  ctx.log("train_loss", value, {.on_epoch = true, .on_step = true});
  return value;
}

void Net::validation_step(const Batch& batch, Context& ctx) {
  if (in_evaluation) in_evaluation(ctx);
  ctx.log("val_loss", loss(batch));
}

void Net::test_step(const Batch& batch, Context& ctx) {
  if (in_evaluation) in_evaluation(ctx);
  ctx.log("test_loss", loss(batch));
}

void Net::predict_step(const Batch& batch, Context& ctx) {
  ctx.collect("y", forward(batch.data));
}

Optimizers Net::configure_optimizers(Context& ctx) {
  if (optimizers) return optimizers(ctx);
  return torch::optim::SGD(parameters(), torch::optim::SGDOptions(0.05).momentum(0.9));
}

torch::Tensor Adder::training_step(const torch::Tensor& x, Context& ctx) {
  ctx.log("x", x.mean(), {.on_epoch = true, .on_step = false});
  return step ? step(x, ctx) : loss(x);
}

void Adder::validation_step(const torch::Tensor& /*x*/, Context& ctx) {
  ctx.log("score", score ? score(ctx) : (value() - 4) * (value() - 4));
}

Optimizers Adder::configure_optimizers(Context& ctx) {
  if (optimizers) return optimizers(ctx);
  return torch::optim::SGD(parameters(), 1);
}

Loader<torch::Tensor> numbers(const std::vector<double>& x, const LoaderOptions& options) {
  return tensor_loader(torch::tensor(x), options);
}

Loader<torch::Tensor> ones(std::int64_t count, const LoaderOptions& options) {
  return tensor_loader(torch::ones({count}), options);
}

Loader<torch::Tensor> stream_of_ones(std::int64_t count) {
  return stream_loader([count](StreamPosition& at) {
    return at.batch_idx < count ? std::optional(torch::ones({1})) : std::nullopt;
  });
}

std::shared_ptr<torch::optim::Optimizer> optimizer_named(const std::string& name,
                                                         const std::vector<torch::Tensor>& parameters,
                                                         double lr) {
  namespace optim = torch::optim;
  if (name == "SGD") return std::make_shared<optim::SGD>(parameters, optim::SGDOptions(lr).momentum(0.9));
  if (name == "Adam") return std::make_shared<optim::Adam>(parameters, optim::AdamOptions(lr).amsgrad(true));
  if (name == "AdamW") return std::make_shared<optim::AdamW>(parameters, lr);
  if (name == "RMSprop") {
    return std::make_shared<optim::RMSprop>(parameters,
                                            optim::RMSpropOptions(lr).momentum(0.5).centered(true));
  }
  if (name == "Adagrad") {
    return std::make_shared<optim::Adagrad>(parameters, optim::AdagradOptions(lr).lr_decay(0.1).eps(1e-6));
  }
  require(name == "LBFGS", "there is an optimizer called " + name);
  return std::make_shared<optim::LBFGS>(parameters,
                                        optim::LBFGSOptions(lr).max_iter(2).max_eval(3).history_size(3));
}

void require(bool holds, const std::string& what) {
  if (!holds) throw Error("untrue: ", what);
}

void require_agreement(Context& ctx, const Value& value) {
  const std::vector<Value> all = ctx.all_gather(value);
  for (const Value& theirs : all) {
    require(theirs == all.front(), detail::concat(theirs, " equals rank 0's ", all.front()));
  }
}

std::string error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace fulmen::testing
