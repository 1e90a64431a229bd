#include <fulmen/callbacks/early_stopping.h>
#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/callbacks/pruning.h>
#include <fulmen/checkpoint/weights.h>

#include "reference/replay.h"

namespace fulmen::testing {
namespace {

namespace optim = torch::optim;

std::shared_ptr<optim::Optimizer> make_optimizer(const Json& spec,
                                                 const std::vector<torch::Tensor>& parameters) {
  const Json& args = spec["args"];
  const double lr = args["lr"];
  const double decay = args.value("weight_decay", 0.0);
  if (spec["type"] == "AdamW") {
    return std::make_shared<optim::AdamW>(parameters, optim::AdamWOptions(lr).weight_decay(decay));
  }
  if (spec["type"] == "Adam") {
    return std::make_shared<optim::Adam>(parameters, optim::AdamOptions(lr).weight_decay(decay).betas(
                                                         args.value("betas", std::tuple(0.9, 0.999))));
  }
  return std::make_shared<optim::SGD>(parameters, optim::SGDOptions(lr)
                                                      .momentum(args.value("momentum", 0.0))
                                                      .nesterov(args.value("nesterov", false))
                                                      .weight_decay(decay));
}

std::shared_ptr<Scheduler> make_scheduler(const Json& spec) {
  const Json& args = spec["args"];
  const auto make = []<class T>(T scheduler) -> std::shared_ptr<Scheduler> {
    return std::make_shared<T>(std::move(scheduler));
  };
  const auto count = [&](const char* key) { return args[key].get<int>(); };
  if (spec["type"] == "StepLR") {
    return make(StepLR({.gamma = args["gamma"], .step_size = count("step_size")}));
  }
  if (spec["type"] == "ExponentialLR") return make(ExponentialLR({.gamma = args["gamma"]}));
  if (spec["type"] == "LinearLR") {
    return make(LinearLR({.start_factor = args["start_factor"], .total_iters = count("total_iters")}));
  }
  if (spec["type"] == "CosineAnnealingLR") {
    return make(CosineAnnealingLR({.eta_min = args["eta_min"], .t_max = count("T_max")}));
  }
  if (spec["type"] == "OneCycleLR") {
    return make(OneCycleLR({.max_lr = args["max_lr"], .total_steps = count("total_steps")}));
  }
  return make(ReduceLROnPlateau({.factor = args["factor"],
                                 .monitor = monitor_in(spec),
                                 .patience = count("patience"),
                                 .threshold = args["threshold"]}));
}

struct Historian : Mlp {
  explicit Historian(const Json& one) : Mlp("training") {
    optimizers = [this, one](Context&) -> Optimizers {
      auto optimizer = make_optimizer(one["optimizer"], parameters());
      const Json& schedule = one["scheduler"];
      if (schedule.is_null()) return optimizer;
      return {optimizer,
              make_scheduler(schedule),
              {.frequency = schedule.value("frequency", 1),
               .interval = schedule.value("interval", "") == "step" ? Interval::step : Interval::epoch}};
    };
  }

  void on_before_optimizer_step(Context& ctx) override {
    const auto& options = ctx.optimizers()[0].param_groups()[0].options();
    history["step_lr"].push_back(options.get_lr());
    if (const auto* sgd = dynamic_cast<const optim::SGDOptions*>(&options)) {
      history["step_momentum"].push_back(sgd->momentum());
    }
    if (const auto* adam = dynamic_cast<const optim::AdamOptions*>(&options)) {
      history["step_momentum"].push_back(std::get<0>(adam->betas()));
    }
    double squares = 0;
    for (const torch::Tensor& parameter : parameters()) {
      squares += parameter.grad().square().sum().item<double>();
    }
    history["step_grad_norm"].push_back(std::sqrt(squares));
  }
  void on_train_batch_end(Context& ctx) override {
    history["batch_loss"].push_back(ctx.loss().item<double>());
  }
  void on_train_epoch_end(Context& ctx) override {
    history["epoch_train_loss"].push_back(ctx.callback_metrics().at("train_loss_epoch"));
    history["epoch_val_loss"].push_back(ctx.callback_metrics().at("val_loss"));
  }

