// No public call gives a job another backend, so this test builds the run itself.
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <fulmen/callbacks/lambda.h>

#include "distributed/transport/rendezvous.h"
#include "support/support.h"
#include "train/loop/fit_loop.h"
#include "train/loop/trainer_state.h"

namespace fulmen::testing {
namespace {

using Traffic = Sandbox;

/// By collective: its calls, and the bytes of all the tensors that this rank gave to them.
using Counts = std::map<std::string, std::pair<std::int64_t, std::int64_t>>;

/// The backend of rank 0 in a job whose other ranks do just the same.
class CountingMirror final : public c10d::Backend {
  using Tensors = std::vector<at::Tensor>;
  using Work = c10::intrusive_ptr<c10d::Work>;

 public:
  CountingMirror(int size, Counts& counts) : c10d::Backend(0, size), counts_(counts) {}

  // NOLINTNEXTLINE(*-const-return-type)
  const std::string getBackendName() const override { return "a mirror"; }

  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const at::Tensor& tensor = tensors.front();
    if (tensor.scalar_type() == at::kLong && tensor.numel() == size_) {
      tensor.fill_(tensor[0].item());  // Each rank has put its length at its own place.
    } else if (options.reduceOp.op_ == c10d::ReduceOp::SUM) {
      tensor.mul_(size_);
    }
    return count("all-reduce", tensors);
  }
  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& /*options*/) override {
    return count("broadcast", tensors);
  }
  Work gather(std::vector<Tensors>& outputs, Tensors& inputs,
              const c10d::GatherOptions& /*options*/) override {
    for (const at::Tensor& theirs : outputs.front()) theirs.copy_(inputs.front().slice(0, 0, theirs.numel()));
    return count("gather", outputs.front());
  }
  Work _reduce_scatter_base(at::Tensor& own, at::Tensor& rows,
                            const c10d::ReduceScatterOptions& /*options*/) override {
    own.mul_(size_);
    return count("reduce-scatter", {rows});
  }
  Work allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::AllgatherOptions& /*options*/) override {
    for (const at::Tensor& theirs : outputs.front()) theirs.copy_(inputs.front());
    return count("all-gather", outputs.front());
  }

 private:
  Work count(const std::string& name, const Tensors& tensors) {
    struct Done final : c10d::Work {
      bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
    };
    ++counts_[name].first;
    for (const at::Tensor& tensor : tensors)
      counts_[name].second += static_cast<std::int64_t>(tensor.nbytes());
    return c10::make_intrusive<Done>();
  }

  Counts& counts_;
};

/// Its 2,048 parameters need no padding on 1,024 ranks.
struct Logging : Model<torch::Tensor> {
  torch::Tensor weight = register_parameter("weight", torch::ones({2048}));
  std::function<void(Context&)> extra;

  torch::Tensor training_step(const torch::Tensor& x, Context& ctx) override {
    torch::Tensor loss = (weight * x.mean()).square().mean();
    ctx.log("train_loss", loss, {.on_epoch = true, .on_step = true});
    if (ctx.global_step() % 2 == 0) ctx.log("now_and_then", 1);
    if (extra) extra(ctx);
    return loss;
  }
  Optimizers configure_optimizers(Context& /*ctx*/) override { return torch::optim::AdamW(parameters()); }
};

/// What rank 0 does from the start of the fourth step to that of the fifth.
Counts count_a_step(int ranks, TrainerOptions options, bool stream, const Hook& extra = nullptr) {
  struct Unwatched final : detail::Supervisor {
    void on_failure(const std::string& /*cause*/, bool /*announces*/) override {}
  } supervisor;
  Counts counts;
  Counts step;
  const detail::JobSettings settings{.network_interface = {}, .timeout = std::chrono::minutes(1)};
  detail::Placement place;
  place.world_size = place.num_nodes = ranks;
  detail::Connections job{.sockets = std::vector<detail::LineSocket>(ranks),
                          .store = c10::make_intrusive<c10d::HashStore>()};
  detail::Group group(place, settings, std::move(job), supervisor,
                      [&](const auto&) { return c10::make_intrusive<CountingMirror>(ranks, counts); });

  options.max_steps = 5;
  detail::TrainerState trainer(quiet(options));
  trainer.callbacks.push_back(
      std::make_shared<LambdaCallback>(LambdaCallbackOptions{.on_train_batch_start = [&](Context& ctx) {
        if (ctx.global_step() == 3) counts.clear();
        if (ctx.global_step() == 4) step = counts;
      }}));
  Logging model;
  model.extra = extra;
  const auto data = stream ? stream_of_ones(6) : ones(6L * ranks);
  detail::Run run({Stage::fit,
                   trainer.options,
                   trainer.participants(model, nullptr),
                   detail::plan_data(Loaders<torch::Tensor>(), data.detail_source()),
                   {}},
                  trainer.plan, group);
  detail::FitLoop(run).fit(run.open({}));
  return step;
}

constexpr std::int64_t exchange_bytes = 1024;
constexpr std::int64_t gradient_bytes = 2048L * 4;

TEST_F(Traffic, AStepCostsTheSameOnAnyNumberOfRanks) {
  for (const int ranks : {2, 32, 1024}) {
    SCOPED_TRACE(ranks);
    EXPECT_EQ(count_a_step(ranks, {}, false),
              Counts({{"all-reduce", {4, (3 * exchange_bytes) + gradient_bytes}}}));
    EXPECT_EQ(count_a_step(ranks, {}, true),
              Counts({{"all-reduce", {5, (4 * exchange_bytes) + gradient_bytes}}}));
    EXPECT_EQ(count_a_step(ranks, {.gradient_clip_val = 1, .shard = Shard::optimizer}, false),
              Counts({{"all-gather", {1, gradient_bytes}},
                      {"all-reduce", {6, 6 * exchange_bytes}},
                      {"reduce-scatter", {1, gradient_bytes}}}));
  }
}

TEST_F(Traffic, SoDoesOneWithAStopRequestThatIsHeldBackAndAMaximum) {
  const Hook extra = [](Context& ctx) {
    ctx.request_stop();
    ctx.log("greatest", 1, {.reduce_fx = Reduce::max});
  };
  for (const int ranks : {2, 32, 1024}) {
    EXPECT_EQ(count_a_step(ranks, {.min_steps = 5}, false, extra),
              Counts({{"all-reduce", {5, (3 * exchange_bytes) + gradient_bytes + 8}}}));
  }
}

TEST_F(Traffic, ASaveGathersOnce) {
  const Hook save = [](Context& ctx) { ctx.save_checkpoint("step.ckpt"); };
  const Counts few = count_a_step(2, {}, false, save);
  const Counts many = count_a_step(1024, {}, false, save);
  EXPECT_EQ(many.at("gather").first, 1);
  for (const auto& [name, count] : many) EXPECT_EQ(count.first, few.at(name).first) << name;
  EXPECT_EQ(many.at("broadcast"), few.at("broadcast"));
}

}  // namespace
}  // namespace fulmen::testing
