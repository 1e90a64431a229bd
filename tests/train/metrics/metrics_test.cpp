#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/checkpoint/weights.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Measure = std::function<Metric(const torch::Tensor&, const torch::Tensor&)>;

struct MetricProbe : Model<> {
  explicit MetricProbe(Measure given) : measure(std::move(given)) {}

  void test_step(const Batch& batch, Context& ctx) override {
    ctx.log("m", measure(batch.data, batch.target));
  }
  torch::Tensor training_step(const Batch& batch, Context& ctx) override {
    test_step(batch, ctx);
    return weight.sum();
  }
  Optimizers configure_optimizers(Context&) override { return torch::optim::SGD(parameters(), 1); }

  Measure measure;
  torch::Tensor weight = register_parameter("weight", torch::zeros({1}));
};

class Measuring : public Sandbox {
 protected:
  static double over_epoch(const Measure& measure, const torch::Tensor& scores, const torch::Tensor& target,
                           int batch_size, int ranks = 1) {
    MetricProbe model(measure);
    return Trainer(quiet({.devices = ranks}))
        .test(model, tensor_loader(scores, target, {.batch_size = batch_size}))
        .metrics.at("m");
  }

  static double of(const Metric& metric) { return metric.value().item<double>(); }

  /// As release 0.1 wrote it, where totals did not say that they have all their parts.
  static Value as_released(const Value& value) {
    if (value.is<Value::List>()) {
      Value::List items;
      for (const Value& item : value.as_list()) items.push_back(as_released(item));
      return items;
    }
    if (!value.is<Value::Dict>()) return value;
    Value::Dict entries;
    for (const auto& [key, item] : value.as_dict()) {
      if (key != Value("complete")) entries.emplace_back(key, as_released(item));
    }
    return entries;
  }

  /// Trains for an epoch in batches of two, with `before` up to a checkpoint at step 2 and `after` from
  /// there.
  static double resumed(const Measure& before, const Measure& after, const torch::Tensor& scores,
                        const torch::Tensor& target, bool released) {
    MetricProbe first(before);
    Trainer trainer(quiet({.max_epochs = 1}));
    fs::remove_all("out");
    trainer.add<ModelCheckpoint>(
        {.dirpath = "out", .every_n_train_steps = 2, .filename = "{step}", .save_top_k = -1});
    trainer.fit(first, tensor_loader(scores, target, {.batch_size = 2}));
    if (released) write_checkpoint(as_released(read_checkpoint("out/step=2.ckpt")), "out/step=2.ckpt");
    MetricProbe second(after);
    return Trainer(quiet({.max_epochs = 1}))
        .fit(second, tensor_loader(scores, target, {.batch_size = 2}), {.ckpt_path = "out/step=2.ckpt"})
        .metrics.at("m");
  }

  const std::map<std::string, Measure> classifiers = {
      {"accuracy", [](const auto& scores, const auto& target) { return accuracy(scores, target); }},
      {"precision", [](const auto& scores, const auto& target) { return precision(scores, target); }},
      {"recall", [](const auto& scores, const auto& target) { return recall(scores, target); }},
      {"f1_score", [](const auto& scores, const auto& target) { return f1_score(scores, target); }},
      {"auroc", [](const auto& a, const auto& b) { return auroc(a, b); }},
      {"confusion_matrix", [](const auto& a, const auto& b) { return confusion_matrix(a, b); }}};
};

TEST_F(Measuring, R2AtALargeOffset) {
  for (const double offset : {0.0, 5e6, -1e15}) {
    const torch::Tensor target = torch::arange(10, torch::kDouble) + offset;
    const double right = 1 - (0.625 / 82.5);
    EXPECT_NEAR(of(r2_score(target + 0.25, target)), right, 1e-12);
    for (const auto& [batch_size, ranks] : {std::pair(1, 1), std::pair(3, 1), std::pair(2, 3)}) {
      EXPECT_NEAR(over_epoch(r2_score, target + 0.25, target, batch_size, ranks), right, 1e-12);
    }
  }
  // The first column is constant and missed, and the second has a tiny spread and is met.
  const torch::Tensor target = torch::tensor({{0.1, 1.0}, {0.1, 1 + 1e-12}, {0.1, 1.0}}, torch::kDouble);
  EXPECT_EQ(over_epoch(r2_score, target + torch::tensor({1, 0}), target, 2), 0.5);
}

TEST_F(Measuring, LogitsScoreAsTheirProbabilities) {
  const torch::Tensor logits = torch::tensor({-2.0, 0.2, 0.4, 3.0});
  const torch::Tensor truth = torch::tensor({0, 1, 1, 1});
  const torch::Tensor rows = (torch::randn({60, 3}) + (5 * torch::randn({60, 1}))).to(torch::kDouble);
  const torch::Tensor classes = (rows + torch::randn({60, 3})).argmax(1);
  EXPECT_TRUE(confusion_matrix(logits, truth).value().equal(torch::tensor({{1, 0}, {0, 3}})));
  for (const auto& [name, measure] : classifiers) {
    if (name == "confusion_matrix") continue;
    for (const auto type : {at::kFloat, at::kHalf, at::kBFloat16}) {
      EXPECT_EQ(of(measure(logits.to(type), truth)), 1) << name;
    }
    EXPECT_EQ(over_epoch(measure, logits, truth, 1), 1) << name;  // Alone, 0.2 looks like a probability.
    EXPECT_EQ(over_epoch(measure, rows, classes, 7), of(measure(rows.softmax(1), classes))) << name;
  }
  EXPECT_EQ(over_epoch(classifiers.at("accuracy"), logits, truth, 1, 3), 1);
  EXPECT_EQ(of(accuracy(logits.slice(0, 1, 3), truth.slice(0, 1, 3))), 0);
}

