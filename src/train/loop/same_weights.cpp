#include "train/loop/same_weights.h"

#include <iomanip>

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <torch/utils.h>

#include "base/core/binary.h"
#include "base/core/text.h"
#include "base/formats/tensors.h"
#include "distributed/comm/values.h"

namespace fulmen::detail {
namespace {

std::int64_t checksum_of(const at::Tensor& weight) {
  const at::Tensor plain = plain_tensor(weight.detach()).cpu();
  return crc32(bytes_of(plain.is_non_overlapping_and_dense() ? plain : plain.contiguous()));
}

bool round_alike(Group& group) {
  const std::string own = concat(at::get_cpu_capability(), ' ', at::get_num_threads());
  return group.exchange("the comparison of processors", {.claim = own}).unanimous;
}

/// Collective. Takes rank 0's values, unless a rank's are further from them than rounding explains.
bool settle_rounding(Group& group, const at::Tensor& weight) {
  const torch::NoGradGuard no_grad;
  const at::Tensor first = weight.detach().clone();
  broadcast_tensors(group, "the comparison of a weight", {first});
  const double tolerance = real_view(first).element_size() > 2 ? 1e-4 : 1e-2;
  const bool is_close = ((weight - first).abs().max() <= tolerance * first.abs().max()).item<bool>();
  if (on_any_rank(group, "the comparison of a weight", !is_close)) return false;
  weight.copy_(first);
  return true;
}

}  // namespace

void align_weights(Group& group, const torch::nn::Module& model) {
  if (group.size() == 1) return;
  std::vector<std::string> structure;
  std::vector<at::Tensor> tensors;
  for (const auto& item : state_dict(model)) {
    const bool frozen = !item->requires_grad() && is_fractional(*item);
    structure.push_back(
        concat(item.key(), " (", tensor_text(item.value()), frozen ? ", without gradient)" : ")"));
    tensors.push_back(item.value());
  }
  expect_agreement(group, "models", structure, "build the same model on every rank");
  broadcast_tensors(group, "the broadcast of weights", tensors);
}

void expect_same_weights(Group& group, const StateDict& weights, std::int64_t step) {
  std::vector<std::int64_t> own;
  std::string claim;
  for (const auto& weight : weights) append_number(claim, own.emplace_back(checksum_of(*weight)));
  const std::string name = concat("the comparison of ", weights.size(), " weights");
  if (group.exchange(name, {.claim = claim}).unanimous) return;

  const auto all =
      from_value<std::vector<std::vector<std::int64_t>>>(gather_from_ranks(group, name, to_value(own)));
  const bool may_round = !round_alike(group);
  for (std::size_t i = 0; i < own.size(); ++i) {
    const auto other = std::ranges::find_if(all, [&](const auto& theirs) { return theirs[i] != all[0][i]; });
    if (other == all.end() || (may_round && settle_rounding(group, *weights[i]))) continue;
    throw Error("the ranks have drifted apart: by step ", step, ", ", std::quoted(weights[i].key()),
                " differs between rank 0 and rank ", other - all.begin(),
                "; change a weight on every rank alike, or within ctx.on_rank_zero. If a layer changes it in "
                "forward, as Embedding does with max_norm, do that for all rows after the optimizer's step, "
                "or train on one rank");
  }
}

}  // namespace fulmen::detail
