#include <map>
#include <mutex>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>

#include <fulmen/data/stream.h>

#include "base/core/random.h"
#include "data/loaders/prefetcher.h"

namespace fulmen::detail {
namespace {

constexpr std::int64_t most_prefetch = 65536;

struct StreamSource final : Source {
  SourceTraits traits() const override { return kind; }
  std::optional<std::int64_t> length(const Pass& pass) const override {
    return batches && !kind.is_per_rank ? (*batches + pass.world_size - 1) / pass.world_size : batches;
  }
  std::unique_ptr<Reader> open() const override;

  std::function<Produce()> restart;
  SourceTraits kind;
  std::optional<std::int64_t> batches;
  std::int64_t prefetch = 0;
};

class StreamReader final : public Reader {
 public:
  // One worker at most: a stream's batches are made in order.
  explicit StreamReader(const StreamSource& source)
      : source_(source), batches_(source.prefetch > 0 ? 1 : 0, source.prefetch) {}

  void start(const Pass& pass) override {
    Produce produce = source_.restart();
    bool ended = false;
    if (source_.kind.opaque) {  // The only way into the middle of a range is through its start.
      StreamPosition unused;
      for (std::int64_t i = 0; i < pass.from.batches && !ended; ++i) ended = !produce(unused);
    }
    auto make = [produce, pass, ended](std::int64_t number) mutable -> std::optional<RankBatch> {
      if (ended) return std::nullopt;
      StreamPosition position = locate(pass, pass.from.batches + number);
      const std::optional<AnyBatch> batch = produce(position);
      ended = !batch;
      if (!batch) return std::nullopt;
      return counted_batch(*batch, pass.counts_first_tensor);
    };
    batches_.start(std::move(make),
                   pass.limit ? std::optional(*pass.limit - pass.from.batches) : std::nullopt, pass.device);
  }

  std::optional<RankBatch> next() override { return batches_.next(); }

 private:
  static StreamPosition locate(const Pass& pass, std::int64_t batch_idx) {
    const std::uint64_t seed =
        mix({pass.seed, static_cast<std::uint64_t>(pass.epoch), static_cast<std::uint64_t>(batch_idx),
             static_cast<std::uint64_t>(pass.rank)});
    return {.batch_idx = batch_idx,
            .epoch = pass.epoch,
            .generator = at::detail::createCPUGenerator(seed),
            .rank = pass.rank,
            .world_size = pass.world_size};
  }

  const StreamSource& source_;
  Prefetcher batches_;
};

/// Every rank reads the whole range, and keeps one batch of each step.
class SharedRangeReader final : public Reader {
 public:
  explicit SharedRangeReader(const StreamSource& source) : source_(source), alone_(source) {}

  void start(const Pass& pass) override {
    pass_ = pass;
    if (pass.world_size == 1) {
      alone_.start(pass);
      return;
    }
    {
      const FixedSeed alike(mix({pass.seed, static_cast<std::uint64_t>(pass.epoch)}));  // For its sampler.
      produce_ = source_.restart();
      first_ = produce_(unused_);
    }
    has_ended_ = !first_;
    if (pass.compare_ranges) pass.compare_ranges(first_ ? checksum_of(*first_) : 0);
    samples_ = 0;
    for (step_ = 0; step_ < pass.from.batches && next();) {
    }
  }

  std::optional<RankBatch> next() override {
    if (pass_.world_size == 1) return alone_.next();
    if (step_++ >= pass_.limit.value_or(INT64_MAX)) return std::nullopt;
    std::optional<RankBatch> own;
    for (int rank = 0; rank < pass_.world_size && !has_ended_; ++rank) {
      const std::optional<AnyBatch> batch = first_ ? std::exchange(first_, {}) : produce_(unused_);
      has_ended_ = !batch;
      if (!batch) break;
      RankBatch counted = counted_batch(*batch, pass_.counts_first_tensor);
      const std::int64_t first = std::exchange(samples_, samples_ + counted.samples);
      if (rank != 0 && rank != pass_.rank) continue;
      // The range may reuse its memory for the batches that follow.
      counted.batch.for_each_tensor([](at::Tensor& tensor) { tensor = tensor.clone(); });
      counted.indices = at::arange(first, samples_, at::kLong);
      own = rank == pass_.rank ? std::move(counted) : RankBatch{.batch = counted.batch};
    }
    return own;
  }

 private:
  const StreamSource& source_;
  StreamReader alone_;
  Pass pass_;
  Produce produce_;
  StreamPosition unused_;
  std::optional<AnyBatch> first_;
  bool has_ended_ = false;
  std::int64_t step_ = 0;
  std::int64_t samples_ = 0;
};

std::unique_ptr<Reader> StreamSource::open() const {
  if (kind.is_per_rank) return std::make_unique<StreamReader>(*this);
  return std::make_unique<SharedRangeReader>(*this);
}

}  // namespace

SourcePtr stream_source(Produce produce, const StreamOptions& options, bool endless) {
  OptionCheck("stream_loader")
      .that(options.prefetch >= 0 && options.prefetch <= most_prefetch, "prefetch", options.prefetch,
            concat("from 0 to ", most_prefetch));
  auto source = std::make_shared<StreamSource>();
  source->restart = [produce = std::move(produce)] { return produce; };
  source->kind.endless = endless;
  source->kind.is_per_rank = true;
  source->prefetch = options.prefetch;
  return source;
}

std::shared_ptr<std::int64_t> passes_over(const void* range) {
  static std::mutex mutex;
  static std::map<const void*, std::weak_ptr<std::int64_t>> counters;
  const std::scoped_lock lock(mutex);
  std::erase_if(counters, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<std::int64_t> counter = counters[range].lock();
  if (!counter) counters[range] = counter = std::make_shared<std::int64_t>();
  return counter;
}

SourcePtr range_source(std::function<Produce()> restart, std::optional<std::int64_t> length,
                       const RangeOptions& options) {
  auto source = std::make_shared<StreamSource>();
  source->restart = std::move(restart);
  source->kind.is_per_rank = options.per_rank;
  source->kind.opaque = true;
  source->batches = length;
  return source;
}

}  // namespace fulmen::detail
