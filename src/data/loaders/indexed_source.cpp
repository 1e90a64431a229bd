// A loader of numbered samples has a dataset, the part of it that a split has left, a sampler and a
// transform.
#include <algorithm>
#include <cmath>
#include <numeric>

#include <ATen/ops/empty_native.h>
#include <c10/util/Type.h>

#include "base/core/random.h"
#include "base/core/text.h"
#include "data/loaders/prefetcher.h"
#include "data/loaders/samplers.h"

namespace fulmen::detail {
namespace {

constexpr std::int64_t most_workers = 1024;

IndexMap then(IndexMap first, IndexMap second) {
  if (!first || !second) return first ? first : second;
  return [first = std::move(first), second = std::move(second)](std::int64_t place) {
    return second(first(place));
  };
}

std::vector<std::int64_t> each_of(std::int64_t size, const IndexMap& map) {
  std::vector<std::int64_t> all(static_cast<std::size_t>(size));
  for (std::int64_t place = 0; std::int64_t& one : all) one = map(place++);
  return all;
}

struct IndexedSource final : Source {
  SourceTraits traits() const override { return sampler.traits; }
  std::int64_t fingerprint() const override {
    auto checksum = static_cast<std::uint64_t>(dataset.fingerprint ? dataset.fingerprint() : 0);
    if (const IndexMap member = members(false)) {  // The parts of a split are told apart by some of theirs.
      for (std::int64_t place = 0; place < size; place += 1 + (size / 64))
        checksum = mix({checksum, static_cast<std::uint64_t>(member(place))}) >> 32U;
    }
    return static_cast<std::int64_t>(checksum);
  }

  std::int64_t probe() const override {
    const IndexMap member = members(false);
    std::int64_t checksum = 0;
    for (std::int64_t place = 0; place < size; place += 1 + (size / 16))
      checksum = checksum_of(dataset.fetch(torch::tensor({member ? member(place) : place}), 0, {}), checksum);
    return checksum;
  }

  std::optional<std::int64_t> length(const Pass& pass) const override {
    const std::int64_t left = sampler.batches_left(pass);
    return pass.from.batches +
           ((options.drop_last && !pass.evaluates ? left : left + pass.world_size - 1) / pass.world_size);
  }

  std::unique_ptr<Reader> open() const override;

  /// The same, with batches that another sampler chooses.
  SourcePtr sampled_by(Sampler other) const {
    auto source = std::make_shared<IndexedSource>(*this);
    source->sampler = std::move(other);
    source->is_plain = false;
    return source;
  }

  Dataset dataset;
  LoaderOptions options;
  /// The loader's samples: how many, and their indices in the dataset. For all of it, that map is empty.
  std::int64_t size = 0;
  std::function<IndexMap(bool in_memory)> members = [](bool) { return IndexMap(); };
  Sampler sampler;
  bool is_plain = true;
  SampleTransform transform;
  std::uint64_t transforms = 0;
};

/// Makes one rank's batches of a pass, on any thread.
class IndexedPass : public std::enable_shared_from_this<IndexedPass> {
 public:
  IndexedPass(const IndexedSource& source, const Pass& pass)
      : source_(source),
        rank_(pass.rank),
        ranks_(pass.world_size),
        seed_(mix({pass.seed, static_cast<std::uint64_t>(pass.epoch)})),
        plan_(source.sampler.plan(pass, seed_)) {
    plan_.order = then(plan_.order, source.members(pass.shuffles_in_memory));
  }

  // The ranks take consecutive batches, which together are one process's batch of their sizes added up.
  RankBatch batch(std::int64_t step) const {
    const auto start = [&](int rank) { return plan_.start((step * ranks_) + rank); };
    const Span all{start(0), start(ranks_)};
    const Span stand_in{start(0), start(1)};
    RankBatch own = slice({start(rank_), start(rank_ + 1)}, all, stand_in);
    if (ranks_ == 1) return own;
    own.some_rank_is_empty = start(ranks_ - 1) == all.end;
    for (int rank = 1; rank < ranks_; ++rank)
      own.uneven = own.uneven || start(rank + 1) - start(rank) != stand_in.size();
    own.reslice = [self = shared_from_this(), all, stand_in](std::int64_t from, std::int64_t end,
                                                             std::int64_t of) {
      const std::int64_t each = all.size() / of;
      return self->slice({all.begin + (each * from), all.begin + (each * end)}, all, stand_in);
    };
    return own;
  }

 private:
  /// Places in the pass's order.
  struct Span {
    std::int64_t begin, end;
    std::int64_t size() const { return end - begin; }
  };

  at::Tensor indices_of(Span span) const {
    at::Tensor indices = at::native::empty_cpu({span.size()}, at::kLong);
    auto* index = indices.data_ptr<std::int64_t>();
    for (std::int64_t place = span.begin; place < span.end; ++place)
      *index++ = plan_.order ? plan_.order(place) : place;
    return indices;
  }

