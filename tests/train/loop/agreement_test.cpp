// What would part the ranks' weights, or weigh their batches by a guess.
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/data/stream.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Agreement = Sandbox;

void zero_at_step_two(Adder& model,
                      const std::function<void(Context&, const std::function<void()>&)>& where) {
  model.step = [&model, where](const torch::Tensor& x, Context& ctx) {
    if (ctx.global_step() == 2) where(ctx, [&] { model.w.detach().zero_(); });
    return model.loss(x);
  };
}

TEST_F(Agreement, AWeightThatOneRankChangesFailsTheNextValidationSaveOrEnd) {
  const auto alone = [](Context& ctx, const std::function<void()>& change) {
    if (ctx.is_global_zero()) change();
    ctx.barrier();
  };
  const auto fit = [&](bool validates, bool saves) {
    Adder model;
    zero_at_step_two(model, alone);
    Trainer trainer(quiet({.devices = 2, .max_epochs = 3}));
    if (saves) trainer.add<ModelCheckpoint>({.dirpath = "saved", .every_n_train_steps = 3});
    validates ? trainer.fit(model, ones(8), ones()) : trainer.fit(model, ones(8));
  };
  EXPECT_ERROR("by step 4, \"w\" differs between rank 0 and rank 1; change a weight on every rank",
               fit(true, false));
  EXPECT_ERROR("by step 3, \"w\" differs", fit(false, true));
  EXPECT_FALSE(fs::exists("saved/epoch=0-step=3.ckpt"));
  EXPECT_ERROR("by step 12, \"w\" differs", fit(false, false));

  Adder model;
  zero_at_step_two(model, [](Context& ctx, const auto& change) { ctx.on_rank_zero("zero", change); });
  Trainer(quiet({.devices = 2, .max_epochs = 3})).fit(model, ones(8), ones());
  EXPECT_EQ(model.value(), 10);
}

TEST_F(Agreement, AnEmbeddingThatRenormalizesItsRowsFailsAtOnce) {
  Adder model;
  auto table =
      model.register_module("table", torch::nn::Embedding(torch::nn::EmbeddingOptions(8, 9).max_norm(1)));
  model.step = [&](const torch::Tensor& x, Context&) {
    return model.loss(x) + table->forward(x.to(torch::kLong)).mean();
  };
  EXPECT_ERROR("by step 1, \"table.weight\" differs",
               Trainer(quiet({.devices = 2, .max_epochs = 9})).fit(model, numbers({0, 1, 2, 3, 4, 5})));
}

TEST_F(Agreement, RanksThatRoundDifferentlyGetRankZerosLastBits) {
  for (const double change : {1e-6, 0.5}) {
    Adder model;
    model.step = [&](const torch::Tensor& x, Context& ctx) {
      at::set_num_threads(1 + ctx.rank());
      if (ctx.rank() == 1 && ctx.global_step() == 1) model.w.detach().add_(change);
      return model.loss(x);
    };
    const std::string error =
        error_of([&] { Trainer(quiet({.devices = 2, .max_steps = 2})).fit(model, ones()); });
    EXPECT_TRUE(contains(error, change < 0.1 ? "nothing was thrown" : "\"w\" differs"));
    EXPECT_EQ(model.value(), change < 0.1 ? 2 : 0);
  }
}

/// A graph's nodes and its one label, in either order.
struct Graphs : Model<std::vector<torch::Tensor>> {
  torch::Tensor training_step(const Batch& graph, Context& ctx) override {
    if (weight) ctx.set_loss_weight(*weight);
    if (logs_mean) ctx.log("value", graph[0].mean(), {.on_epoch = true, .on_step = false});
    return -w * graph[0].mean();
  }
  Optimizers configure_optimizers(Context& /*ctx*/) override { return torch::optim::SGD(parameters(), 1); }

  torch::Tensor w = register_parameter("w", torch::zeros({}));
  std::optional<double> weight;
  bool logs_mean = true;
};

/// The first has the value 0, and the second 1. Each rank gets one, or a single rank both.
Loader<Graphs::Batch> two_graphs(std::int64_t second_nodes, bool label_first) {
  return stream_loader([=](StreamPosition& at) -> std::optional<Graphs::Batch> {
    const std::int64_t number = (at.batch_idx * at.world_size) + at.rank;
    if (number > 1) return std::nullopt;
    Graphs::Batch graph = {torch::full({number == 0 ? 10 : second_nodes}, number, torch::kFloat),
                           torch::full({1}, number, torch::kFloat)};
    if (label_first) std::swap(graph[0], graph[1]);
    return graph;
  });
}

TEST_F(Agreement, TheOrderOfABatchsTensorsNeverDecidesItsWeight) {
  for (const bool label_first : {false, true}) {
    for (const int ranks : {1, 2}) {
      const auto mean = [&](Graphs& model, std::int64_t nodes) {
        return Trainer(quiet({.devices = ranks, .max_epochs = 1}))
            .fit(model, two_graphs(nodes, label_first))
            .metrics.at("value");
      };
      Graphs model;
      EXPECT_EQ(mean(model, 10), 0.5);
      EXPECT_ERROR("nothing says how much each batch counts in a mean; in the step, call ctx.set_loss_weight",
                   mean(model, 90));
      model.weight = 1;
      EXPECT_EQ(mean(model, 90), 0.5);
    }
    // Where nothing is averaged, no weight is needed.
    Graphs model;
    model.logs_mean = false;
    Trainer(quiet({.max_epochs = 1})).fit(model, two_graphs(90, label_first));
    EXPECT_EQ(model.w.item<double>(), 1);
    EXPECT_ERROR("nothing says how much", Trainer(quiet({.accumulate_grad_batches = 2, .max_epochs = 1}))
                                              .fit(model, two_graphs(90, label_first)));
  }
}

}  // namespace
}  // namespace fulmen::testing
