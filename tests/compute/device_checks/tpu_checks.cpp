#include <iostream>

#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/core/messages.h>
#include <fulmen/core/seed.h>
#include <fulmen/data/stream.h>
#include <fulmen/optim/schedulers.h>

#include "compute/device_checks/checks.h"

namespace fulmen::testing {
namespace {

constexpr int counted_steps = 50;

/// From the step `settled` on, each step is that many `programs`, and compiles nothing.
struct Steady {
  std::string fit;
  std::optional<int> programs = 1;
  int settled = 2;
};

/// Holds a fit to what TorchTPU counts for each step, from its start to the start of the next.
struct StepCounts : Callback {
  explicit StepCounts(Steady steady) : wanted(std::move(steady)) {}

  void on_train_batch_start(Context& ctx) override {
    const Metrics now = ctx.accelerator().device_stats(ctx.device());
    if (!before.empty()) {
      programs.push_back(static_cast<int>(now.at("programs") - before.at("programs")));
      compiles.push_back(static_cast<int>(now.at("compiles") - before.at("compiles")));
    }
    before = now;
  }

  void on_train_end(Context& /*ctx*/) override {
    std::cerr << detail::concat(wanted.fit, ": ", std::reduce(programs.begin(), programs.end()),
                                " programs and ", std::reduce(compiles.begin(), compiles.end()),
                                " compiles in ", programs.size(), " steps\n");
    const auto all_are = [&](const std::vector<int>& counts, int each) {
      return std::count(counts.begin() + wanted.settled, counts.end(), each) ==
             counted_steps - wanted.settled;
    };
    require(!wanted.programs || all_are(programs, *wanted.programs),
            "the steps' programs are " + c10::Join(" ", programs));
    require(all_are(compiles, 0), "the steps' compiles are " + c10::Join(" ", compiles));
  }