TEST_F(Measuring, ATargetMustNameAClass) {
  for (const torch::Tensor& scores : {torch::tensor({0.1, 0.9}), torch::eye(2)}) {
    for (const auto& [name, measure] : classifiers) {
      const Measure& classifier = measure;  // Not every compiler lets a lambda capture a structured binding.
      for (const double bad : {0.7, 1.5, -1.0, 2.0, std::nan(""), HUGE_VAL}) {
        EXPECT_ERROR(detail::concat(name, ": the target holds ", bad),
                     classifier(scores, torch::tensor({0.0, bad})));
      }
      for (const auto type : {at::kBool, at::kByte, at::kHalf}) {
        const torch::Tensor truth = torch::tensor({0, 1});
        EXPECT_TRUE(measure(scores, truth.to(type)).value().equal(measure(scores, truth).value())) << name;
      }
    }
  }
  // bfloat16 cannot tell 257 from 256.
  EXPECT_EQ(of(accuracy(torch::eye(300).slice(0, 257, 258), torch::tensor({256}).to(at::kBFloat16))), 0);
}

TEST_F(Measuring, ANanIsNeverScored) {
  const torch::Tensor spoilt = torch::tensor({0.1, 0.9, std::nan("")});
  const torch::Tensor truth = torch::tensor({0, 1, 0});
  for (const auto& [name, measure] : classifiers) {
    for (const torch::Tensor& scores : {spoilt, torch::stack({1 - spoilt, spoilt}, 1)}) {
      EXPECT_TRUE(measure(scores, truth).value().isnan().all().item<bool>()) << name;
    }
  }
  EXPECT_TRUE(std::isnan(over_epoch(classifiers.at("accuracy"), spoilt, truth, 1)));
  for (const auto measure : {mean_absolute_error, root_mean_squared_error, r2_score}) {
    EXPECT_TRUE(std::isnan(of(measure(spoilt, torch::ones({3})))));
    EXPECT_TRUE(std::isnan(of(measure(truth, spoilt))));
    EXPECT_TRUE(std::isnan(of(measure(torch::ones({0}), torch::ones({0})))));
    EXPECT_ERROR("must be real", measure(truth.to(at::kComplexFloat), truth));
  }
}

TEST_F(Measuring, NarrowSumsKeepGrowing) {
  for (const auto type : {at::kBFloat16, at::kByte, at::kBool}) {
    const Measure count = [](const torch::Tensor& ones, const torch::Tensor&) {
      return Metric{.compute = [](const auto& sums, const auto&) { return sums[0]; }, .sums = {ones[0]}};
    };
    EXPECT_EQ(over_epoch(count, torch::ones({300}, type), torch::ones({300}), 1), 300);
  }
}

TEST_F(Measuring, HalfSummedTotalsResume) {
  const torch::Tensor target = torch::arange(10, torch::kDouble);
  const torch::Tensor far = (target / 7) + 5e6;
  EXPECT_EQ(resumed(r2_score, r2_score, far + 0.25, far, false), over_epoch(r2_score, far + 0.25, far, 2));

  const auto first_sums = [](const Measure& measure, std::size_t count) {
    return [=](const torch::Tensor& scores, const torch::Tensor& truth) {
      Metric::Tensors sums = measure(scores, truth).sums;
      sums.resize(count);
      return Metric{.compute = [](const auto&, const auto&) { return torch::zeros({}); }, .sums = sums};
    };
  };
  EXPECT_NEAR(resumed(first_sums(r2_score, 4), r2_score, target + 0.25, target, true), 1 - (0.625 / 82.5),
              1e-12);
  EXPECT_TRUE(std::isnan(resumed(first_sums(r2_score, 4), r2_score, far + 0.25, far, true)));
  const Measure& f1 = classifiers.at("f1_score");
  const torch::Tensor truth = target.remainder(2);
  EXPECT_EQ(resumed(first_sums(f1, 3), f1, target / 10, truth, true), of(f1(target / 10, truth)));
  EXPECT_ERROR("two different kinds", resumed(first_sums(f1, 3), f1, target / 10, truth, false));
}

TEST_F(Measuring, ACallerMaySayThatScoresAreLogits) {
  const torch::Tensor scores = torch::tensor({0.1, 0.2, 0.3, 0.9});
  const torch::Tensor target = torch::tensor({1, 1, 1, 0});
  EXPECT_EQ(accuracy(scores, target).value().item<double>(), 0);
  EXPECT_EQ(accuracy(scores, target, {.logits = true}).value().item<double>(), 0.75);
  EXPECT_EQ(recall(scores, target, {.logits = true}).value().item<double>(), 1);
  EXPECT_TRUE(
      confusion_matrix(scores, target, {.logits = true}).value().equal(torch::tensor({{0, 1}, {0, 3}})));
  EXPECT_ERROR("logits is false, and the scores hold 2", f1_score(scores * 20, target, {.logits = false}));
  // By their differences, these logits rank both classes right. By their sizes, they rank one wrong.
  const torch::Tensor rows = torch::tensor({{0.9, 0.8}, {0.1, 0.2}});
  EXPECT_EQ(auroc(rows, torch::tensor({0, 1})).value().item<double>(), 0.5);
  EXPECT_EQ(auroc(rows, torch::tensor({0, 1}), {.logits = true}).value().item<double>(), 1);
}

}  // namespace
}  // namespace fulmen::testing
