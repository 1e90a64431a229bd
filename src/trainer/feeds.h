#pragma once

#include "trainer/run.h"

// The loaders of a run, with the limits that the options put on them.
namespace fulmen::detail {

/// Asks for the loaders that the stage needs, and checks them against the options and across ranks.
/// Collective.
void open_feeds(Run& run);

/// This rank's batches in a pass that goes by way of `from`, if that is known.
std::optional<std::int64_t> length_of(const Run& run, const Feed& feed, const DataPosition& from = {});

/// The next batch of a feed that has been started, on the run's device.
std::optional<Share> next_share(Run& run, const Feed& feed);
void bring_to_device(const Run& run, const AnyBatch& batch);

std::vector<Feed> evaluation_feeds(Run& run, const std::vector<SourcePtr>& sources);

}  // namespace fulmen::detail
