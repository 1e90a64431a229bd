#include <fstream>

#include <c10/core/impl/VirtualGuardImpl.h>

#include <fulmen/c/fulmen.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/core/seed.h>
#include <fulmen/data/arrays.h>

#include "compute/device_checks/checks.h"
#include "frontends/recipe/model/file_model.h"

namespace fulmen::testing {
namespace {

constexpr const char* block_file = TEST_DATA "/exported/block.pt2";

/// A model of `Net`'s width, which drops nothing.
void add_block(Net& model) {
  const auto block = model.register_module(
      "block", load_exported(block_file, {.derive_evaluation = true, .recompute = {"norm"}}));
  block->named_children()["drop"]->eval();
  model.between = [block](const torch::Tensor& x) { return block->forward(x.slice(1, 0, 4)) + x; };
}

void check_exported(const std::string& name) {
  require_match(rig_for(name), 1, {.compile = true}, add_block);

  const auto final_loss = [&](Precision precision) {
    Net model;
    add_block(model);
    return Trainer(on(rig_for(name), {.precision = precision}))
        .fit(model, loader_of(64), loader_of(64))
        .metrics.at("val_loss");
  };
  const double exact = final_loss(Precision::fp32);
  for (const Precision precision : {Precision::bf16_mixed, Precision::fp16_mixed}) {
    if (!offers(name, precision)) continue;
    const double loss = final_loss(precision);
    require(loss != exact && loss < 1.5 * exact,
            detail::concat("the loss is ", loss, ", and in float32 ", exact));
  }
}

void check_exported_recurrent(const std::string& name) {
  const auto net = load_exported(TEST_DATA "/exported/recurrent.pt2", {.derive_evaluation = true});
  const StateDict expected = read_npz(TEST_DATA "/exported/recurrent.npz");
  net->eval();
  Net model;
  model.register_module("net", net);
  model.step = [&](const Example& /*batch*/, Context& ctx) {
    const std::vector<torch::Tensor> weights = net->named_children()["layers"]->parameters();
    require(!ctx.device().is_cuda() || weights.front().is_alias_of(weights.back()),
            "cuDNN has the weights in one block");
    const torch::Tensor output = net->forward(expected["x"].to(ctx.device()));
    require(output.cpu().allclose(expected["eval"], 0, 1e-4), "the output is PyTorch's");
    return output.sum();
  };
  const FitResult fit =
      Trainer(on(rig_for(name), {.allow_tf32 = false, .max_steps = 1})).fit(model, loader_of(4));
  require(fit.global_step == 1, "it trains in evaluation mode");
}

/// With arrays as NumPy has them, which need converting.
void check_no_waits_in_the_command(const std::string& name) {
  using detail::Loss;
  count_waits();
  const torch::Tensor x = torch::randn({80, 4}, torch::kDouble);
  struct Case {
    Loss loss;
    torch::Tensor target;
    std::vector<double> class_weights = {};
  };
  for (const auto& [loss, target, class_weights] :
       std::vector<Case>{{Loss::cross_entropy, torch::randint(3, {80}, torch::kInt), {1, 2, 3}},
                         {Loss::cross_entropy, x.softmax(1)},
                         {Loss::bce_with_logits, x.gt(0).to(torch::kDouble), {1, 2}},
                         {Loss::mse, x},
                         {Loss::l1, x.repeat({1, 2})}}) {
    detail::ModelOptions options;
    options.class_weights = class_weights;
    options.loss = loss;
    options.standardize = loss == Loss::mse;
    loss == Loss::l1 ? void(options.file = block_file) : void(options.mlp = std::vector<std::int64_t>{8});
    const detail::OptimizerConfig optimization;
    detail::FileModel model(options, optimization, detail::FileModel::Use::fit);
    const auto data = stream_loader([&x, y = target](const StreamPosition& at) {
      const std::int64_t first = 4 * at.batch_idx;
      return first < 80 ? std::optional(c::Batch{{x.narrow(0, first, 4)}, {y.narrow(0, first, 4)}})
                        : std::nullopt;
    });
    if (model.awaits_data()) model.fit_to(data, /*classes=*/0, /*has_prepared_inputs=*/false);
    Trainer trainer(on(rig_for(name), {.max_steps = 20}));
    forbid_waits(trainer);
    require(trainer.fit(model, data).global_step == 20, "the steps are taken");
  }
}

void check_command(const std::string& name) {
  const Example all = samples(64);
  write_npz(StateDict{{"x", all.data}, {"y", all.target.argmax(1)}}, "data.npz");
  const auto predictions_on = [&](const std::string& accelerator) {
    std::ofstream("config.yaml") << "seed: 0\nmodel: {mlp: [8], loss: cross_entropy, metrics: [f1]}\n"
                                 << "data: {train: data.npz, val: data.npz, predict: data.npz}\n"
                                 << "trainer: {max_epochs: 2, accelerator: " << accelerator
                                 << ", run_name: on_" << accelerator << "}\n";
    setenv("BACKEND", backend_of(accelerator).c_str(), 1);
    setenv("FULMEN", FULMEN_COMMAND, 1);
    for (const std::string stage : {"fit", "predict --output=scores.npz"}) {
      const std::string line = R"(LD_PRELOAD="$BACKEND" "$FULMEN" )" + stage + " --config config.yaml";
      require(std::system(line.c_str()) == 0, stage + " succeeds");  // NOLINT(bugprone-command-processor)
    }
    const torch::Tensor scores = read_npz("scores.npz")["output"].clone();
    fs::remove("scores.npz");
    return scores;
  };
  require(predictions_on(name).allclose(predictions_on("cpu"), 0, 1e-4), "the predictions are the CPU's");
}

/// A solver's handle on the last of the devices, for a model with dropout.
class Solver {
 public:
  Solver(const std::string& name, int device) {
    std::ofstream("solver.yaml") << "seed: 0\nmodel: {file: '" << block_file
                                 << "', loss: mse, derive_evaluation: true}\n"
                                 << "trainer: {deterministic: true, accelerator: " << name << ", devices: ["
                                 << device << "]}\n";
    fulmen_trainer* made = nullptr;
    must(fulmen_create(&made, "solver.yaml", nullptr, nullptr));
    handle_.reset(made);
  }

