#include <ATen/CPUGeneratorImpl.h>

#include <fulmen/data/stream.h>

#include "base/core/random.h"
#include "data/loaders/prefetcher.h"

namespace fulmen::detail {
namespace {

constexpr std::int64_t most_prefetch = 65536;

struct StreamSource final : Source {
  SourceTraits traits() const override { return kind; }
  std::optional<std::int64_t> length(const Pass&) const override { return batches; }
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

std::unique_ptr<Reader> StreamSource::open() const {
  return std::make_unique<StreamReader>(*this);
}

}  // namespace

SourcePtr stream_source(Produce produce, const StreamOptions& options, bool endless) {
  OptionCheck("stream_loader")
      .that(options.prefetch >= 0 && options.prefetch <= most_prefetch, "prefetch", options.prefetch,
            concat("from 0 to ", most_prefetch));
  auto source = std::make_shared<StreamSource>();
  source->restart = [produce = std::move(produce)] { return produce; };
  source->kind.endless = endless;
  source->prefetch = options.prefetch;
  return source;
}

SourcePtr range_source(std::function<Produce()> restart, std::optional<std::int64_t> length) {
  auto source = std::make_shared<StreamSource>();
  source->restart = std::move(restart);
  source->kind.opaque = true;
  source->batches = length;
  return source;
}

}  // namespace fulmen::detail
