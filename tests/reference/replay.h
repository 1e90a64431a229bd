#pragma once

#include <cmath>
#include <fstream>

#include <nlohmann/json.hpp>

#include <fulmen/callbacks/early_stopping.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/checkpoint/weights.h>

#include "support/support.h"

// Turns the recorded cases that tests/fixtures/README.md describes into options.
namespace fulmen::testing {

using Json = nlohmann::json;

inline Json recorded(const std::string& name) {
  return Json::parse(std::ifstream(data_file("reference/" + name + ".json")));
}

/// The cases under `key`. There must be `count`, as a loop over none would pass.
inline Json recorded_cases(const std::string& name, std::size_t count, const char* key = "cases") {
  Json cases = recorded(name).at(key);
  EXPECT_EQ(cases.size(), count) << key << " in " << name << ".json";
  return cases;
}

inline double number(const Json& value) {
  return value.is_string() ? std::stod(value.get<std::string>()) : value.get<double>();
}

inline std::optional<Count> count_in(const Json& given, const char* key) {
  return given.contains(key) && !given[key].is_null() ? std::optional<Count>(given[key].get<int>())
                                                      : std::nullopt;
}

template <class T>
std::optional<T> optional_in(const Json& given, const char* key) {
  return given.contains(key) ? std::optional(given[key].get<T>()) : std::nullopt;
}

inline std::optional<Monitor> monitor_in(const Json& given) {
  if (!given.contains("monitor")) return std::nullopt;
  return (given.value("mode", "min") == "max" ? maximize : minimize)(given["monitor"].get<std::string>());
}

inline TrainerOptions trainer_options(const Json& given) {
  const auto amount = [&](const char* key) {
    if (!given.contains(key)) return fraction(1);
    return given[key].contains("batches") ? batches(given[key]["batches"].get<int>())
                                          : fraction(given[key]["fraction"].get<double>());
  };
  return quiet(
      {.accumulate_grad_batches = given.value("accumulate_grad_batches", 1),
       .check_val_every_n_epoch =
           given.contains("check_val_every_n_epoch") ? count_in(given, "check_val_every_n_epoch") : 1,
       .gradient_clip_algorithm =
           given.value("gradient_clip_algorithm", "") == "value" ? ClipAlgorithm::value : ClipAlgorithm::norm,
       .gradient_clip_val = optional_in<double>(given, "gradient_clip_val"),
       .limit_train_batches = amount("limit_train_batches"),
       .limit_val_batches = amount("limit_val_batches"),
       .log_every_n_steps = given.value("log_every_n_steps", 50),
       .max_epochs = count_in(given, "max_epochs"),
       .max_steps = count_in(given, "max_steps"),
       .min_epochs = count_in(given, "min_epochs"),
       .min_steps = count_in(given, "min_steps"),
       .num_sanity_val_steps = given.value("num_sanity_val_steps", 0),
       .val_check_interval = amount("val_check_interval")});
}

inline ModelCheckpointOptions checkpoint_options(const Json& given) {
  return {.auto_insert_metric_name = given.value("auto_insert_metric_name", true),
          .dirpath = "checkpoints",
          .enable_version_counter = given.value("enable_version_counter", true),
          .every_n_epochs = count_in(given, "every_n_epochs"),
          .every_n_train_steps = count_in(given, "every_n_train_steps"),
          .filename = given.value("filename", "{epoch}-{step}"),
          .monitor = monitor_in(given),
          .save_last = given.contains("save_last"),
          .save_top_k = given.value("save_top_k", 1)};
}

inline EarlyStoppingOptions early_stopping_options(const Json& given) {
  return {.check_finite = given.value("check_finite", true),
          .check_on_train_epoch_end = optional_in<bool>(given, "check_on_train_epoch_end"),
          .divergence_threshold = optional_in<double>(given, "divergence_threshold"),
          .min_delta = given.value("min_delta", 0.0),
          .monitor = monitor_in(given),
          .patience = given.value("patience", 3),
          .stopping_threshold = optional_in<double>(given, "stopping_threshold"),
          .strict = given.value("strict", true)};
}

/// Logs the values that a case prescribes, and counts what it is asked to do.
struct Scripted : Net {
  explicit Scripted(const Json& script = Json::object()) {
    const auto log_all = [script](Context& ctx, const char* key, std::size_t index) {
      const Json metrics = script.value(key, Json::object());
      for (const auto& [name, values] : metrics.items()) {
        ctx.log(name, static_cast<float>(number(values.at(index))));
      }
    };
    in_training = [this, log_all](Context& ctx) { log_all(ctx, "train_metrics", batches_run++); };
    in_evaluation = [this, log_all](Context& ctx) { log_all(ctx, "val_metrics", validated_at_steps.size()); };
  }

  void validation_step(const Batch& /*batch*/, Context& ctx) override { in_evaluation(ctx); }
  void on_validation_end(Context& ctx) override {
    validated_at_steps.push_back(ctx.global_step());
    validated_after_batches.push_back(batches_run);
  }

  std::size_t batches_run = 0;
  std::vector<std::int64_t> validated_at_steps;
  std::vector<std::size_t> validated_after_batches;
};

/// The recorded MLP, with its data.
struct Mlp : Net {
  explicit Mlp(const std::string& file)
      : tensors(read_state_dict(data_file("reference/" + file + ".safetensors"))) {
    const torch::NoGradGuard no_grad;
    for (const auto& item : named_parameters()) item->copy_(tensors["initial/" + item.key()]);
  }

  Loader<Example> loader(int batch_size) const {
    return tensor_loader(tensors["data/x"], tensors["data/y"], {.batch_size = batch_size});
  }

  void expect_final(const std::string& name, double tolerance = 1e-5) const {
    for (const auto& item : named_parameters()) {
      EXPECT_LE((item.value() - tensors["final/" + name + "/" + item.key()]).abs().max().item<double>(),
                tolerance)
          << item.key();
    }
  }

  StateDict tensors;
};

using Reference = Sandbox;

}  // namespace fulmen::testing