  double step() {
    const torch::Tensor x = samples(6).data;
    const torch::Tensor y = x.repeat({1, 2});
    const fulmen_array input{x.data_ptr(), FULMEN_FLOAT32, 2, x.sizes().data(), nullptr};
    const fulmen_array target{y.data_ptr(), FULMEN_FLOAT32, 2, y.sizes().data(), nullptr};
    double loss = 0;
    must(fulmen_step(handle_.get(), &input, 1, &target, 1, &loss));
    return loss;
  }

 private:
  static void must(int status) { require(status == FULMEN_OK, fulmen_last_error()); }

  std::unique_ptr<fulmen_trainer, void (*)(fulmen_trainer*)> handle_{nullptr, fulmen_destroy};
};

void check_solver(const std::string& name) {
  const c10::impl::VirtualGuardImpl devices(first_device(name).type());
  const at::Device last(devices.type(), static_cast<c10::DeviceIndex>(devices.deviceCount() - 1));
  torch::ones({1}, first_device(name)).cpu();  // The solver has its own work on the first.
  std::vector<double> alone;
  for (Solver solver(name, last.index()); alone.size() < 3;) alone.push_back(solver.step());

  seed_everything(5);
  const torch::Tensor own_draws = torch::rand({2, 4}, last)[0].cpu();
  seed_everything(5);
  std::array solvers = {Solver(name, last.index()), Solver(name, last.index())};
  for (std::size_t step = 0; step < alone.size(); ++step) {
    for (Solver& solver : solvers) require(solver.step() == alone[step], "a handle's dropout is its own");
    require(devices.getDevice().index() == 0, "the current device is the solver's");
    const torch::Tensor drawn = torch::rand({2, 4}, last)[0].cpu();
    require(step > 0 || drawn.equal(own_draws), "the solver's generator is as it was");
  }
}

}  // namespace

Checks frontend_checks() {
  return {{"command", check_command},
          {"exported", check_exported},
          {"exported_recurrent", check_exported_recurrent},
          {"no_waits_in_the_command", check_no_waits_in_the_command},
          {"solver", check_solver}};
}

}  // namespace fulmen::testing
