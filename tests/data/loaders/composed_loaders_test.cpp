#include <fstream>
#include <random>

#include <fulmen/callbacks/lambda.h>
#include <fulmen/checkpoint/weights.h>

#include "base/core/random.h"
#include "support/support.h"

// Transforms, buckets, listed batches, very large datasets, and the way to the device.
namespace fulmen::testing {
namespace {

using ComposedLoaders = Sandbox;

BatchIndices batches_of(const Loader<torch::Tensor>& loader, std::int64_t epoch = 0) {
  BatchIndices all;
  for (const torch::Tensor& batch : loader.epoch(epoch)) {
    const torch::Tensor whole = batch.to(torch::kLong).flatten();
    all.emplace_back(whole.data_ptr<std::int64_t>(), whole.data_ptr<std::int64_t>() + whole.numel());
  }
  return all;
}

std::multiset<std::int64_t> samples_of(const BatchIndices& batches) {
  std::multiset<std::int64_t> all;
  for (const auto& batch : batches) all.insert(batch.begin(), batch.end());
  return all;
}

Loader<torch::Tensor> counting(std::int64_t count, const LoaderOptions& options = {}) {
  return dataset_loader(count, [](std::int64_t index) { return static_cast<double>(index); }, options);
}

/// Writes the samples of each training batch to a file of its rank.
struct Recorder : Adder {
  Recorder() {
    step = [this](const torch::Tensor& x, Context& ctx) {
      std::ofstream file(detail::concat("seen-", ctx.rank()), std::ios::app);
      for (const torch::Tensor& sample : x.unbind()) file << sample.item<std::int64_t>() << '\n';
      return loss(x);
    };
  }

