// exported_steps MODEL CASE RESULT: does with a model from a file what test_exported.py does with the
// original. CASE has the inputs, the mode and the options.
#include <iostream>
#include <set>

#include <ATen/record_function.h>

#include <fulmen/fulmen.h>

namespace {

using fulmen::Value;

struct Subject : fulmen::Model<> {
  Subject(const std::filesystem::path& file, const Value& task)
      : net(register_module(
            "net",
            file.extension() == ".pt2"
                ? fulmen::load_exported(
                      file, {.derive_evaluation = task.at("derive_evaluation").as_bool(),
                             .evaluation_file = task.at("evaluation_file").as_string(),
                             .recompute = fulmen::from_value<std::vector<std::string>>(task.at("recompute"))})
                : fulmen::load_torchscript(file))),
        inputs(fulmen::from_value<std::vector<at::Tensor>>(task.at("inputs"))) {
    net->train(task.at("training").as_bool());
    if (task.at("type").as_string() == "float64") net->to(at::kDouble);
    if (task.at("type").as_string() == "bfloat16") net->to(at::kBFloat16);
  }

  at::Tensor training_step(const Batch& /*batch*/, fulmen::Context& ctx) override {
    torch::manual_seed(ctx.global_step());
    Value::List outputs;
    at::Tensor loss = torch::zeros({});
    for (const at::Tensor& output : net->run(inputs)) {
      if (!output.defined()) continue;
      outputs.emplace_back(output.detach().clone());
      if (output.is_floating_point()) loss = loss + output.sin().mean();
    }
    if (ctx.global_step() == 0) result["outputs"] = outputs;
    return loss;
  }

  void on_after_backward(fulmen::Context& ctx) override {
    if (ctx.global_step() > 0) return;
    result["gradients"] = Value::Dict();
    for (const auto& parameter : net->named_parameters()) {
      if (parameter->grad().defined()) result["gradients"][parameter.key()] = parameter->grad().clone();
    }
  }

  fulmen::Optimizers configure_optimizers(fulmen::Context& /*ctx*/) override {
    return torch::optim::SGD(parameters(), torch::optim::SGDOptions(1e-3).momentum(0.9));
  }

  std::shared_ptr<fulmen::ExportedModule> net;
  std::vector<at::Tensor> inputs;
  Value result = Value::Dict();
};

/// Names each of Fulmen's kernels once, when it has served.
std::unique_ptr<at::ObserverContext> name_kernel(const at::RecordFunction& mark) {
  static std::set<std::string> named;
  if (named.insert(mark.name()).second) std::cerr << mark.name() << '\n';
  return nullptr;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) return 2;
  const Value task = fulmen::read_checkpoint(argv[2]);
  Subject model(argv[1], task);
  fulmen::Trainer trainer({.accelerator = "cpu",
                           .compile = task.at("compile").as_bool(),
                           .enable_checkpointing = false,
                           .enable_model_summary = false,
                           .enable_progress_bar = false,
                           .logger = false,
                           .max_steps = 10});
  at::addThreadLocalCallback(at::RecordFunctionCallback(name_kernel).scopes({at::RecordScope::USER_SCOPE}));
  trainer.fit(model, fulmen::tensor_loader(torch::zeros({10}), torch::zeros({10})));
  model.result["state"] = Value::Dict();
  for (const auto& item : fulmen::state_dict(*model.net)) model.result["state"][item.key()] = item.value();
  fulmen::write_checkpoint(model.result, argv[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
