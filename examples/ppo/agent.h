#pragma once

#include <array>
#include <cmath>
#include <deque>
#include <numeric>

#include <fulmen/fulmen.h>

namespace ppo {

namespace nn = torch::nn;

/// The task of Barto, Sutton and Anderson (1983), cut off at 500 steps.
struct CartPole {
  std::array<float, 4> state = {};  // Position, velocity, angle and angular velocity.
  int steps = 0;
  FULMEN_FIELDS(state, steps)

  void reset() {
    for (float& value : state) value = (torch::rand({}).item<float>() - 0.5F) / 10;
    steps = 0;
  }

  /// Returns whether the pole has fallen or the cart has left the track.
  bool push(bool right) {
    auto& [x, speed, angle, spin] = state;
    const float drive = ((right ? 10.0F : -10.0F) + (0.05F * spin * spin * std::sin(angle))) / 1.1F;
    const float turn = ((9.8F * std::sin(angle)) - (std::cos(angle) * drive)) /
                       (0.5F * ((4.0F / 3) - (0.1F * std::cos(angle) * std::cos(angle) / 1.1F)));
    x += 0.02F * speed;
    speed += 0.02F * (drive - (0.05F * turn * std::cos(angle) / 1.1F));
    angle += 0.02F * spin;
    spin += 0.02F * turn;
    ++steps;
    return std::abs(x) > 2.4F || std::abs(angle) > 0.2095F;
  }

  torch::Tensor observe() const { return torch::tensor(at::ArrayRef<float>(state)); }
};

struct Experience {
  torch::Tensor state, action, log_chance, advantage, value;
  FULMEN_FIELDS(state, action, log_chance, advantage, value)
};

inline nn::Sequential network(int outputs) {
  nn::Sequential layers(nn::Linear(4, 64), nn::Tanh(), nn::Linear(64, 64), nn::Tanh(),
                        nn::Linear(64, outputs));
  return layers;
}

class Agent : public fulmen::Model<Experience> {
 public:
  Agent() {
    pole_.reset();
    register_state("pole", pole_, {.per_rank = true});
    register_state("rollout", rollout_, {.per_rank = true});
    register_state("due", due_, {.per_rank = true});
    register_state("returns", returns_, {.per_rank = true});
  }

  /// Of the last 20 episodes.
  double mean_return() const { return std::accumulate(returns_.begin(), returns_.end(), 0.0) / 20; }

  /// The chance of each action, and the worth of each state.
  std::vector<torch::Tensor> judge(const torch::Tensor& states) {
    return {actor_->forward(states).softmax(1), critic_->forward(states).squeeze(1)};
  }

  Experience next_batch() {
    if (due_.empty()) play();
    const torch::Tensor rows = due_.back();
    due_.pop_back();
    const auto pick = [&](const torch::Tensor& all) { return all.index_select(0, rows); };
    return {pick(rollout_.state), pick(rollout_.action), pick(rollout_.log_chance), pick(rollout_.advantage),
            pick(rollout_.value)};
  }

  torch::Tensor training_step(const Batch& batch, fulmen::Context& ctx) override {
    ctx.log("return", mean_return(), {.prog_bar = true});
    if (mean_return() >= 475) ctx.request_stop("the mean return has reached 475");
    const torch::Tensor ratio =
        (actor_->forward(batch.state).log_softmax(1).gather(1, batch.action).squeeze(1) - batch.log_chance)
            .exp();
    const torch::Tensor advantage =
        (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8);
    const torch::Tensor gain = torch::minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage);
    return torch::mse_loss(critic_->forward(batch.state).squeeze(1), batch.value) - gain.mean();
  }

  fulmen::Optimizers configure_optimizers(fulmen::Context& /*ctx*/) override {
    return torch::optim::Adam(parameters(), 5e-4);
  }

 private:
  /// Gathers a rollout with the present policy, and deals it into batches for ten passes.
  void play() {
    constexpr std::size_t length = 2048;
    constexpr float discount = 0.99F;
    constexpr float trace = 0.95F;
    const torch::NoGradGuard no_grad;
    const auto worth = [&] { return critic_->forward(pole_.observe()).item<float>(); };
    std::vector<Experience> steps;
    std::vector<bool> ends;
    while (steps.size() < length) {
      const torch::Tensor state = pole_.observe();
      const torch::Tensor log_chances = actor_->forward(state).log_softmax(0);
      const torch::Tensor action = log_chances.exp().multinomial(1);
      const float before = worth();
      const bool fallen = pole_.push(action.item<int>() == 1);
      const float surprise = 0.1F + (fallen ? 0 : discount * worth()) - before;  // Each step earns 0.1.
      steps.push_back(
          {state, action, log_chances[action.item<int>()], torch::tensor(surprise), torch::tensor(before)});
      ends.push_back(fallen || pole_.steps == 500);
      if (!ends.back()) continue;
      returns_.push_back(pole_.steps);
      if (returns_.size() > 20) returns_.pop_front();
      pole_.reset();
    }
    for (std::size_t i = length - 1; i-- > 0;) {
      if (!ends[i]) steps[i].advantage += discount * trace * steps[i + 1].advantage;
    }
    rollout_ = fulmen::collate(steps);
    rollout_.value += rollout_.advantage;
    for (int pass = 0; pass < 10; ++pass) {
      std::ranges::copy(torch::randperm(length).split(64), std::back_inserter(due_));
    }
  }

  nn::Sequential actor_ = register_module("actor", network(2));
  nn::Sequential critic_ = register_module("critic", network(1));
  CartPole pole_;
  Experience rollout_;
  std::vector<torch::Tensor> due_;
  std::deque<int> returns_;
};

}  // namespace ppo