  Steady wanted;
  Metrics before;
  std::vector<int> programs;
  std::vector<int> compiles;
};

/// All that changes from step to step: the rate, the loss's weight, logged values, and five layers of
/// dropout.
void vary_widely(Net& model) {
  model.between = [](torch::Tensor x) {
    for (int layer = 0; layer < 5; ++layer) x = torch::dropout(x, 0.1, /*train=*/true);
    return x;
  };
  model.optimizers = [&model](Context&) -> Optimizers {
    return {torch::optim::AdamW(model.parameters(), 0.01),
            ExponentialLR({.gamma = 0.98}),
            {.interval = Interval::step}};
  };
  model.step = [&model](const Example& batch, Context& ctx) {
    torch::Tensor loss = model.loss(batch);
    ctx.set_loss_weight(batch.target.gt(0).sum() + 1);
    ctx.log("loss", loss, {.on_epoch = true, .prog_bar = true});
    ctx.log("most", loss, {.on_epoch = true, .reduce_fx = Reduce::max});
    ctx.log("step", static_cast<double>(ctx.global_step()));
    return loss;
  };
}

/// With a logger that reads the values every few steps.
void require_steady(const std::string& name, TrainerOptions options, const Shape& shape, const Steady& steady,
                    const std::function<void(Trainer&)>& equip = {}) {
  Net model;
  shape(model);
  options.log_every_n_steps = 7;
  options.max_steps = counted_steps + 1;
  Trainer trainer(on(rig_for(name), options));
  trainer.add(std::make_shared<StepCounts>(steady));
  if (equip) equip(trainer);
  trainer.fit(model, loader_of(1'000));
}

void check_programs(const std::string& name) {
  require_steady(name, {}, use<torch::optim::AdamW>, {.fit = "a plain fit"});
  require_steady(name, {.gradient_clip_val = 0.5}, vary_widely, {.fit = "a varied fit"});
  require_steady(name, {.precision = Precision::bf16_mixed}, vary_widely, {.fit = "a fit in bf16_mixed"});
  // Each epoch's checkpoint takes programs of its own.
  require_steady(name, {.limit_train_batches = batches(10)}, vary_widely,
                 {.fit = "a fit of short epochs", .programs = std::nullopt, .settled = 10});
  require_steady(name, {}, log_widely, {.fit = "a fit with an average", .programs = 2, .settled = 3},
                 [](Trainer& trainer) { trainer.add<EMAWeightAveraging>(); });
}

void check_programs_of_two_chips(const std::string& name) {
  const auto log_nothing = [](Net& model) {
    model.step = [&model](const Example& batch, Context&) { return model.loss(batch); };
  };
  // Both passes, the sum of the gradients, and the optimizer.
  require_steady(name, {.devices = 2}, log_nothing, {.fit = "two chips", .programs = 3});
  // Then the logged means are packed and reduced, so are the maxima, and all are unpacked.
  require_steady(name, {.devices = 2, .gradient_clip_val = 0.5}, vary_widely,
                 {.fit = "two chips, varied", .programs = 8});
}

void check_mlp(const std::string& name) {
  for (const int chips : {2, 1}) {  // Ranks can be forked only while the TPU is unused.
    std::array<Net, 2> models;
    for (const int i : {0, 1}) {
      const int ranks = i == 0 ? chips : 1;
      seed_cpu(0);
      use<torch::optim::AdamW>(models.at(i));
      Trainer(on(i == 0 ? rig_for(name) : "cpu", {.devices = ranks, .max_steps = counted_steps}))
          .fit(models.at(i), loader_of(400, {.batch_size = 8 / ranks}));
    }
    std::cerr << "on " << chips << ", the weights differ by " << distance(models[0], models[1]) << '\n';
    require(distance(models[0], models[1]) < 1e-5, "the weights are the CPU's");
  }
}

/// On some TPUs, two chips cannot work together, but all of a machine's can.
void check_all_chips(const std::string& name) {
  const int chips = rig_for(name).resolve()->auto_device_count();
  require_match(rig_for(name), chips, {.gradient_clip_val = 0.5, .max_steps = 7, .shard = Shard::optimizer},
                log_widely);
}

void check_changing_shapes(const std::string& name) {
  std::vector<std::string> warnings;
  set_message_sink([&](MessageLevel level, std::string_view text) {
    if (level == MessageLevel::warning) warnings.emplace_back(text);
  });
  const auto fit = [&](int sizes) {
    Adder model;
    const auto batches = [sizes](const StreamPosition& at) {
      return std::optional(torch::ones({1 + (at.batch_idx % sizes)}));
    };
    Trainer(on(rig_for(name), {.max_steps = 70})).fit(model, stream_loader(batches));
  };
  fit(4);
  require(warnings.empty(), "a few shapes are fine");
  fit(70);
  require(warnings.size() == 1 && warnings.front().find("pad the batches") != std::string::npos,
          "a new shape in each step is told of once");
  set_message_sink(nullptr);
}

/// Whatever the step does to its batch, a number that it reads is the device's.
void check_reads(const std::string& name) {
  using Read = std::function<torch::Tensor(torch::Tensor)>;
  const std::vector<Read> reads = {
      [](const torch::Tensor& y) { return y.slice(1, 1).contiguous().view({-1}).gt(0).sum(); },
      [](const torch::Tensor& y) { return (y.gt(0) & y.lt(1)).to(torch::kFloat).mean(); },
      [](const torch::Tensor& y) { return torch::pad(y, {0, 1}, "constant", 7).max(); },
      [](const torch::Tensor& y) { return torch::rand_like(y).sum(); },
      [](const torch::Tensor& y) { return y.add_(1).sum(); },
      [](const torch::Tensor& y) { return (y[0].fill_(5), y.sum()); },
      [](const torch::Tensor& y) { return (y.variable_data().zero_(), y.sum()); },
      [](const torch::Tensor& y) { return (y.set_data(torch::randn_like(y)), y.sum()); },
      [](const torch::Tensor& y) {
        const torch::Tensor mean = y[0].clone();
        torch::batch_norm(y, {}, {}, mean, y[1].abs(), /*training=*/true, 0.5, 1e-5, false);
        return mean.sum();
      },
      [](const torch::Tensor& y) {
        const torch::Tensor earlier = y.sum();
        return (y.mul_(2), earlier);
      },
      [](torch::Tensor y) {
        for (int turn = 0; turn < 100; ++turn) y = torch::maximum(y, y * 0.5);
        return y.sum();
      }};
  Net model;
  model.step = [&](const Example& batch, Context& ctx) {
    const torch::Tensor number = reads.at(ctx.global_step() % reads.size())(batch.target);
    const auto read = number.item<double>();
    require(std::abs(read - number.cpu().item<double>()) < 1e-5,
            detail::concat("read ", ctx.global_step(), " gives ", read));
    return model.loss(batch);
  };
  Trainer trainer(on(rig_for(name), {.max_steps = 3 * std::ssize(reads)}));
  trainer.add<LambdaCallback>({.on_train_batch_start = [&](Context& ctx) {
    const torch::Tensor& target = ctx.batch<Example>().target;
    if (ctx.global_step() / std::ssize(reads) == 1) target.neg_();
    if (ctx.global_step() / std::ssize(reads) == 2) target.variable_data().add_(3);
  }});
  trainer.fit(model, loader_of(200));
}

/// XLA would take the nearest index that is valid.
void check_indices(const std::string& name) {
  using Use = std::function<torch::Tensor(const torch::Tensor& table, const torch::Tensor& ids)>;
  const std::vector<Use> uses = {
      [](const auto& table, const auto& ids) { return torch::embedding(table, ids); },
      [](const auto& table, const auto& ids) { return torch::cross_entropy_loss(table, ids); },
      [](const auto& table, const auto& ids) { return torch::nll_loss_nd(table, ids); },
      [](const auto& table, const auto& ids) { return table.index({ids}); },
      [](const auto& table, const auto& ids) { return table.index_select(1, ids); },
      [](const auto& table, const auto& ids) { return table.gather(1, ids.unsqueeze(1)); },
      [](const auto& table, const auto& ids) { return table * torch::one_hot(ids, 4); }};
  const auto fit = [&](const Use& use, int id, bool is_computed) {
    Net model;
    model.step = [&](const Example& batch, Context&) {
      const torch::Tensor loss = model.loss(batch);
      const torch::Tensor base = is_computed ? loss.lt(0).expand({4}) : batch.target.select(1, 0).gt(1e9);
      return use(loss.expand({4, 4}), base.to(torch::kLong) + id).sum();
    };
    Trainer(on(rig_for(name), {.max_steps = 2})).fit(model, loader_of(8, {.batch_size = 4}));
  };
  for (const Use& use : uses) {
    fit(use, 3, false);
    require_error("is given the index 4, which is not between", [&] { fit(use, 4, false); });
  }
  fit(uses[3], -4, false);
  for (const Use& use : uses | std::views::take(3)) {
    fit(use, 3, true);
    for (const int id : {-1, 4}) require_error("nan", [&] { fit(use, id, true); });
  }
}

/// TorchTPU is loaded by the fit, long after the program has begun.
void check_late_start(const std::string& name) {
  std::array<Net, 3> models;
  Trainer(on("cpu", {})).fit(models[0], loader_of(8));  // LibTorch now has its threads for backward passes.
  for (Net& model : models | std::views::drop(1)) {
    seed_everything(3);
    model.dropout = 0.3;
    Trainer(on(rig_for(name), {})).fit(model, loader_of(8));
  }
  require(distance(models[1], models[2]) == 0, "a seed counts that was set before the TPU was there");
  require(std::getenv("RANK") == nullptr, "TorchTPU's variables do not pass for a launcher's");
  for (const Precision precision : {Precision::fp64, Precision::fp16_mixed}) {
    require_error("Trainer: precision is fp",
                  [&] { Trainer(on(rig_for(name), {.precision = precision})).fit(models[0], loader_of(8)); });
  }
}

void check_choice_of_chips(const std::string& name) {
  require(AcceleratorChoice().resolve()->auto_device_count() == 4, "auto finds the four chips");
  Net model;
  const auto fit = [&](Devices devices) {
    const Strategy strategy = devices.indices().empty() ? Strategy::ddp_spawn : Strategy::ddp;
    Trainer(on(rig_for(name), {.devices = std::move(devices), .max_steps = 1, .strategy = strategy}))
        .fit(model, loader_of(16));
  };
  // The pretend slice has n + 1 MB in use on chip n.
  std::vector<int> chips = {0, 1, 2, 3};
  model.in_training = [&](Context& ctx) {
    const double used = ctx.accelerator().device_stats(ctx.device()).at("allocated_mb");
    require(std::round(used) == chips.at(ctx.rank()) + 1,
            detail::concat("this rank's chip has ", used, " MB in use"));
  };
  fit(Devices::all());
  require_error("3 chips of a TPU v4 cannot work together; set devices to one of 1, 2, 4", [&] { fit(3); });
  for (const char* list : {"1,1", "3,4"}) {
    setenv("TPU_VISIBLE_DEVICES", list, 1);
    require_error("different chips from 0 to 3", [&] { fit(2); });
  }
  setenv("TPU_VISIBLE_DEVICES", "2,3", 1);
  chips = {2, 3};
  fit(Devices::all());
  require_error("but only 2 can be seen", [&] { fit(4); });  // Rank 2 or rank 3 says so first.
  chips = {3};
  fit({1});
  require(std::getenv("TPU_VISIBLE_DEVICES") == std::string("2,3"), "the user's list of chips stays");
  require_error("holds TPU chip 3 until it ends", [&] { fit({0}); });
  require_error("has used the TPU on its own", [&] { fit(2); });
}

}  // namespace

Checks tpu_checks() {
  return {{"all_chips", check_all_chips},
          {"changing_shapes", check_changing_shapes},
          {"choice_of_chips", check_choice_of_chips},
          {"indices", check_indices},
          {"late_start", check_late_start},
          {"mlp", check_mlp},
          {"programs", check_programs},
          {"programs_of_two_chips", check_programs_of_two_chips},
          {"reads", check_reads}};
}

}  // namespace fulmen::testing
