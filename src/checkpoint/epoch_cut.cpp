#include "checkpoint/epoch_cut.h"

#include <algorithm>
#include <cstring>
#include <map>

#include <c10/core/impl/COW.h>
#include <torch/types.h>

#include "formats/pickler.h"

namespace fulmen::detail {

EpochCut::EpochCut(const Value& checkpoint, const Value& param_groups, const std::vector<std::string>& savers)
    : weights_(checkpoint.at("state_dict")),
      resume_(deep_copy(checkpoint.at("fulmen").at("resume"))),
      model_state_(deep_copy(checkpoint.at("fulmen").at("model_state"))) {
  resume_["param_groups"] = deep_copy(param_groups);
  for (const auto& [key, state] : checkpoint.at("callbacks").as_dict()) {
    if (std::ranges::count(savers, key.as_string()) == 0) callbacks_.emplace_back(key, deep_copy(state));
  }
  std::map<const void*, at::Tensor> copies;  // Tied weights stay tied.
  weights_.for_each_tensor([&](at::Tensor& weight) {
    at::Tensor& copy = copies[weight.unsafeGetTensorImpl()];
    if (!copy.defined()) copy = copy_on_write(weight);
    weight = copy;
  });
}

at::Tensor EpochCut::copy_on_write(const at::Tensor& weight) {
  // Memory that is the user's own is not LibTorch's to share.
  if (!weight.is_cpu() || !weight.has_storage() ||
      !c10::impl::cow::has_simple_data_ptr(*weight.storage().unsafeGetStorageImpl())) {
    return deep_copy(weight).as_tensor();
  }
  at::Tensor copy = at::_lazy_clone(weight.detach());
  shared_.push_back({.live = weight.storage(), .copy = copy.storage(), .address = copy.storage().data()});
  return copy;
}

// A write has moved its weight to new memory. The weight gets its old address back, which a simulator may
// hold.
EpochCut::~EpochCut() {
  weights_ = {};
  for (auto& [live, copy, address] : shared_) {
    if (live.data() != address && copy.use_count() == 1 && copy.nbytes() == live.nbytes()) {
      std::memcpy(copy.mutable_data(), live.data(), live.nbytes());
      live.set_data_ptr_noswap(copy.set_data_ptr({}));
    }
    copy = {};
    live.mutable_data();  // Ends the sharing now, as that cannot be done within a parallel loop.
  }
}

void EpochCut::apply_to(Value& checkpoint) const {
  const auto same_shape = [](const auto& a, const auto& b) {
    return a.second.as_tensor().sizes() == b.second.as_tensor().sizes();
  };
  Value weights = checkpoint.at("state_dict");
  // The optimizers' state has followed a parameter that was resized, and there is no way back.
  if (!std::ranges::equal(weights.as_dict(), weights_.as_dict(), same_shape)) return;
  weights.for_each_tensor([](at::Tensor& tensor) { tensor = tensor.cpu(); });
  Value& own = checkpoint["fulmen"];
  own["resume"] = resume_;
  if (weights != weights_) own["resume"]["weights"] = weights_;
  own["model_state"] = model_state_;
  for (const auto& [key, state] : callbacks_) checkpoint["callbacks"][key.as_string()] = state;
}

}  // namespace fulmen::detail
