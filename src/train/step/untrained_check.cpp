#include "train/step/untrained_check.h"

#include <bit>

#include <fulmen/core/messages.h>

#include "base/core/scope.h"
#include "base/core/text.h"
#include "train/optim/parameters.h"

namespace fulmen::detail {

UntrainedCheck::~UntrainedCheck() {
  for (const auto& watched : watched_) watched->tensor.remove_hook(watched->hook);
}

bool UntrainedCheck::is_due(const Progress& at) {
  return std::has_single_bit(static_cast<std::uint64_t>(at.position.batches + 1));
}

void UntrainedCheck::look(const at::Tensor& loss, const std::vector<at::Tensor>& known) {
  std::ranges::copy(leaves_of(loss), std::back_inserter(suspects_));
  suspects_ = distinct(distinct(suspects_, known), cleared_);
}

void UntrainedCheck::in_backward(const std::function<void()>& pass) {
  const auto leave = set_for_scope(in_backward_, true);
  pass();
}

void UntrainedCheck::report(const torch::nn::Module& model,
                            const std::function<std::vector<at::Tensor>()>& trained) {
  if (!watched_.empty()) judge_watched(trained());
  std::erase_if(cleared_, [](const at::Tensor& tensor) { return tensor.use_count() == 1; });
  std::vector<std::string> names;
  for (const at::Tensor& suspect : distinct(std::exchange(suspects_, {}), cleared_)) {
    if (suspect.use_count() == 1 || !suspect.grad().defined()) continue;
    if (const std::optional<std::string> name = name_in(model, suspect)) {
      names.push_back(*name);
    } else if (!distinct({suspect}, model.buffers()).empty()) {
      watch(suspect);
    }
    cleared_.push_back(suspect);
  }
  if (names.empty()) return;
  rank_zero_warn(concat("these get gradients, but no optimizer holds them, so they are never trained: ",
                        join(names), "; give each to the optimizer, or freeze it"));
}

void UntrainedCheck::end_training() const {
  for (const auto& watched : watched_) {
    rank_zero_warn(concat("an unregistered ", tensor_text(watched->tensor),
                          " has got a gradient, and was never trained; register its layer, or freeze it"));
  }
}

void UntrainedCheck::watch(const at::Tensor& tensor) {
  Watched& watched = *watched_.emplace_back(std::make_unique<Watched>(tensor, tensor.detach().clone()));
  watched.hook = tensor.register_hook([this, &watched](const at::Tensor& /*gradient*/) {
    (in_backward_ ? watched.has_new_gradient : watched.is_differentiated) = true;
  });
}

void UntrainedCheck::judge_watched(const std::vector<at::Tensor>& trained) {
  std::vector<std::string> untrained;
  for (const auto& watched : std::exchange(watched_, {})) {
    const at::Tensor& tensor = watched->tensor;
    tensor.remove_hook(watched->hook);
    if (watched->is_differentiated || distinct({tensor}, trained).empty()) continue;
    if (!watched->has_new_gradient) {  // A later look may find it again.
      cleared_ = distinct(cleared_, {tensor});
    } else if (tensor.equal(watched->first_values)) {
      untrained.push_back(tensor_text(tensor));
    }
  }
  if (untrained.empty()) return;
  throw Error(
      "these tensors get gradients, but are neither registered nor in an optimizer, so they are never "
      "trained: ",
      join(untrained),
      "; register each layer with register_module and each tensor with register_parameter, or freeze "
      "it with set_requires_grad(false)");
}

}  // namespace fulmen::detail
