#include "checkpoint/final_state.h"

#include "checkpoint/module_state.h"

namespace fulmen::detail {
namespace {

Value without(const Value& dict, const char* key) {
  Value::Dict kept = dict.as_dict();
  std::erase_if(kept, [&](const auto& entry) { return entry.first == Value(key); });
  return kept;
}

}  // namespace

Value FinalState::spot_check(const torch::nn::Module& model) const {
  const Value& own = lookup(checkpoint, "fulmen");
  Value::List watched = {module_state(model), lookup(own, "model_state")};
  if (const Value* states = checkpoint.find("callbacks")) watched.push_back(*states);
  if (const Value* ranks = lookup(own, "resume").find("ranks")) {
    for (const Value& rank : ranks->as_list()) watched.push_back(lookup(rank, "state"));
  }
  Value::List spots;
  Value(watched).for_each_tensor([&](const at::Tensor& tensor) {
    if (tensor.layout() != at::kStrided || tensor.is_meta()) return;
    const std::int64_t count = tensor.numel();
    spots.emplace_back(tensor.detach().flatten().slice(0, 0, count, (count / 64) + 1).cpu().clone());
  });
  return spots;
}

Value FinalState::completed(const torch::nn::Module& model, bool changed) const {
  Value whole = changed ? without(checkpoint, training_weights_key) : checkpoint;
  whole["state_dict"] = module_state(model);
  if (const Value* resume = whole.at("fulmen").find("resume"); resume != nullptr && changed) {
    whole["fulmen"]["resume"] = without(*resume, "weights");
  }
  return whole;
}

}  // namespace fulmen::detail