  RankBatch slice(Span own, Span all, Span stand_in) const {
    const at::Tensor indices = indices_of(own);
    const AnyBatch batch =
        source_.dataset.fetch(own.size() > 0 ? indices : indices_of(stand_in), seed_, source_.transform);
    return {.batch = batch,
            .indices = indices,
            .samples = own.size() > 0 ? batch.samples.value_or(own.size()) : 0,
            .total_samples = all.size(),
            .ranks = ranks_,
            .slices = all.size()};
  }

  const IndexedSource& source_;
  int rank_;
  int ranks_;
  std::uint64_t seed_;
  BatchPlan plan_;
};

class IndexedReader final : public Reader {
 public:
  explicit IndexedReader(const IndexedSource& source)
      : source_(source),
        batches_(source.options.num_workers, source.options.num_workers * source.options.prefetch_factor) {}

  void start(const Pass& pass) override {
    const std::int64_t all = source_.length(pass).value_or(0);
    batches_.start(
        [own = std::make_shared<IndexedPass>(source_, pass)](std::int64_t step) { return own->batch(step); },
        std::min(all, pass.limit.value_or(all)) - pass.from.batches, pass.device);
  }

  std::optional<RankBatch> next() override { return batches_.next(); }

 private:
  const IndexedSource& source_;
  Prefetcher batches_;
};

std::unique_ptr<Reader> IndexedSource::open() const {
  return std::make_unique<IndexedReader>(*this);
}

const IndexedSource& as_plain(const char* caller, const Source& source) {
  const auto* indexed = dynamic_cast<const IndexedSource*>(&source);
  if (indexed == nullptr || !indexed->is_plain) {
    throw Error(caller,
                " needs a tensor_loader, a dataset_loader or a part of one; split a loader first, and then "
                "give each part to one of weighted_loader, bucket_loader and batch_loader");
  }
  return *indexed;
}

/// Where each part begins and ends.
std::vector<std::pair<std::int64_t, std::int64_t>> bounds_of_parts(const char* caller, std::int64_t size,
                                                                   std::span<const double> fractions) {
  const OptionCheck check(caller);
  const double sum = std::accumulate(fractions.begin(), fractions.end(), 0.0);
  check.that(std::abs(sum - 1) < 1e-6, "the sum of the fractions", sum, "1");
  std::vector<std::pair<std::int64_t, std::int64_t>> bounds;
  double reached = 0;
  std::int64_t first = 0;
  for (const double part : fractions) {
    reached += part;
    const std::int64_t end = std::llround(reached / sum * static_cast<double>(size));
    check.that(end > first, "a fraction", part, concat("enough for one of the ", size, " samples"));
    bounds.emplace_back(std::exchange(first, end), end);
  }
  return bounds;
}

SourcePtr part_of(const IndexedSource& whole, std::uint64_t seed, std::int64_t first, std::int64_t end) {
  auto part = std::make_shared<IndexedSource>(whole);
  part->size = end - first;
  part->sampler = plain_sampler(part->size, whole.options);
  const bool large = is_large_split(whole.size);
  part->members = [usual = split_part(whole.size, seed, first, end, !large), outer = whole.members,
                   size = whole.size, large, seed, first, end](bool in_memory) {
    return then(large && in_memory ? split_part(size, seed, first, end, true) : usual, outer(in_memory));
  };
  return part;
}

}  // namespace

SourcePtr indexed_source(const char* name, Dataset dataset, const LoaderOptions& options) {
  const std::int64_t size = dataset.size;
  const OptionCheck check(name);
  check.that(size > 0, "the number of samples", size, "at least 1, or the loader is empty");
  check.at_least(1, "batch_size", options.batch_size);
  check.that(options.num_workers >= 0 && options.num_workers <= most_workers, "num_workers",
             options.num_workers, concat("from 0 to ", most_workers));
  check.at_least(1, "prefetch_factor", options.prefetch_factor);
  check.that(!options.drop_last || options.batch_size <= size, "batch_size", options.batch_size,
             concat("at most the ", size, " samples, or drop_last leaves the loader empty"));
  auto source = std::make_shared<IndexedSource>();
  source->dataset = std::move(dataset);
  source->options = options;
  // So that no product with the number of ranks or workers overflows.
  source->options.batch_size = std::min<std::int64_t>(options.batch_size, INT32_MAX);
  source->options.prefetch_factor = std::min<std::int64_t>(options.prefetch_factor, size);
  source->size = size;
  source->sampler = plain_sampler(size, source->options);
  return source;
}

std::vector<SourcePtr> split_source(const Source& source, std::span<const double> fractions,
                                    std::uint64_t seed) {
  const IndexedSource& whole = as_plain("random_split", source);
  if (whole.dataset.overlap > 0) return ranges_of_source(source, fractions, 0);
  std::vector<SourcePtr> parts;
  for (const auto& [first, end] : bounds_of_parts("random_split", whole.size, fractions))
    parts.push_back(part_of(whole, seed, first, end));
  return parts;
}

std::vector<SourcePtr> ranges_of_source(const Source& source, std::span<const double> fractions,
                                        std::int64_t gap) {
  const IndexedSource& whole = as_plain("ordered_split", source);
  const OptionCheck check("ordered_split");
  check.at_least(0, "gap", gap);
  gap = std::max(gap, whole.dataset.overlap);
  std::vector<SourcePtr> parts;
  for (const auto& [first, end] : bounds_of_parts("ordered_split", whole.size, fractions)) {
    auto part = std::make_shared<IndexedSource>(whole);
    part->size = end - first - (end < whole.size ? gap : 0);
    check.that(part->size > 0, "a part's size", end - first,
               concat("more than the ", gap, " samples that lie between parts"));
    part->sampler = plain_sampler(part->size, whole.options);
    part->members = [outer = whole.members, offset = first](bool in_memory) {
      return then([offset](std::int64_t place) { return offset + place; }, outer(in_memory));
    };
    parts.push_back(part);
  }
  return parts;
}

SourcePtr overlapping_source(const Source& source, std::int64_t overlap) {
  auto marked = std::make_shared<IndexedSource>(as_plain("token_loader", source));
  marked->dataset.overlap = overlap;
  return marked;
}

SourcePtr weighted_source(const Source& source, const at::Tensor& weights, const SamplingOptions& options) {
  const IndexedSource& plain = as_plain("weighted_loader", source);
  at::Tensor own = weights;
  if (plain.size < plain.dataset.size && weights.defined() && weights.dim() == 1 &&
      weights.size(0) == plain.dataset.size) {
    own = weights.cpu().index_select(0, torch::tensor(each_of(plain.size, plain.members(false)), at::kLong));
  }
  return plain.sampled_by(weighted_sampler(plain.size, own, options, plain.options));
}

SourcePtr bucket_source(const Source& source, const at::Tensor& lengths, const BucketOptions& options) {
  const IndexedSource& plain = as_plain("bucket_loader", source);
  const OptionCheck check("bucket_loader");
  check.that(lengths.defined() && lengths.dim() == 1 && lengths.size(0) == plain.dataset.size &&
                 at::isIntegralType(lengths.scalar_type(), /*includeBool=*/false),
             "lengths", tensor_text(lengths),
             concat("one whole number for each of the dataset's ", plain.dataset.size, " samples"));
  check.at_least(1, "max_tokens", options.max_tokens);
  const IndexMap length_of =
      then(plain.members(false), table_of(lengths.to(at::kCPU, at::kLong).contiguous()));
  std::vector<std::int64_t> own = each_of(plain.size, length_of);
  const auto [shortest, longest] = std::ranges::minmax(own);
  check.at_least(0, "the least length", shortest);
  const std::optional<std::int64_t> budget = options.max_tokens;
  check.that(longest <= budget.value_or(longest), "max_tokens", budget.value_or(0),
             concat("at least the greatest length, ", longest, ", or that sample fits no batch"));
  return plain.sampled_by(bucket_sampler(std::move(own), budget, plain.options));
}

SourcePtr listed_source(const Source& source, std::function<BatchIndices(std::int64_t)> batches) {
  const IndexedSource& plain = as_plain("batch_loader", source);
  return plain.sampled_by(list_sampler(plain.size, std::move(batches)));
}

SourcePtr transformed_source(const Source& source, const std::type_info& sample_type,
                             std::function<void(AnyBatch&, at::Generator&)> transform) {
  const auto* indexed = dynamic_cast<const IndexedSource*>(&source);
  if (indexed == nullptr) {
    throw Error(
        "transform_loader needs a loader of numbered samples; transform a stream in its own function, and "
        "the parts of a combined loader before you combine them");
  }
  if (const std::type_info& given = *indexed->dataset.sample_type; given != sample_type) {
    throw Error("transform_loader: the transform is for a ", c10::demangle(sample_type.name()),
                ", and a sample is a ", c10::demangle(given.name()), "; let it take and return that");
  }
  auto changed = std::make_shared<IndexedSource>(*indexed);
  // Each transform draws other numbers than the dataset and the transforms before it.
  changed->transform = [earlier = indexed->transform, own = std::move(transform),
                        number = ++changed->transforms](AnyBatch& sample, std::int64_t index,
                                                        std::uint64_t seed) {
    if (earlier) {
      earlier(sample, index, seed);
    } else {  // The sample may be a view of the dataset, and a transform may write to it.
      sample.for_each_tensor([](at::Tensor& tensor) { tensor = tensor.clone(); });
    }
    at::Generator generator;
    seed_sample(generator, mix({seed, number}), index);
    own(sample, generator);
  };
  return changed;
}

}  // namespace fulmen::detail
