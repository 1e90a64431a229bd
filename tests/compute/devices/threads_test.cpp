#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/core/seed.h>
#include <fulmen/data/stream.h>

#include "support/support.h"

// Every thread that a fit can have, all at once. The tsan preset runs these too.
namespace fulmen::testing {
namespace {

using Threads = Sandbox;

Loader<Example> noisy_rows(int workers) {
  const auto get = [all = samples(60)](std::int64_t index, at::Generator& generator) {
    return Example(all.data[index] + torch::randn({4}, generator), all.target[index]);
  };
  return dataset_loader(60, get, {.batch_size = 3, .num_workers = workers, .shuffle = true});
}

Loader<Example> noisy_stream(int prefetch) {
  const auto next = [](StreamPosition& at) {
    const Example batch(torch::randn({3, 4}, at.generator), torch::ones({3, 3}));
    return at.batch_idx < 20 ? std::optional(batch) : std::nullopt;
  };
  return stream_loader(next, {.prefetch = prefetch});
}

FitResult fit_busily(Net& model, const Loader<Example>& data, const std::string& name, bool background) {
  seed_everything(0);
  Trainer trainer(logged({.log_every_n_steps = 1, .max_epochs = 3, .run_name = name}));
  trainer.add<ModelCheckpoint>({.background = background, .every_n_train_steps = 2, .save_last = true});
  trainer.add<LambdaCallback>({.on_validation_epoch_end = [&](Context& ctx) {
    ctx.log_histogram("weights", model.fc1->weight);
    ctx.log_image("picture", model.fc1->weight);
  }});
  return trainer.fit(model, data, data, {.ckpt_path = "last"});
}

TEST_F(Threads, ChangeNoResultEvenWhenAFitFailsAmongThem) {
  for (const auto& [name, make] : {std::pair("rows", &noisy_rows), std::pair("stream", &noisy_stream)}) {
    Net alone;
    const FitResult expected = fit_busily(alone, make(0), name + std::string("-alone"), false);

    Net failing;
    failing.in_training = [](Context& ctx) { require(ctx.global_step() != 27, "it goes on"); };
    EXPECT_ERROR("it goes on", fit_busily(failing, make(3), name, true));
    Net resumed;
    const FitResult fit = fit_busily(resumed, make(3), name, true);
    EXPECT_EQ(distance(resumed, alone), 0);
    EXPECT_EQ(read_text(fit.log_dir / "metrics.csv"), read_text(expected.log_dir / "metrics.csv"));
    Net saved;
    load_weights(saved, fit.log_dir / "checkpoints/last.ckpt");
    EXPECT_EQ(distance(saved, alone), 0);
  }
}

}  // namespace
}  // namespace fulmen::testing
