#include "checkpoint/ties.h"

#include <map>

namespace fulmen::detail {
namespace {

using ViewIdentity = std::pair<const void*, std::vector<std::int64_t>>;

ViewIdentity identity_of(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return {tensor.unsafeGetTensorImpl(), {}};
  std::vector<std::int64_t> view = {tensor.storage_offset(), static_cast<std::int64_t>(tensor.scalar_type()),
                                    tensor.is_conj() ? 1 : 0, tensor.is_neg() ? 1 : 0};
  view.insert(view.end(), tensor.sizes().begin(), tensor.sizes().end());
  view.insert(view.end(), tensor.strides().begin(), tensor.strides().end());
  return {tensor.storage().unsafeGetStorageImpl(), view};
}

}  // namespace

std::vector<std::vector<std::string>> tied_names(const StateDict& tensors) {
  std::vector<std::vector<std::string>> groups;
  std::map<ViewIdentity, std::size_t> places;
  for (const auto& item : tensors) {
    const auto [place, is_new] = places.try_emplace(identity_of(item.value()), groups.size());
    if (is_new) groups.emplace_back();
    groups[place->second].push_back(item.key());
  }
  return groups;
}

}  // namespace fulmen::detail
