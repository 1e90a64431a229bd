// Writes NAME.pt2 for models in C++, and NAME.pt with their weights and their results at other batch sizes.
#include <iostream>

#include "compute/capture/random_network.h"
#include "gpt/gpt.h"
#include "ppo/agent.h"
#include "resnet/resnet.h"

namespace {

using Tensors = std::vector<at::Tensor>;

template <class Function>
void save(const std::string& name, torch::nn::Module& model, const Function& function,
          const std::function<Tensors(std::int64_t)>& inputs_for,
          const fulmen::SaveExportedOptions& options = {}) {
  function(inputs_for(4));  // It moves the norms' statistics.
  fulmen::save_exported(model, function, inputs_for(2), name + ".pt2", options);
  model.eval();
  const torch::NoGradGuard no_grad;
  fulmen::Value::List calls;
  for (const std::int64_t samples : {1, 5, 13}) {
    const Tensors inputs = inputs_for(samples);
    calls.emplace_back(fulmen::Value::List{fulmen::to_value(inputs), fulmen::to_value(function(inputs))});
  }
  fulmen::Value::Dict weights;
  for (const auto& item : fulmen::state_dict(model)) weights.emplace_back(item.key(), *item);
  fulmen::write_checkpoint(fulmen::Value::Dict{{"calls", calls}, {"weights", weights}}, name + ".pt");
}

template <class Model>
void save_forward(const std::string& name, Model& model,
                  const std::function<at::Tensor(std::int64_t)>& input_for) {
  save(
      name, model, [&](const Tensors& in) { return model.forward(in[0]); },
      [&](std::int64_t n) { return Tensors{input_for(n)}; });
}

void save_lstm() {
  torch::nn::LSTM lstm(torch::nn::LSTMOptions(4, 6).num_layers(2).dropout(0.5).bidirectional(true));
  const auto step = [&](const Tensors& in) {
    const auto [output, state] = lstm(in[0], std::tuple(in[1], in[2]));
    return Tensors{output, std::get<0>(state), std::get<1>(state)};
  };
  const auto inputs_for = [](std::int64_t n) {
    return Tensors{torch::randn({7, n, 4}), torch::randn({4, n, 6}), torch::randn({4, n, 6})};
  };
  save("lstm", *lstm, step, inputs_for, {.batch_dimensions = {1, 1, 1}});
}

}  // namespace

int main() try {
  fulmen::seed_everything(0);
  resnet::Classifier classifier;
  save_forward("resnet", classifier, [](std::int64_t n) { return torch::rand({n, 1, 28, 28}); });
  gpt::Gpt writer(2, /*recompute=*/true);
  save_forward("gpt", writer,
               [](std::int64_t n) { return torch::randint(256, {n, gpt::context}, at::kLong); });
  ppo::Agent agent;
  save(
      "ppo", agent, [&](const Tensors& in) { return agent.judge(in[0]); },
      [](std::int64_t n) { return Tensors{torch::randn({n, 4})}; });
  save_lstm();
  for (int seed = 0; seed < 30; ++seed) {
    fulmen::testing::RandomNetwork net(seed);
    save_forward("random" + std::to_string(seed), net, [&](std::int64_t n) { return net.example(n); });
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
