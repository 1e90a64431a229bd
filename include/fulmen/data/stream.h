#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include <ATen/core/Generator.h>

#include <fulmen/core/options.h>
#include <fulmen/data/loader.h>

// Loaders whose batches come one after another. Each rank runs a stream of its own.
namespace fulmen {

struct StreamOptions {
  /// Batches that a thread may make ahead. With 0, each is made on the training thread after the previous
  /// step, as a simulator that follows the model needs. State that a prefetching stream changes runs ahead
  /// of the checkpoint.
  Count prefetch = 0;
};

struct RangeOptions {
  /// Whether each rank has been given a part of its own. Otherwise all have the same range, and take its
  /// batches in turn.
  bool per_rank = false;
};

/// Which batch a stream is asked for.
struct StreamPosition {
  /// Counts from 0 in each epoch and each evaluation.
  std::int64_t batch_idx = 0;
  /// The epoch, from 0.
  std::int64_t epoch = 0;
  /// Seeded from the run's seed and the other fields, so a stream that draws from it resumes exactly.
  at::Generator generator = {};
  /// These say which rank asks, and of how many.
  int rank = 0;
  int world_size = 1;
};

namespace detail {

using Produce = std::function<std::optional<AnyBatch>(StreamPosition&)>;

SourcePtr stream_source(Produce produce, const StreamOptions& options, bool endless);
/// `restart` gives the function that yields one pass.
SourcePtr range_source(std::function<Produce()> restart, std::optional<std::int64_t> length,
                       const RangeOptions& options);

/// A counter that all loaders of the range at that address share.
std::shared_ptr<std::int64_t> passes_over(const void* range);

template <class Next>
auto call_stream(Next& next, StreamPosition& position) {
  if constexpr (std::invocable<Next&, StreamPosition&>) {
    return next(position);
  } else {
    return next();
  }
}

/// Whether it is one of LibTorch's loaders, which has one position for all of its iterators.
template <class Range>
concept TorchLoader = requires(Range& range) {
  range.options().workers;
  range.join();
};

/// Such a loader refuses a new pass while its workers have jobs of an unfinished one, and only a derived
/// class may drop those.
template <TorchLoader Range>
void drop_pending_jobs(Range& range) {
  struct Derived : Range {
    using Range::shuttle_;
  };
  (range.*&Derived::shuttle_).drain();
}

template <class Range>
auto shared_range_loader(const std::shared_ptr<Range>& range, const RangeOptions& options) {
  using Batch = std::decay_t<decltype(*range->begin())>;
  std::optional<std::int64_t> length;
  if constexpr (requires { range->size(); }) length = static_cast<std::int64_t>(range->size());
  const auto restart = [range, passes = passes_over(range.get())]() -> Produce {
    if constexpr (TorchLoader<Range>) {
      drop_pending_jobs(*range);
      ++*passes;
    }
    return [range, passes, pass = *passes, at = std::make_shared<decltype(range->begin())>(range->begin()),
            started = false](StreamPosition&) mutable -> std::optional<AnyBatch> {
      if (pass != *passes)
        throw Error(
            "range_loader: LibTorch's loader has begun another pass within this one; give training and "
            "validation a make_data_loader each");
      if (std::exchange(started, true)) ++*at;
      if (*at == range->end()) return std::nullopt;
      return AnyBatch::of<Batch>(**at);
    };
  };
  return Loader<Batch>(range_source(restart, length, options));
}

}  // namespace detail

/// Batches from `next()` or `next(StreamPosition&)`. If it returns a `std::optional`, an empty one ends the
/// epoch, and it is called again for the next. Otherwise the stream is endless.
template <class Next>
auto stream_loader(Next next, const StreamOptions& options = {}) {
  using Result = decltype(detail::call_stream(next, std::declval<StreamPosition&>()));
  constexpr bool endless = !detail::OptionalLike<Result>;
  using MaybeBatch = std::conditional_t<endless, std::optional<Result>, Result>;
  auto produce = [shared = std::make_shared<Next>(std::move(next))](StreamPosition& position) {
    MaybeBatch batch = detail::call_stream(*shared, position);
    return batch ? std::optional(detail::AnyBatch::of(std::move(*batch))) : std::nullopt;
  };
  return Loader<typename MaybeBatch::value_type>(detail::stream_source(std::move(produce), options, endless));
}

/// Batches from a range, or from the pointer that `torch::data::make_data_loader` returns. A temporary is
/// kept; anything else must outlive the loader. It cannot be resumed exactly.
template <class Range>
auto range_loader(Range&& range, const RangeOptions& options = {}) {
  using Held = std::remove_reference_t<Range>;
  std::shared_ptr<Held> held;
  if constexpr (std::is_lvalue_reference_v<Range>) {
    held = std::shared_ptr<Held>(std::shared_ptr<void>(), &range);
  } else {
    held = std::make_shared<Held>(std::forward<Range>(range));
  }
  if constexpr (requires { range.begin(); }) {
    return detail::shared_range_loader(held, options);
  } else {
    return detail::shared_range_loader(
        std::shared_ptr<std::remove_reference_t<decltype(**held)>>(held, &**held), options);
  }
}

}  // namespace fulmen
