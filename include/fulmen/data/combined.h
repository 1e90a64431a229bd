#pragma once

#include <cstdint>
#include <functional>
#include <tuple>
#include <utility>
#include <vector>

#include <fulmen/data/loader.h>

namespace fulmen {

enum class CombineMode : std::uint8_t {
  /// The epoch is that of the longest loader, and shorter ones start again, in a new order. None may be a
  /// finite stream.
  max_size_cycle,
  /// It ends with the shortest.
  min_size,
};

namespace detail {
SourcePtr combined_source(std::vector<SourcePtr> parts, CombineMode mode,
                          std::function<AnyBatch(std::vector<AnyBatch>&)> join);
}

/// A tuple of one batch from each loader. Each rank gets the same fraction of every part. Where a part's
/// last batch is short, that can put several ranks' samples on one; `drop_last` avoids it.
template <class... Batches>
Loader<std::tuple<Batches...>> combined_loader(CombineMode mode, const Loader<Batches>&... loaders) {
  const auto join = [](std::vector<detail::AnyBatch>& parts) {
    auto part = parts.begin();
    return detail::AnyBatch::of(std::tuple<Batches...>{std::move((part++)->template as<Batches>())...});
  };
  return Loader<std::tuple<Batches...>>(detail::combined_source({loaders.detail_source()...}, mode, join));
}

}  // namespace fulmen