  std::map<std::string, std::vector<double>> history;
};

void replay_training(const Json& one, bool fused) {
  SCOPED_TRACE(one["name"].dump());
  Historian model(one);
  TrainerOptions options = trainer_options(one["trainer"]);
  options.fused_optimizers = fused;
  Trainer trainer(options);
  const auto& logger = trainer.add<Rows>();
  if (one.contains("checkpoint")) trainer.add<ModelCheckpoint>(checkpoint_options(one["checkpoint"]));
  if (one.contains("early_stopping")) {
    trainer.add<EarlyStopping>(early_stopping_options(one["early_stopping"]));
  }
  const fs::path from =
      one.contains("resume_from") ? data_file("reference/" + one["resume_from"].get<std::string>()) : "";
  const FitResult fit = trainer.fit(model, model.loader(12), model.loader(24), {.ckpt_path = from});

  Json expected = one["expected"];
  if (const Json corrected = recorded("corrected"); corrected.contains(one["name"])) {
    expected.update(corrected[one["name"].get<std::string>()]);
    for (const auto& item : read_state_dict(data_file("reference/corrected.safetensors"))) {
      model.tensors[item.key()] = item.value();
    }
  }
  EXPECT_EQ(expected["global_step"], fit.global_step);
  EXPECT_EQ(expected["current_epoch"], fit.current_epoch);
  for (const auto& [name, values] : model.history) {
    ASSERT_EQ(values.size(), expected[name].size()) << name;
    for (std::size_t i = 0; i < values.size(); ++i) {
      ASSERT_NEAR(values[i], number(expected[name][i]), 1e-5) << name << ' ' << i;
    }
  }
  model.expect_final(one["name"]);
  if (!expected.contains("logger_rows")) return;
  ASSERT_EQ(logger.rows.size(), expected["logger_rows"].size());
  for (std::size_t i = 0; const auto& [step, metrics] : logger.rows) {
    const Json& row = expected["logger_rows"][i++];
    EXPECT_EQ(row["step"], step);
    EXPECT_EQ(metrics.size() + 1, row.size());
    for (const auto& [name, value] : metrics) EXPECT_NEAR(value, number(row.at(name)), 1e-5);
  }
}

TEST_F(Reference, Training) {
  for (const Json& one : recorded_cases("training", 19)) {
    replay_training(one, true);
    replay_training(one, false);
  }
}

TEST_F(Reference, ResumingLightningsCheckpoint) {
  for (const Json& one : recorded_cases("training", 2, "resume")) replay_training(one, true);
}

void expect_mirrored(const Value& value, const Json& outline, const StateDict& tensors,
                     std::map<int, const void*>& storages) {
  if (value.is<at::Tensor>()) {
    const torch::Tensor& tensor = value.as_tensor();
    EXPECT_EQ(value, Value(tensors[outline["tensor"].get<std::string>()]));
    EXPECT_EQ(Json(tensor.strides().vec()), outline["stride"]);
    EXPECT_EQ(outline["offset"], tensor.storage_offset());
    EXPECT_EQ(storages.try_emplace(outline["storage"].get<int>(), tensor.storage().data()).first->second,
              tensor.storage().data());
  } else if (outline.is_object()) {
    ASSERT_EQ(value.as_dict().size(), outline.size());
    for (const auto& [key, item] : value.as_dict()) {
      expect_mirrored(item,
                      outline.at(key.is<std::string>() ? key.as_string() : std::to_string(key.as_int())),
                      tensors, storages);
    }
  } else if (outline.is_array()) {
    ASSERT_EQ(value.as_list().size(), outline.size());
    for (std::size_t i = 0; i < outline.size(); ++i) {
      expect_mirrored(value.as_list()[i], outline[i], tensors, storages);
    }
  } else if (outline.is_number()) {
    EXPECT_EQ(value.as_double(), number(outline));
  } else {
    EXPECT_EQ(value, outline.is_null() ? Value()
                                       : (outline.is_boolean() ? Value(outline.get<bool>())
                                                               : Value(outline.get<std::string>())));
  }
}

TEST_F(Reference, FilesThatPythonSaved) {
  const Json files = recorded_cases("saved_files", 2, "files");
  const StateDict tensors = read_state_dict(data_file("reference/saved_files.safetensors"));
  for (const auto& [name, outline] : files.items()) {
    std::map<int, const void*> storages;
    expect_mirrored(read_checkpoint(data_file("reference/" + name)), outline, tensors, storages);
    EXPECT_GT(storages.size(), 5);
  }
}

TEST_F(Reference, PruningMasks) {
  for (const Json& one : recorded_cases("pruning", 10)) {
    SCOPED_TRACE(one["name"].dump());
    const Json& given = one["pruning"];
    Mlp model("pruning");
    model.optimizers = [&](Context&) { return optim::SGD(model.parameters(), number(one["lr"])); };
    const int rounds = one["rounds"];
    Trainer trainer(quiet({.max_epochs = rounds + 1}));
    const auto& pruning = trainer.add<ModelPruning>(
        {.amount = given["amount"].is_number_float() ? PruneAmount(number(given["amount"]))
                                                     : PruneAmount(given["amount"].get<int>()),
         .apply_pruning = [rounds](std::int64_t epoch) { return epoch < rounds; },
         .parameter_names = given.value("parameter_names", ModelPruningOptions().parameter_names),
         .pruning_dim = count_in(given, "pruning_dim"),
         .pruning_fn =
             given["pruning_fn"] == "ln_structured" ? PruningFn::ln_structured : PruningFn::l1_unstructured,
         .pruning_norm = optional_in<double>(given, "pruning_norm"),
         .use_global_unstructured = given["use_global_unstructured"],
         .use_lottery_ticket_hypothesis = given["use_lottery_ticket_hypothesis"]});
    trainer.add<LambdaCallback>({.on_scores_recorded = [&](Context& ctx) {
      if (ctx.current_epoch() == rounds) return;
      EXPECT_EQ(pruning.masks().size(), one["expected"]["zeros_after_round"][0].size());
      for (const auto& [name, mask] : pruning.masks()) {
        const std::string key =
            detail::concat("mask/", one["name"].get<std::string>(), '/', ctx.current_epoch() + 1, '/', name);
        EXPECT_TRUE(mask.equal(model.tensors[key].to(torch::kBool))) << key;
      }
    }});
    int checks = 0;
    trainer.add<LambdaCallback>({.on_train_batch_start = [&](Context& ctx) {
      if (ctx.current_epoch() < rounds || ctx.batch_idx() > 0) return;
      model.expect_final(one["name"]);  // Lightning rewinds at once, and Fulmen when training goes on.
      ++checks;
    }});
    trainer.fit(model, model.loader(12));
    EXPECT_EQ(checks, 1);
  }
}

TEST_F(Reference, PruningTiming) {
  for (const Json& one : recorded_cases("pruning", 8, "timing")) {
    Mlp model("pruning");
    Trainer trainer(trainer_options(one["trainer"]));
    const auto& pruning = trainer.add<ModelPruning>(
        {.amount = 0.1, .prune_on_train_epoch_end = one["prune_on_train_epoch_end"]});
    Json fired = Json::array();
    double sparsity = 0;
    // The rounds come at Lightning's steps, but after the checkpoints.
    const char* hook = one["prune_on_train_epoch_end"] ? "on_train_epoch_end" : "on_validation_epoch_end";
    trainer.add<LambdaCallback>({.on_scores_recorded = [&](Context& ctx) {
      if (std::exchange(sparsity, pruning.sparsity()) != pruning.sparsity())
        fired.push_back({hook, ctx.current_epoch(), ctx.global_step()});
    }});
    if (one["entry"] == "fit") trainer.fit(model, model.loader(12), model.loader(24));
    if (one["entry"] == "validate") trainer.validate(model, model.loader(24));
    EXPECT_EQ(fired, one["entry"] == "fit" ? one["fired"] : Json::array()) << one;  // Only fit prunes.
  }
}

}  // namespace
}  // namespace fulmen::testing
