#include <numeric>
#include <random>
#include <thread>

#include <fulmen/data/combined.h>
#include <fulmen/data/stream.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Data = Sandbox;

template <class Batch>
std::vector<Batch> all_of(const Loader<Batch>& loader, std::int64_t epoch = 0) {
  std::vector<Batch> found;
  for (const Batch& batch : loader.epoch(epoch)) found.push_back(batch);
  return found;
}

TEST_F(Data, BadLoadersAreNamed) {
  EXPECT_ERROR("different lengths, float32[3] and float32[4, 2]",
               tensor_loader(torch::ones({3}), torch::ones({4, 2})));
  EXPECT_ERROR("the loader is empty", tensor_loader(torch::ones({0})));
  EXPECT_ERROR("batch_size is 0", loader_of(4, {.batch_size = 0}));
  EXPECT_ERROR("the sum of the fractions is 0.9", random_split(loader_of(4), {0.5, 0.4}));
  EXPECT_ERROR("the least weight is -1", weighted_loader(loader_of(2), torch::tensor({1, -1})));
  EXPECT_ERROR("pads them", all_of(dataset_loader(2, [](std::int64_t i) { return torch::ones({i + 1}); },
                                                  {.batch_size = 2})));
}

TEST_F(Data, OrderAndRandomnessIgnoreWorkersAndBatchSize) {
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed): the cases must repeat.
  const auto get = [](std::int64_t index, at::Generator& generator) {
    return torch::rand({}, generator, torch::kDouble) + index;
  };
  for (int round = 0; round < 20; ++round) {
    const std::int64_t size = 20 + static_cast<std::int64_t>(random() % 50);
    const auto pass = [&](std::int64_t epoch) {
      return torch::cat(all_of(
          dataset_loader(size, get,
                         {.batch_size = 1 + (random() % 9), .num_workers = random() % 4, .shuffle = true}),
          epoch));
    };
    EXPECT_TRUE(pass(round).equal(pass(round)));
    EXPECT_FALSE(pass(round).floor().equal(pass(round + 1).floor()));
    EXPECT_TRUE(std::get<0>(pass(round).to(torch::kLong).sort()).equal(torch::arange(size)));
  }
}

TEST_F(Data, WorkersLastAcrossEpochsAndPassExceptionsOn) {
  std::mutex mutex;
  std::set<std::int64_t> threads;
  bool broken = false;
  const auto get = [&](std::int64_t index) {
    static std::atomic<int> made = 0;
    thread_local const int id = made++;
    const std::scoped_lock lock(mutex);
    threads.insert(id);
    if (broken && index == 5) throw std::out_of_range("sample 5 is missing");
    return Example(torch::ones({4}), torch::ones({3}));
  };
  Net model;
  Trainer trainer(quiet({.max_epochs = 5}));
  trainer.fit(model, dataset_loader(8, get, {.num_workers = 2}));
  EXPECT_LE(threads.size(), 2);
  broken = true;
  EXPECT_THROW(trainer.fit(model, dataset_loader(8, get, {.num_workers = 2})), std::out_of_range);
}

struct Frame {
  torch::Tensor pixels;
  std::optional<torch::Tensor> depth;
  std::map<std::string, torch::Tensor> extras;
  FULMEN_FIELDS(pixels, depth, extras)
};

TEST_F(Data, TypedSamplesAreCollatedPartByPart) {
  const auto get = [](std::int64_t i) {
    return std::tuple(Frame{torch::ones({2}), std::nullopt, {{"k", torch::full({}, i)}}}, static_cast<int>(i),
                      std::string("name"), std::vector{0.5F, 1.5F});
  };
  const auto [frame, labels, names, pairs] =
      all_of(dataset_loader(5, get, {.batch_size = 3, .drop_last = true})).back();
  EXPECT_EQ(frame.pixels.sizes(), at::IntArrayRef({3, 2}));
  EXPECT_FALSE(frame.depth);
  EXPECT_TRUE(frame.extras.at("k").equal(torch::arange(3)) && labels.equal(torch::arange(3)));
  EXPECT_EQ(names.size(), 3);
  EXPECT_TRUE(pairs.at(1).equal(torch::full({3}, 1.5)));
  EXPECT_TRUE(
      all_of(tensor_loader(frame, {.batch_size = 2})).back().extras.at("k").equal(torch::tensor({2})));
}

TEST_F(Data, AStreamMakesNothingAhead) {
  Net model;
  std::int64_t made = 0;
  model.in_training = [&](Context& ctx) { EXPECT_EQ(made, ctx.global_step() + 1); };
  Trainer(quiet({.max_steps = 4})).fit(model, stream_loader([&] { return samples(++made); }));
  EXPECT_EQ(made, 4);
}

