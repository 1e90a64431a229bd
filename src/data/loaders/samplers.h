#pragma once

#include <fulmen/data/indexed.h>

#include "data/loaders/index_map.h"

// Samplers choose which of a loader's samples go into which batch. They know the samples by number alone.
namespace fulmen::detail {

/// What is left of a pass. The ranks take its batches in turn.
struct BatchPlan {
  /// It is empty for the loader's own order.
  IndexMap order;
  /// The place in that order where a batch starts, or the end if there are not that many.
  std::function<std::int64_t(std::int64_t batch)> start;
};

struct Sampler {
  SourceTraits traits;
  /// The batches of all ranks together that follow `pass.from`, and that are full if `drop_last` asks for it.
  std::function<std::int64_t(const Pass& pass)> batches_left;
  /// `seed` is that of the epoch.
  std::function<BatchPlan(const Pass& pass, std::uint64_t seed)> plan;
};

/// Each of `size` samples once.
Sampler plain_sampler(std::int64_t size, const LoaderOptions& options);

Sampler weighted_sampler(std::int64_t size, const at::Tensor& weights, const SamplingOptions& sampling,
                         const LoaderOptions& options);

/// `max_tokens`, if there is one, must be at least the greatest length.
Sampler bucket_sampler(std::vector<std::int64_t> lengths, std::optional<std::int64_t> max_tokens,
                       const LoaderOptions& options);

Sampler list_sampler(std::int64_t size, std::function<BatchIndices(std::int64_t)> batches);

}  // namespace fulmen::detail
