#include "train/step/untrained_check.h"

#include <bit>

#include <fulmen/core/messages.h>

#include "base/core/text.h"
#include "train/optim/parameters.h"

namespace fulmen::detail {

bool UntrainedCheck::is_due(const Progress& at) const {
  return !reported_ && std::has_single_bit(static_cast<std::uint64_t>(at.position.batches + 1));
}

void UntrainedCheck::look(const at::Tensor& loss, const std::vector<at::Tensor>& known) {
  std::ranges::copy(leaves_of(loss), std::back_inserter(suspects_));
  suspects_ = distinct(suspects_, known);
}

void UntrainedCheck::report(const torch::nn::Module& model) {
  std::vector<std::string> names;
  for (const at::Tensor& suspect : std::exchange(suspects_, {})) {
    if (suspect.use_count() == 1 || !suspect.grad().defined()) continue;
    names.push_back(name_in(model, suspect).value_or("an unregistered " + tensor_text(suspect)));
  }
  if (names.empty()) return;
  reported_ = true;
  rank_zero_warn(
      concat("these get gradients, but no optimizer holds them, so they are never trained: ", join(names),
             "; register each layer with register_module, give it to the optimizer, or freeze it"));
}

}  // namespace fulmen::detail
