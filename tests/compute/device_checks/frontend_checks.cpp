#include <bit>
#include <dlfcn.h>
#include <fstream>

#include <c10/core/StreamGuard.h>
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

  double step() const {
    const torch::Tensor x = samples(6).data;
    const torch::Tensor y = x.repeat({1, 2});
    double loss = 0;
    must(fulmen_step(handle(), described(x).data(), 1, described(y).data(), 1, &loss));
    return loss;
  }

  /// Each kind of call once, on arrays that it fills and reads on the `stream`. Returns the results.
  torch::Tensor use_every_call(const at::Device& place, std::optional<c10::Stream> stream = {}) const {
    c10::OptionalStreamGuard as_the_solver(stream);
    const torch::Tensor given = samples(6).data.to(place);
    const torch::Tensor x = torch::zeros_like(given);
    const torch::Tensor y = torch::zeros({6, 8}, place);
    const torch::Tensor dx = torch::zeros_like(given);
    std::vector<torch::Tensor> results;
    const auto call = [&](const std::function<int()>& work) {
      x.copy_(given * std::ssize(results) + 1);
      as_the_solver.reset();
      must(work());
      if (stream) as_the_solver.reset_stream(*stream);
      x.fill_(NAN);
      results.push_back(torch::cat({y, dx}, 1));
    };
    const auto [in, out, gradient] = std::tuple(described(x), described(y), described(dx));
    call([&] { return fulmen_register_state(handle(), "dx", gradient.data()); });
    call([&] { return fulmen_predict(handle(), in.data(), 1, out.data(), 1); });
    call([&] { return fulmen_step(handle(), in.data(), 1, out.data(), 1, nullptr); });
    call([&] { return fulmen_input_gradient(handle(), in.data(), 1, out.data(), 1, gradient.data(), 1); });
    call([&] { return fulmen_forward(handle(), in.data(), 1, out.data(), 1); });
    call([&] { return fulmen_backward(handle(), out.data(), 1); });
    call([&] { return fulmen_predict(handle(), in.data(), 1, out.data(), 1); });
    call([&] { return fulmen_save(handle(), "solver.ckpt"); });
    const Value rank = read_checkpoint("solver.ckpt").at("fulmen").at("resume").at("ranks").as_list().front();
    require(rank.at("state").at("SolverState").at("blocks").at("dx").as_tensor().equal(dx.cpu()),
            "the state is saved");
    return torch::stack(results).cpu();
  }

  fulmen_trainer* handle() const { return handle_.get(); }
  static void must(int status) { require(status == FULMEN_OK, fulmen_last_error()); }

 private:
  static std::array<fulmen_array, 1> described(const torch::Tensor& matrix) {
    const int type = FULMEN_FLOAT32 + (matrix.is_cpu() ? 0 : FULMEN_ON_DEVICE);
    return {{{matrix.data_ptr(), type, 2, matrix.sizes().data(), nullptr}}};
  }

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

/// The address of a stream that the driver has made, as a solver's would be.
c10::StreamId new_cuda_stream() {
  constexpr unsigned non_blocking = 1;
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  require(driver != nullptr, "CUDA's driver loads");
  const auto create = reinterpret_cast<int (*)(void**, unsigned)>(dlsym(driver, "cuStreamCreate"));
  void* stream = nullptr;
  require(create != nullptr && create(&stream, non_blocking) == 0, "the driver makes a stream");
  return std::bit_cast<c10::StreamId>(stream);
}

/// The solver's kernels run on a stream of its own, and the host waits for none of them.
void check_solver_on_device(const std::string& name) {
  const at::Device device = first_device(name);
  const torch::Tensor expected = Solver(name, 0).use_every_call(at::kCPU);
  require(expected.isfinite().all().item<bool>() && expected[-1].all().item<bool>(),
          "each call writes its results");
  require_error("set_stream", [&] { Solver(name, 0).use_every_call(device); });

  const c10::impl::VirtualGuardImpl streams(device.type());
  const c10::StreamId own =
      device.is_cuda() ? new_cuda_stream() : streams.getStreamFromGlobalPool(device).id();
  for (const c10::StreamId number : {c10::StreamId{0}, own}) {
    Solver solver(name, 0);
    Solver::must(fulmen_set_stream(solver.handle(), std::bit_cast<void*>(number)));
    const c10::Stream stream(c10::Stream::UNSAFE, device, number);
    require(solver.use_every_call(device, stream).equal(expected),
            "arrays on the device give the bits of the host's");
  }
}

}  // namespace

Checks frontend_checks() {
  return {{"command", check_command},
          {"exported", check_exported},
          {"exported_recurrent", check_exported_recurrent},
          {"no_waits_in_the_command", check_no_waits_in_the_command},
          {"solver", check_solver},
          {"solver_on_device", check_solver_on_device}};
}

}  // namespace fulmen::testing