auto libtorchs_loader(std::size_t samples, std::size_t workers) {
  struct Set : torch::data::Dataset<Set> {
    explicit Set(std::size_t samples) : count(samples) {}
    Example get(std::size_t /*index*/) override { return {torch::ones({4}), torch::ones({3})}; }
    std::optional<std::size_t> size() const override { return count; }
    std::size_t count;
  };
  return torch::data::make_data_loader(Set(samples).map(torch::data::transforms::Stack<>()),
                                       torch::data::DataLoaderOptions(4).workers(workers));
}

TEST_F(Data, LibTorchsOwnLoaderStartsAnewAfterAPassThatWasCutShort) {
  const auto shared = libtorchs_loader(80, 2);
  const auto train = range_loader(shared);
  const auto val = range_loader(libtorchs_loader(80, 2));
  Net model;
  TrainerOptions options = quiet({.limit_train_batches = batches(3), .max_epochs = 2});
  options.num_sanity_val_steps = 2;
  EXPECT_EQ(Trainer(options).fit(model, train, val).global_step, 6);
  EXPECT_EQ(Trainer(quiet({.max_epochs = 1})).fit(model, train).global_step, 20);
  EXPECT_ERROR("a make_data_loader each", Trainer(quiet({.max_epochs = 1, .val_check_interval = batches(5)}))
                                              .fit(model, train, range_loader(shared)));
}

TEST_F(Data, LibTorchsOwnLoaderWorksAndSaysWhatItCannotDo) {
  const auto loader = range_loader(libtorchs_loader(10, 0));
  Net model;
  Trainer(logged({.max_steps = 4})).fit(model, loader, loader);
  EXPECT_EQ(Trainer(logged({.max_epochs = 2})).fit(model, loader, loader, {.ckpt_path = "last"}).global_step,
            6);
  EXPECT_EQ(said("cannot resume exactly"), 1);
  EXPECT_EQ(Trainer(quiet({.devices = 2, .max_epochs = 1})).fit(model, loader).global_step, 2);
}

TEST_F(Data, SplitsWeightsAndCombinations) {
  const auto all = tensor_loader(torch::arange(10), {.batch_size = 2});
  const auto [large, small] = random_split(all, {0.8, 0.2});
  EXPECT_TRUE(std::get<0>(torch::cat({torch::cat(all_of(large)), torch::cat(all_of(small))}).sort())
                  .equal(torch::arange(10)));

  const torch::Tensor weights = torch::tensor({0, 1, 0, 3, 0, 0, 0, 0, 0, 0});
  const torch::Tensor counts =
      torch::cat(all_of(weighted_loader(all, weights, {.num_samples = 4000}))).bincount({}, 10);
  EXPECT_TRUE(counts.to(torch::kFloat).allclose(weights * 1000.0, 0.1));
  EXPECT_EQ(
      all_of(weighted_loader(all, weights, {.num_samples = 2, .replacement = false}))[0].sum().item<int>(),
      4);

  const auto cycled = all_of(combined_loader(CombineMode::max_size_cycle, small, all));
  ASSERT_EQ(cycled.size(), 5);
  EXPECT_TRUE(std::get<0>(cycled[4]).equal(all_of(small)[0]) &&
              std::get<1>(cycled[4]).equal(torch::tensor({8, 9})));
  EXPECT_EQ(
      all_of(combined_loader(CombineMode::min_size, all, large, stream_loader([] { return 1; }))).size(), 4);
}

TEST_F(Data, ATensorThatHasShrunkIsAnError) {
  const torch::Tensor all = torch::ones({4, 2});
  const auto loader = tensor_loader(all, {.batch_size = 4});
  all.resize_({2, 2});
  EXPECT_ERROR("has shrunk", loader.epoch().begin());
  all.resize_({0, 2});
  EXPECT_ERROR("index", loader.epoch().begin());
}

TEST_F(Data, RowsOfAnyTensorAreGatheredAsByIndexSelect) {
  const torch::Tensor complex = torch::randn({7, 2}, torch::kComplexFloat);
  for (const torch::Tensor& all : {torch::randn({9, 2, 3}).slice(0, 2), torch::randn({3, 7}).t(),
                                   torch::randn({7}).gt(0), torch::ones({7, 0}), complex, complex.conj(),
                                   torch::randn({7, 100'000}), torch::randn({7}, torch::requires_grad())}) {
    for (const Example& batch :
         tensor_loader(all, torch::arange(7), {.batch_size = 3, .shuffle = true}).epoch()) {
      EXPECT_TRUE(batch.data.equal(all.index_select(0, batch.target)));
      EXPECT_EQ(batch.data.requires_grad(), all.requires_grad());
    }
  }
}

}  // namespace
}  // namespace fulmen::testing
