#include <algorithm>

#include <fulmen/core/error.h>
#include <fulmen/data/combined.h>

#include "core/random.h"

namespace fulmen::detail {
namespace {

struct CombinedSource final : Source {
  SourceTraits traits() const override {
    return {
        .endless = std::ranges::all_of(parts, [](const SourcePtr& part) { return part->traits().endless; }),
        .opaque = std::ranges::any_of(parts, [](const SourcePtr& part) { return part->traits().opaque; })};
  }

  std::optional<std::int64_t> length(int world_size, DataPosition /*from*/) const override {
    return parts[leader(world_size)]->length(world_size, {});
  }

  /// The part whose length is that of the epoch.
  std::size_t leader(int world_size) const {
    const auto rank = [&](const SourcePtr& part) {
      const std::optional<std::int64_t> batches = part->length(world_size, {});
      return std::pair(!batches, batches.value_or(0) * (mode == CombineMode::min_size ? 1 : -1));
    };
    return static_cast<std::size_t>(std::ranges::min_element(parts, {}, rank) - parts.begin());
  }

  std::unique_ptr<Reader> open() const override;

  std::vector<SourcePtr> parts;
  CombineMode mode = CombineMode::min_size;
  std::function<AnyBatch(std::vector<AnyBatch>&)> join;
};

class CombinedReader final : public Reader {
 public:
  explicit CombinedReader(const CombinedSource& source) : source_(source) {
    for (const SourcePtr& part : source.parts) readers_.push_back(part->open());
  }

  void start(const Pass& pass) override {
    pass_ = pass;
    batch_ = pass.from.batches;
    for (std::size_t i = 0; i < readers_.size(); ++i) start_part(i);
  }

  std::optional<Share> next() override {
    const std::optional<std::int64_t> length = source_.length(pass_.world_size, {});
    if ((length && batch_ >= *length) || (pass_.limit && batch_ >= *pass_.limit)) return std::nullopt;
    Share combined;
    std::vector<AnyBatch> batches;
    for (std::size_t i = 0; i < readers_.size(); ++i) {
      if (batch_ > pass_.from.batches && batch_ % cycle_length(i) == 0) start_part(i);
      const std::optional<Share> share = readers_[i]->next();
      if (!share) return std::nullopt;
      batches.push_back(share->batch);
      if (i == source_.leader(pass_.world_size)) combined = *share;
    }
    ++batch_;
    combined.batch = source_.join(batches);
    return combined;
  }

 private:
  std::int64_t cycle_length(std::size_t part) const {
    return std::max<std::int64_t>(source_.parts[part]->length(pass_.world_size, {}).value_or(INT64_MAX), 1);
  }

  void start_part(std::size_t part) {
    const std::int64_t within = batch_ % cycle_length(part);
    Pass own = pass_;
    own.from = {.batches = within,
                .samples = within * source_.parts[part]->traits().batch_size * pass_.world_size};
    own.limit.reset();
    own.seed = mix({pass_.seed, part, static_cast<std::uint64_t>(batch_ / cycle_length(part))});
    readers_[part]->start(own);
  }

  const CombinedSource& source_;
  std::vector<std::unique_ptr<Reader>> readers_;
  Pass pass_;
  std::int64_t batch_ = 0;
};

std::unique_ptr<Reader> CombinedSource::open() const {
  return std::make_unique<CombinedReader>(*this);
}

}  // namespace

SourcePtr combined_source(std::vector<SourcePtr> parts, CombineMode mode,
                          std::function<AnyBatch(std::vector<AnyBatch>&)> join) {
  if (parts.empty()) throw Error("combined_loader: there are no loaders");
  for (const SourcePtr& part : parts) {
    if (mode == CombineMode::min_size || part->traits().endless || part->length(1, {})) continue;
    throw Error(
        "combined_loader: max_size_cycle needs to know each loader's length, and a finite stream has none; "
        "use min_size");
  }
  auto source = std::make_shared<CombinedSource>();
  source->parts = std::move(parts);
  source->mode = mode;
  source->join = std::move(join);
  return source;
}

}  // namespace fulmen::detail
