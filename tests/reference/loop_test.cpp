#include <ranges>

#include <fulmen/callbacks/early_stopping.h>
#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/data/stream.h>

#include "reference/replay.h"

namespace fulmen::testing {
namespace {

template <class Base>
struct Traced : Base {
  Json* events = nullptr;
  const char* who = "";

  void record(const std::string& hook, const Context& ctx) {
    const bool has_batch =
        hook.find("_batch_") != std::string::npos || (hook.ends_with("_step") && !hook.starts_with("on_"));
    events->push_back(
        {who, hook, ctx.current_epoch(), ctx.global_step(), has_batch ? Json(ctx.batch_idx()) : Json()});
  }
#define RECORD(hook) \
  void hook(Context& ctx) override { record(#hook, ctx); }
  FULMEN_DETAIL_EACH_HOOK(RECORD)
#undef RECORD
};

struct TracedModel : Traced<Net> {
  TracedModel() {
    in_training = [this](Context& ctx) { record("training_step", ctx); };
    in_evaluation = [this](Context& ctx) {
      record(ctx.stage() == Stage::test ? "test_step" : "validation_step", ctx);
    };
  }
  void predict_step(const Batch& /*batch*/, Context& ctx) override { record("predict_step", ctx); }
  Optimizers configure_optimizers(Context& ctx) override {
    record("configure_optimizers", ctx);
    return {torch::optim::SGD(parameters(), 0.01), StepLR({})};
  }
};

/// Leaves the events whose hooks both trainers have, for the same listeners.
Json comparable(const Json& events) {
  Json kept = Json::array();
  for (const Json& event : events) {
    const std::string hook = event[1];
    const bool lightnings = hook.ends_with("_dataloader") || hook.ends_with("state_dict") ||
                            hook == "lr_scheduler_step" || hook == "configure_gradient_clipping";
    const bool fulmens = hook == "on_after_optimizer_step" || hook == "on_step_end" ||
                         hook == "on_scores_recorded" ||
                         (event[0] == "callback" ? hook == "prepare_data" : hook.starts_with("on_sanity"));
    if (!lightnings && !fulmens) kept.push_back(event);
  }
  return kept;
}

/// What an exact resume changes in a recorded trace.
Json with_exact_resume(const Json& one) {
  Json events = comparable(one["events"]);
  const auto find = [&](const char* hook) {
    return std::ranges::find_if(events, [&](const Json& event) { return event[1] == hook; });
  };
  if (one["name"] == "save_mid_epoch") {
    std::rotate(find("on_save_checkpoint"), find("on_save_checkpoint") + 2, find("on_save_checkpoint") + 3);
  }
  if (one["resume_from"].is_null()) return events;
  // No second sanity check, and the counters are there as soon as the checkpoint is loaded.
  events.erase(find("on_fit_start") + 2, find("on_train_start"));
  const auto step = (*find("on_train_start"))[3];
  for (auto event = find("configure_optimizers"); event != find("on_train_start") + 2; ++event) {
    (*event)[2] = 0;
    (*event)[3] = step;
  }
  return events;
}

/// Takes out what Lightning lacks at the end of these fits: a last validation, or a last checkpoint.
Json without_ending(const std::string& name, Json events) {
  const auto last = [&](const char* hook) {
    return std::ranges::find_if(std::views::reverse(events),
                                [&](const Json& event) { return event[1] == hook; })
        .base();
  };
  if (name == "val_check_interval_2" || name == "max_steps_4") {
    EXPECT_EQ((*last("on_validation_end"))[1], "on_train_epoch_end");
    events.erase(last("on_validation_start") - 2, last("on_validation_end"));
  }
  if (name == "save_mid_epoch") {
    EXPECT_EQ((*last("on_fit_end"))[1], "on_save_checkpoint");
    events.erase(last("on_fit_end"), last("on_save_checkpoint"));
  }
  return events;
}

TEST_F(Reference, HookOrder) {
  for (const Json& one : recorded_cases("hooks", 12)) {
    SCOPED_TRACE(one["name"].dump());
    Json events = Json::array();
    TracedModel model;
    Trainer trainer(trainer_options(one["trainer"]));
    auto& callback = trainer.add<Traced<Callback>>();
    model.events = callback.events = &events;
    model.who = "module";
    callback.who = "callback";
    if (!one["checkpoint"].is_null()) trainer.add<ModelCheckpoint>(checkpoint_options(one["checkpoint"]));
    const RunOptions from{.ckpt_path = one["resume_from"].is_null()
                                           ? ""
                                           : "checkpoints/" + one["resume_from"].get<std::string>()};
    if (one["entry"] == "fit") trainer.fit(model, loader_of(12), loader_of(8), from);
    if (one["entry"] == "validate") trainer.validate(model, loader_of(8));
    if (one["entry"] == "test") trainer.test(model, loader_of(8));
    if (one["entry"] == "predict") trainer.predict(model, loader_of(8));
    EXPECT_EQ(Json::diff(with_exact_resume(one), without_ending(one["name"], comparable(events)))
                  .dump()
                  .substr(0, 600),
              "[]");
  }
}

TEST_F(Reference, Stopping) {
  const std::vector<std::string> reasons = {"max_epochs",  "max_steps",  "max_time",
                                            "should_stop", "no_batches", "skipped"};
  for (const Json& one : recorded_cases("stopping", 73)) {
    SCOPED_TRACE(one["trainer"].dump() + one["stop_at_step"].dump());
    Scripted model;
    FitResult fit;
    const std::string error = error_of([&] {
      Trainer trainer(trainer_options(one["trainer"]));
      trainer.add<LambdaCallback>({.on_train_batch_end = [&](Context& ctx) {
        if (one["stop_at_step"] == ctx.global_step()) ctx.request_stop();
      }});
      const int length = one["train_batches"];
      fit = trainer.fit(model, length > 0 ? loader_of(length, {}) : range_loader(std::vector<Example>()),
                        loader_of(1));
    });
    Json expected = one["expected"];
    if (expected.contains("error")) {
      EXPECT_TRUE(contains(error, "Trainer: "));
      continue;
    }
    if (one["trainer"].value("accumulate_grad_batches", 1) == 2 &&
        one["trainer"].contains("val_check_interval")) {
      expected["validated_at_steps"] = {2, 3, 5, 7, 8, 10};  // Each waits for the optimizer's step.
      expected["validated_after_batches"] = {4, 6, 10, 14, 16, 20};
    }
    // The last weights get a score too.
    if (Json& after = expected["validated_after_batches"];
        expected["batches_run"] > 0 && trainer_options(one["trainer"]).limit_val_batches != batches(0) &&
        (after.empty() || after.back() != expected["batches_run"])) {
      after.push_back(expected["batches_run"]);
      expected["validated_at_steps"].push_back(expected["global_step"]);
    }
    const Json got = {{"current_epoch", fit.current_epoch},
                      {"global_step", fit.global_step},
                      {"batches_run", model.batches_run},
                      {"validated_at_steps", model.validated_at_steps},
                      {"validated_after_batches", model.validated_after_batches},
                      {"reason", reasons.at(static_cast<std::size_t>(fit.stop_reason))}};

    EXPECT_EQ(got.dump(), expected.dump()) << error;
  }
}

TEST_F(Reference, EarlyStopping) {
  const Json cases = recorded_cases("early_stopping", 27);
  const std::vector<std::string> reasons = {"not_stopped", "stopping_threshold", "divergence_threshold",
                                            "patience_exhausted", "non_finite_metric"};
  std::map<std::string, Json> results;
  for (const Json& one : cases) results[one["name"]] = one["expected"];
  // An interval of one batch is not the fraction 1.0, and a request is withdrawn when the metric recovers.
  results["val_check_interval_1"] = results["val_check_interval_1_explicit"];
  results["min_epochs_then_recovers"].update({{"current_epoch", 8},
                                              {"global_step", 24},
                                              {"validations", 8},
                                              {"best_score", 0.03125},
                                              {"reason", "not_stopped"}});

  for (const Json& one : cases) {
    SCOPED_TRACE(one["name"].dump());
    Scripted model(one);
    Trainer trainer(trainer_options(one["trainer"]));
    const auto& stopping = trainer.add<EarlyStopping>(early_stopping_options(one["early_stopping"]));
    Json expected = results[one["name"]];
    if (expected.contains("error")) {
      EXPECT_ERROR("EarlyStopping: nothing logged \"absent\"; logged so far: score",
                   trainer.fit(model, loader_of(12), loader_of(1)));
      continue;
    }
    const FitResult fit = trainer.fit(model, loader_of(12), loader_of(1));
    EXPECT_EQ(stopping.best_score(), number(expected["best_score"]));
    expected.erase("best_score");
    const Json got = {{"current_epoch", fit.current_epoch},
                      {"global_step", fit.global_step},
                      {"validations", model.validated_at_steps.size()},
                      {"stopped_epoch", stopping.stopped_epoch()},
                      {"wait_count", stopping.wait_count()},
                      {"reason", reasons.at(static_cast<std::size_t>(stopping.stopping_reason()))}};
    EXPECT_EQ(got.dump(), expected.dump());
  }
}

Json name_or_null(const fs::path& path) {
  return path.empty() ? Json() : Json(path.filename().string());
}

Json score_json(double score) {
  return std::isfinite(score) ? Json(score) : Json(score > 0 ? "inf" : "-inf");
}

/// Unlike Lightning, Fulmen saves the weights with which a fit ends, if no file has them.
void add_last_weights(Json& expected, const FitResult& fit) {
  if (!expected["saved_at_steps"].empty() && expected["saved_at_steps"].back() == fit.global_step) return;
  expected["files"]["last.ckpt"] = {{"epoch", fit.current_epoch}, {"global_step", fit.global_step}};
  expected["last_model_path"] = "last.ckpt";
  expected["saved_at_steps"].push_back(fit.global_step);
}

TEST_F(Reference, Checkpointing) {
  for (Json one : recorded_cases("checkpointing", 44)) {
    if (one["name"] == "val_check_interval_2")
      one["val_metrics"]["val_loss"].push_back(1);  // The end is scored too.
    SCOPED_TRACE(one["name"].dump());
    fs::remove_all("checkpoints");
    fs::create_directory("checkpoints");
    for (const Json& name : one["existing_files"]) {
      write_text(fs::path("checkpoints") / name.get<std::string>(), "");
    }
    Scripted model(one);
    Trainer trainer(trainer_options(one["trainer"]));
    std::set<std::int64_t> saved_at;
    trainer.add<LambdaCallback>(
        {.on_save_checkpoint = [&](Context& ctx) { saved_at.insert(ctx.global_step()); }});
    const ModelCheckpoint* callback = nullptr;
    FitResult fit;
    const std::string error = error_of([&] {
      callback = &trainer.add<ModelCheckpoint>(checkpoint_options(one["checkpoint"]));
      fit = trainer.fit(model, loader_of(12), loader_of(1));
    });

    // Names are flat, and an unknown metric in one is an error.
    std::string text = one["expected"].dump();
    for (std::size_t at = 0; (at = text.find("val/acc")) != std::string::npos;) text[at + 3] = '_';
    Json expected = Json::parse(text);
    if (expected.contains("error") || one["name"] == "format_unknown_metric") {
      EXPECT_TRUE(contains(error, "ModelCheckpoint: "));
      continue;
    }
    ASSERT_EQ(error, "nothing was thrown");
    Json got = {
        {"files", Json::object()},
        {"best_model_path", name_or_null(callback->best_model_path())},
        {"best_model_score",
         callback->best_model_score() ? score_json(callback->best_model_score().value_or(0)) : Json()},
        {"last_model_path", name_or_null(callback->last_model_path())},
        {"best_k_models", Json::object()},
        {"saved_at_steps", saved_at}};
    for (const auto& [path, score] : callback->best_k_models()) {
      got["best_k_models"][path.filename()] = score_json(score);
    }
    for (const std::string& name : files_in("checkpoints")) {
      const Value saved =
          fs::is_empty("checkpoints/" + name) ? Value() : read_checkpoint("checkpoints/" + name);
      got["files"][name] = saved.is_none() ? Json{{"untouched", true}}
                                           : Json{{"epoch", saved.at("epoch").as_int()},
                                                  {"global_step", saved.at("global_step").as_int()}};
    }
    if (!expected["last_model_path"].is_null()) {  // last.ckpt is the latest state.
      const bool by_steps = one["checkpoint"].contains("every_n_train_steps");
      expected["files"][expected["last_model_path"].get<std::string>()] = {{"epoch", by_steps ? 6 : 5},
                                                                           {"global_step", 18}};
      expected["saved_at_steps"] = by_steps ? Json{4, 8, 12, 16, 18} : Json{3, 6, 9, 12, 15, 18};
    }
    if (one["name"] == "every_2_steps_val_metric") {  // Each save waits for the next validation.
      expected = {{"best_model_path", "epoch=1-step=6.ckpt"},
                  {"best_model_score", 0.5},
                  {"last_model_path", nullptr},
                  {"saved_at_steps", {3, 6, 9}}};
      for (const int epoch : {0, 1, 2}) {
        const std::string name = detail::concat("epoch=", epoch, "-step=", 3 * (epoch + 1), ".ckpt");
        expected["files"][name] = {{"epoch", epoch}, {"global_step", 3 * (epoch + 1)}};
        expected["best_k_models"][name] = one["val_metrics"]["val_loss"][epoch].get<float>();
      }
    }
    if (one["checkpoint"].value("save_top_k", 1) != 0) add_last_weights(expected, fit);
    EXPECT_EQ(got.dump(), expected.dump());
  }
}

}  // namespace
}  // namespace fulmen::testing