  static std::vector<std::int64_t> take_seen() {
    std::vector<std::int64_t> seen;
    for (const char* name : {"seen-0", "seen-1", "seen-2"}) {
      std::ifstream file(name);
      seen.insert(seen.end(), std::istream_iterator<std::int64_t>(file), {});
      fs::remove(name);
    }
    return seen;
  }
};

TEST_F(ComposedLoaders, ATransformAfterASplitLeavesTheOtherPartAlone) {
  const torch::Tensor data = torch::arange(10.0);
  const auto [train, val] = random_split(tensor_loader(data, {.batch_size = 3}), {0.7, 0.3});
  const auto shifted = transform_loader(train, [](const auto& sample) { return sample.add_(100); });
  const auto doubled = transform_loader(shifted, [](const torch::Tensor& sample) {
    EXPECT_EQ(sample.dim(), 0);
    return 2 * sample;
  });
  std::multiset<std::int64_t> restored = samples_of(batches_of(val));
  for (const std::int64_t sample : samples_of(batches_of(doubled))) restored.insert((sample / 2) - 100);
  EXPECT_EQ(restored, samples_of(batches_of(counting(10))));
  EXPECT_TRUE(data.equal(torch::arange(10.0)));
}

TEST_F(ComposedLoaders, ATransformDrawsByEpochAndIndexAlone) {
  const auto draw = [](const at::Generator& generator) { return torch::randint(1'000'000, {1}, generator); };
  const auto append = [&](const torch::Tensor& sample, at::Generator& generator) {
    return torch::cat({sample, draw(generator)});
  };
  const auto drawn = [&](const LoaderOptions& options, std::int64_t epoch) {
    const auto plain =
        dataset_loader(12, [&](std::int64_t, at::Generator& generator) { return draw(generator); }, options);
    return samples_of(batches_of(transform_loader(transform_loader(plain, append), append), epoch));
  };
  const std::multiset<std::int64_t> first = drawn({}, 0);
  EXPECT_EQ(std::set(first.begin(), first.end()).size(), 36);
  EXPECT_EQ(drawn({.batch_size = 5, .num_workers = 2, .shuffle = true}, 0), first);
  EXPECT_NE(drawn({}, 1), first);
}

TEST_F(ComposedLoaders, PaddingHasAValueForEachTensor) {
  const auto get = [](std::int64_t index) {
    return std::tuple(torch::ones({index + 1}), torch::full({2 - index, index + 1}, 7), index);
  };
  const auto [x, y, index] =
      *dataset_loader(2, get, pad_collate({0, -100}), {.batch_size = 2}).epoch().begin();
  EXPECT_TRUE(x.equal(torch::tensor({{1.0F, 0.0F}, {1.0F, 1.0F}})));
  EXPECT_TRUE(y.equal(torch::tensor({{{7, -100}, {7, -100}}, {{7, 7}, {-100, -100}}})));
  EXPECT_TRUE(index.equal(torch::arange(2)));
  const std::vector samples{get(0), get(1)};
  EXPECT_ERROR("3 values for a sample's 2 tensors", pad_collate({0, 1, 2})(samples));
  EXPECT_ERROR("int64[2, 1] cannot hold 0.5", pad_collate({0.5})(samples));
}

TEST_F(ComposedLoaders, BucketsHoldEachSampleOnceWithinTheBudget) {
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed): the cases must repeat.
  for (int round = 0; round < 20; ++round) {
    const auto size = static_cast<std::int64_t>(100 + (random() % 100));
    const auto budget = static_cast<std::int64_t>(20 + (random() % 60));
    const torch::Tensor lengths = torch::randint(21, {size});
    const auto part = random_split(counting(size, {.batch_size = 6, .shuffle = true}), {0.8, 0.2})[0];
    const bool by_count = round % 2 == 0;
    const auto buckets =
        bucket_loader(part, lengths, by_count ? BucketOptions() : BucketOptions{.max_tokens = budget});
    const BatchIndices batches = batches_of(buckets, round);
    EXPECT_EQ(samples_of(batches), samples_of(batches_of(part)));
    EXPECT_EQ(buckets.size(), std::ssize(batches));
    EXPECT_NE(batches, batches_of(buckets, round + 1));
    std::int64_t spread = 0;
    for (const auto& batch : batches) {
      const auto [shortest, longest] = lengths.index_select(0, torch::tensor(batch)).aminmax();
      spread += (longest - shortest).item<std::int64_t>();
      EXPECT_LE(std::ssize(batch) * (by_count ? 1 : longest.item<std::int64_t>()), by_count ? 6 : budget);
    }
    EXPECT_LE(spread, 20) << "no two batches' ranges of lengths overlap";
  }
}

TEST_F(ComposedLoaders, BucketsDropOtherSamplesInEachEpoch) {
  const auto buckets =
      bucket_loader(counting(11, {.batch_size = 4, .drop_last = true, .shuffle = true}), torch::arange(11));
  std::set<std::int64_t> seen;
  for (int epoch = 0; epoch < 10; ++epoch) {
    const std::multiset<std::int64_t> kept = samples_of(batches_of(buckets, epoch));
    EXPECT_EQ(kept.size(), 8);
    seen.insert(kept.begin(), kept.end());
  }
  EXPECT_EQ(seen.size(), 11);
}

TEST_F(ComposedLoaders, BucketsPredictInDatasetOrder) {
  struct Echo : Model<torch::Tensor> {
    void predict_step(const torch::Tensor& x, Context& ctx) override { ctx.collect("x", x); }
  } model;
  const auto buckets =
      bucket_loader(counting(23, {.shuffle = true}), torch::randint(1, 9, {23}), {.max_tokens = 16});
  EXPECT_TRUE(
      Trainer(quiet({.devices = 2})).predict(model, buckets).outputs.at("x").equal(torch::arange(23)));
}

/// Epoch e has 5 + e batches, of 1 to 3 samples.
BatchIndices growing_batches(std::int64_t epoch) {
  BatchIndices batches(5 + epoch);
  for (std::int64_t next = 0, number = 0; auto& batch : batches) {
    for (const std::int64_t end = next + 1 + (number++ % 3); next < end; ++next)
      batch.push_back(next + (20 * epoch));
  }
  return batches;
}

TEST_F(ComposedLoaders, ListedBatchesAreSeenOnceThroughAResumeOnOtherRanks) {
  const auto listed = batch_loader(counting(60, {.num_workers = 2}), growing_batches);
  EXPECT_EQ(batches_of(listed, 2), growing_batches(2));
  std::multiset<std::int64_t> expected;
  for (int epoch = 0; epoch < 3; ++epoch) expected.merge(samples_of(growing_batches(epoch)));
  for (const int ranks : {1, 2, 3}) {
    fs::remove_all("runs");
    Recorder first;
    Recorder second;
    Trainer(logged({.devices = 2, .max_steps = 4})).fit(first, listed);
    Trainer(logged({.devices = ranks, .max_epochs = 3})).fit(second, listed, {.ckpt_path = "last"});
    EXPECT_EQ(samples_of({Recorder::take_seen()}), expected) << ranks;
  }
}

TEST_F(ComposedLoaders, TwoRanksOfListedBatchesEqualTwoAccumulated) {
  const auto listed = batch_loader(counting(60), growing_batches);
  Adder ranks;
  Adder accumulated;
  Trainer(quiet({.devices = 2, .max_epochs = 1})).fit(ranks, listed);
  Trainer(quiet({.accumulate_grad_batches = 2, .max_epochs = 1})).fit(accumulated, listed);
  // The means of 0 to 2, of 3 to 6, and of 7 and 8.
  EXPECT_NEAR(ranks.value(), 1 + 4.5 + 7.5, 1e-5);
  EXPECT_NEAR(accumulated.value(), ranks.value(), 1e-5);
}

TEST_F(ComposedLoaders, AnEpochThatIsShorterThanTheIntervalValidates) {
  const auto shrinking = [](std::int64_t epoch) { return BatchIndices(epoch == 0 ? 8 : 3, {0}); };
  Adder model;
  std::vector<std::int64_t> steps;
  Trainer trainer(quiet({.max_epochs = 2, .num_sanity_val_steps = 0, .val_check_interval = fraction(0.5)}));
  trainer.add<LambdaCallback>(
      {.on_validation_end = [&](Context& ctx) { steps.push_back(ctx.global_step()); }});
  trainer.fit(model, batch_loader(counting(1), shrinking), counting(1));
  EXPECT_EQ(steps, (std::vector<std::int64_t>{4, 8, 11}));
}

TEST_F(ComposedLoaders, APartTakesTheWeightsOfTheWholeDataset) {
  const auto part = random_split(counting(20), {0.5, 0.5})[1];
  for (const std::int64_t sample : samples_of(batches_of(weighted_loader(part, torch::arange(20) % 2))))
    EXPECT_EQ(sample % 2, 1);
}

TEST_F(ComposedLoaders, ATransformCannotWriteToTheDataset) {
  const torch::Tensor data = torch::zeros({2});
  const auto views = dataset_loader(2, [&](std::int64_t index) { return data[index]; });
  EXPECT_EQ(batches_of(transform_loader(views, [](const torch::Tensor& sample) { return sample.add_(1); })),
            (BatchIndices{{1}, {1}}));
  EXPECT_TRUE(data.equal(torch::zeros({2})));
}

TEST_F(ComposedLoaders, AResumeWithOtherBucketsWarns) {
  const auto buckets = [](int budget) {
    return bucket_loader(counting(20), torch::arange(20) % 4, {.max_tokens = budget});
  };
  Adder model;
  Trainer(logged({.max_steps = 2})).fit(model, buckets(6));
  Trainer(logged({.max_steps = 3})).fit(model, buckets(6), {.ckpt_path = "last"});
  EXPECT_EQ(said("grouped into other batches"), 0);
  Trainer(logged({.max_steps = 4})).fit(model, buckets(4), {.ckpt_path = "last"});
  EXPECT_EQ(said("grouped into other batches"), 1);
}

TEST_F(ComposedLoaders, MistakesAreNamed) {
  const auto lists = [](const BatchIndices& batches) {
    return batch_loader(counting(3), [=](std::int64_t) { return batches; });
  };
  EXPECT_ERROR("batch 1 of epoch 0 has the sample 3; the loader's are 0 to 2", lists({{0}, {3}}));
  EXPECT_ERROR("epoch 0 has no batches", lists({}));
  EXPECT_ERROR("batch 0 of epoch 0 is empty", lists(BatchIndices(1)));
  EXPECT_ERROR("seed a generator of its own", batch_loader(counting(1000), [](std::int64_t) {
                 return BatchIndices{{torch::randint(1000, {}).item<std::int64_t>()}};
               }));
  EXPECT_ERROR("split a loader first", random_split(lists({{0}}), {0.5, 0.5}));
  EXPECT_ERROR("for each of the dataset's 3 samples", bucket_loader(counting(3), torch::arange(2)));
  EXPECT_ERROR("max_tokens is 1; it must be at least the greatest length, 2",
               bucket_loader(counting(3), torch::arange(3), {.max_tokens = 1}));
  const auto same = [](const torch::Tensor& sample) { return sample; };
  EXPECT_ERROR("is for a at::Tensor, and a sample is a double", transform_loader(counting(3), same));
  EXPECT_ERROR("transform a stream in its own function", transform_loader(stream_of_ones(2), same));
}

TEST_F(ComposedLoaders, AHundredBillionSamplesAreSplitAndShuffled) {
  constexpr std::int64_t size = 100'000'000'000;  // A table of them would take 800 GB.
  const auto [train, val] = random_split(counting(size, {.batch_size = 1000, .shuffle = true}), {0.9, 0.1});
  EXPECT_EQ(val.size(), size / 10'000);
  const torch::Tensor first = *train.epoch().begin();
  EXPECT_EQ(std::get<0>(at::_unique(first)).numel(), 1000);
  EXPECT_TRUE(first.ge(0).logical_and(first.lt(size)).all().item<bool>());
  EXPECT_NEAR(first.to(torch::kDouble).mean().item<double>() / size, 0.5, 0.04);
  EXPECT_FALSE(first.equal(*train.epoch(1).begin()));
}

constexpr std::int64_t past_the_table = (1 << 22) + 3;

TEST_F(ComposedLoaders, AComputedOrderHasEachSampleOnce) {
  const torch::Tensor all = torch::arange(past_the_table);
  const torch::Tensor order =
      *tensor_loader(all, {.batch_size = past_the_table, .shuffle = true}).epoch().begin();
  EXPECT_TRUE(order.bincount().equal(torch::ones_like(all)));
  const torch::Tensor neighbours = torch::stack({order.slice(0, 1), order.slice(0, 0, -1), all.slice(0, 1)});
  EXPECT_LT((neighbours.to(torch::kDouble).corrcoef() - torch::eye(3)).abs().max().item<double>(), 0.003);
}

TEST_F(ComposedLoaders, ARunOfTheFirstReleaseKeepsItsOrder) {
  const auto loader = counting(past_the_table, {.batch_size = 2, .shuffle = true});
  Recorder model;
  Trainer(logged({.max_steps = 1})).fit(model, loader);
  Recorder::take_seen();
  const fs::path file = fs::directory_iterator("runs/version_0/checkpoints")->path();
  Value saved = read_checkpoint(file);
  Value& progress = saved["fulmen"]["resume"]["progress"];
  Value::Dict older = progress.as_dict();
  ASSERT_EQ(
      std::erase_if(older, [](const auto& entry) { return entry.first == Value("shuffles_in_memory"); }), 1);
  progress = older;
  progress["elapsed"] = progress["evaluation_steps"] = 0;
  saved["fulmen"]["version"] = 1;
  write_checkpoint(saved, "older.ckpt");

  // A second resume is from a checkpoint of this release.
  Trainer(logged({.max_steps = 2, .run_name = "resumed"})).fit(model, loader, {.ckpt_path = "older.ckpt"});
  Trainer(logged({.max_steps = 3, .run_name = "resumed"})).fit(model, loader, {.ckpt_path = "last"});
  const std::uint64_t seed = detail::mix({from_value<std::uint64_t>(progress.at("seed")), 0});
  EXPECT_TRUE(
      torch::tensor(Recorder::take_seen()).equal(detail::permutation(past_the_table, seed).slice(0, 2, 6)));
}

TEST_F(ComposedLoaders, AModelMovesItsOwnBatches) {
  struct Mover : Adder {
    void transfer_batch_to_device(torch::Tensor& batch, Context& ctx) override {
      EXPECT_EQ(batch.scalar_type(), torch::kFloat);
      ctx.to_device(batch);
      EXPECT_EQ(batch.scalar_type(), torch::kDouble);
      batch = batch * 3;
      ++moved;
    }
    int moved = 0;
  } model;
  const torch::Tensor x = torch::ones({4});
  Trainer trainer(quiet({.max_epochs = 1, .num_sanity_val_steps = 0, .precision = Precision::fp64}));
  trainer.fit(model, tensor_loader(x), tensor_loader(x, {.batch_size = 2}));
  EXPECT_EQ(model.value(), 12);
  EXPECT_EQ(model.moved, 6);
  auto stepper = trainer.stepper(model);
  stepper.step(x);
  stepper.finish();
  EXPECT_EQ(model.value(), 15);
}

}  // namespace
}  // namespace fulmen::testing
