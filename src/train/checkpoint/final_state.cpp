#include "train/checkpoint/final_state.h"

#include "base/core/snapshot.h"
#include "train/checkpoint/module_state.h"

namespace fulmen::detail {

Value FinalState::sample_weights(const torch::nn::Module& model) const {
  const Value& own = lookup(checkpoint, "fulmen");
  Value::List watched = {module_state(model), lookup(own, "model_state")};
  if (const Value* states = checkpoint.find("callbacks")) watched.push_back(*states);
  if (const Value* ranks = lookup(own, "resume").find("ranks")) {
    for (const Value& rank : ranks->as_list()) watched.push_back(lookup(rank, "state"));
  }
  Value::List sampled_weights;
  Value(watched).for_each_tensor([&](const at::Tensor& tensor) {
    if (tensor.layout() != at::kStrided || tensor.is_meta()) return;
    const std::int64_t count = tensor.numel();
    sampled_weights.emplace_back(
        tensor.detach().flatten().slice(0, 0, count, (count / 64) + 1).cpu().clone());
  });
  return sampled_weights;
}

Value FinalState::completed(const torch::nn::Module& model, bool changed) const {
  Value whole = changed ? without(checkpoint, {training_weights_key}) : checkpoint;
  whole["state_dict"] = module_state(model);
  if (const Value* resume = whole.at("fulmen").find("resume"); resume != nullptr && changed) {
    whole["fulmen"]["resume"] = without(*resume, {"weights"});
  }
  return whole;
}

}  // namespace fulmen::detail
