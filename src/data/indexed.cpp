#include <algorithm>
#include <cmath>
#include <numeric>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/as_strided_native.h>

#include <fulmen/data/indexed.h>

#include "core/messages.h"
#include "core/random.h"
#include "core/text.h"
#include "data/prefetcher.h"

namespace fulmen {
namespace detail {
namespace {

constexpr std::int64_t most_workers = 1024;
constexpr std::size_t small_batch_bytes = 1U << 20U;

/// `narrow`, without the bookkeeping that autograd does for a view.
at::Tensor part_of(const at::Tensor& row, std::int64_t first, std::int64_t count) {
  return at::native::as_strided_tensorimpl(row, {count}, {1}, row.storage_offset() + first);
}

template <class... Types>
void throw_if_one_of(const std::exception& error, const std::string& place) {
  ((typeid(error) == typeid(Types) ? throw Types(place + ": " + error.what()) : void()), ...);
}

class IndexedSource final : public Source {
 public:
  IndexedSource(at::Tensor indices, Fetch fetch, const LoaderOptions& options)
      : indices_(std::move(indices)), fetch_(std::move(fetch)), options_(options) {}

  SourceTraits traits() const override { return {.batch_size = options_.batch_size, .samples = size()}; }

  std::optional<std::int64_t> length(int world_size, const DataPosition& from) const override {
    const std::int64_t whole = options_.batch_size * world_size;
    const std::int64_t left = std::max<std::int64_t>(size() - from.samples, 0);
    return from.batches + (left / whole) + (!options_.drop_last && left % whole > 0 ? 1 : 0);
  }

  std::unique_ptr<Reader> open() const override { return std::make_unique<IndexedReader>(*this); }

  std::int64_t size() const { return draw_ ? drawn_ : indices_.numel(); }
  bool draws() const { return static_cast<bool>(draw_); }

  /// `draw` gives the places of `count` samples, from a seed.
  SourcePtr drawing(std::int64_t count, std::function<at::Tensor(std::uint64_t)> draw) const {
    auto source = std::make_shared<IndexedSource>(*this);
    source->drawn_ = count;
    source->draw_ = std::move(draw);
    return source;
  }

  SourcePtr subset(const at::Tensor& places) const {
    return std::make_shared<IndexedSource>(indices_.index_select(0, places), fetch_, options_);
  }

 private:
  class IndexedReader final : public Reader {
   public:
    explicit IndexedReader(const IndexedSource& source)
        : source_(source),
          batches_(source.options_.num_workers,
                   source.options_.num_workers * source.options_.prefetch_factor) {}

    void start(const Pass& pass) override {
      const std::uint64_t seed = mix({pass.seed, static_cast<std::uint64_t>(pass.epoch)});
      at::Tensor order = source_.indices_;
      if (source_.draw_) {
        order = order.index_select(0, source_.draw_(pass.shuffle ? seed : pass.seed));
      } else if (pass.shuffle && source_.options_.shuffle) {
        order = order.index_select(0, permutation(order.numel(), seed));
      }
      const std::int64_t all = source_.length(pass.world_size, pass.from).value_or(0);
      batches_.start([this, pass, order,
                      seed](std::int64_t number) { return source_.rank_batch(pass, order, seed, number); },
                     std::min(all, pass.limit.value_or(all)) - pass.from.batches);
    }

    std::optional<RankBatch> next() override { return batches_.next(); }

   private:
    const IndexedSource& source_;
    Prefetcher batches_;
  };

  // The ranks take consecutive slices of the batch that one process would get with their sizes added up.
  RankBatch rank_batch(const Pass& pass, const at::Tensor& order, std::uint64_t seed,
                       std::int64_t number) const {
    const std::int64_t each = options_.batch_size;
    const std::int64_t first = pass.from.samples + (number * each * pass.world_size);
    const std::int64_t total = std::min(each * pass.world_size, size() - first);
    const std::int64_t begin = std::min(pass.rank * each, total);
    const at::Tensor all = part_of(order, first, total);
    RankBatch own = slice(all, seed, begin, std::min(begin + each, total));
    if (pass.world_size == 1) return own;
    own.some_rank_is_empty = total <= (pass.world_size - 1) * each;
    own.uneven = total < each * pass.world_size;
    own.recut = [this, all, seed](std::int64_t from, std::int64_t end, std::int64_t of) {
      return slice(all, seed, all.numel() / of * from, all.numel() / of * end);
    };
    return own;
  }

  RankBatch slice(const at::Tensor& all, std::uint64_t seed, std::int64_t begin, std::int64_t end) const {
    const at::Tensor own = end - begin == all.numel() ? all : part_of(all, begin, end - begin);
    const AnyBatch batch = fetch_(
        begin < end ? own : part_of(all, 0, std::min<std::int64_t>(all.numel(), options_.batch_size)), seed);
    return {.batch = batch,
            .indices = own,
            .samples = begin < end ? batch.samples.value_or(end - begin) : 0,
            .total_samples = all.numel(),
            .slices = all.numel()};
  }

  at::Tensor indices_;
  Fetch fetch_;
  LoaderOptions options_;
  std::function<at::Tensor(std::uint64_t)> draw_;
  std::int64_t drawn_ = 0;
};

const IndexedSource& as_indexed(const char* caller, const Source& source) {
  const auto* indexed = dynamic_cast<const IndexedSource*>(&source);
  if (indexed == nullptr || indexed->draws()) {
    throw Error(caller, " needs a tensor_loader, a dataset_loader or a part of one");
  }
  return *indexed;
}

}  // namespace

SourcePtr indexed_source(const char* name, std::int64_t size, Fetch fetch, const LoaderOptions& options) {
  const OptionCheck check(name);
  check.that(size > 0, "the number of samples", size, "at least 1, or the loader is empty");
  check.at_least(1, "batch_size", options.batch_size);
  check.that(options.num_workers >= 0 && options.num_workers <= most_workers, "num_workers",
             options.num_workers, concat("from 0 to ", most_workers));
  check.at_least(1, "prefetch_factor", options.prefetch_factor);
  check.that(!options.drop_last || options.batch_size <= size, "batch_size", options.batch_size,
             concat("at most the ", size, " samples, or drop_last leaves the loader empty"));
  LoaderOptions bounded = options;  // So that no product with the number of ranks or workers overflows.
  bounded.batch_size = std::min<std::int64_t>(options.batch_size, INT32_MAX);
  bounded.prefetch_factor = std::min<std::int64_t>(options.prefetch_factor, size);
  return std::make_shared<IndexedSource>(torch::arange(size, torch::kLong), std::move(fetch), bounded);
}

std::vector<SourcePtr> split_source(const Source& source, std::span<const double> fractions,
                                    std::uint64_t seed) {
  const IndexedSource& indexed = as_indexed("random_split", source);
  const OptionCheck check("random_split");
  const double sum = std::accumulate(fractions.begin(), fractions.end(), 0.0);
  check.that(std::abs(sum - 1) < 1e-6, "the sum of the fractions", sum, "1");

  const std::int64_t size = indexed.size();
  const at::Tensor order = permutation(size, seed);
  std::vector<SourcePtr> parts;
  double reached = 0;
  std::int64_t first = 0;
  for (const double part : fractions) {
    reached += part;
    const std::int64_t end = std::llround(reached / sum * static_cast<double>(size));
    check.that(end > first, "a fraction", part, concat("enough for one of the ", size, " samples"));
    parts.push_back(indexed.subset(std::get<0>(order.slice(0, first, end).sort())));
    first = end;
  }
  return parts;
}

SourcePtr weighted_source(const Source& source, const at::Tensor& weights, const SamplingOptions& options) {
  const IndexedSource& indexed = as_indexed("weighted_loader", source);
  const OptionCheck check("weighted_loader");
  check.that(weights.defined() && weights.dim() == 1 && weights.size(0) == indexed.size(), "weights",
             tensor_text(weights), concat("one number for each of the ", indexed.size(), " samples"));
  const at::Tensor chances = weights.detach().to(at::kCPU, at::kDouble, false, /*copy=*/true);
  check.at_least(0, "the least weight", chances.min().item<double>());
  const auto total = chances.sum().item<double>();
  check.that(total > 0 && std::isfinite(total), "the sum of the weights", total, "finite and above 0");
  const std::int64_t count = options.num_samples.value_or(indexed.size());
  const auto possible = chances.count_nonzero().item<std::int64_t>();
  check.at_least(1, "num_samples", count);
  check.that(options.replacement || count <= possible, "num_samples", count,
             concat("at most the ", possible, " that have weight, without replacement"));

  // Not `multinomial`, which stops at 2^24 samples.
  return indexed.drawing(count, [chances, count, replacement = options.replacement](std::uint64_t seed) {
    const at::Generator generator = at::detail::createCPUGenerator(seed);
    if (!replacement) {
      return std::get<1>((torch::empty_like(chances).exponential_(1, generator) / chances)
                             .topk(count, 0, /*largest=*/false));
    }
    const at::Tensor edges = chances.cumsum(0);
    return at::searchsorted(edges, (1 - torch::rand({count}, generator, torch::kDouble)) * edges[-1]);
  });
}

at::Tensor gather_rows(const at::Tensor& all, const at::Tensor& indices) {
  if (!all.is_cpu()) {  // An ordinary copy of the indices would wait for the device.
    const at::Tensor source = all.is_cuda() ? indices.pin_memory() : indices;
    return all.index_select(0, source.to(all.device(), /*non_blocking=*/true));
  }
  const bool plain =
      all.key_set() == indices.key_set() && all.is_contiguous() && !all.requires_grad() && all.numel() > 0;
  const std::size_t row = plain ? all.nbytes() / static_cast<std::size_t>(all.size(0)) : 0;
  const auto count = static_cast<std::size_t>(indices.numel());
  // For a small batch, index_select spends more on each row's set-up than on its bytes. A large one it shares
  // out among threads.
  if (row == 0 || row * count > small_batch_bytes) return all.index_select(0, indices);
  at::DimVector shape(all.sizes());
  shape.front() = indices.numel();
  at::Tensor batch = at::empty(shape, all.options());
  auto* into = static_cast<char*>(batch.data_ptr());
  for (const std::int64_t index : std::span(indices.const_data_ptr<std::int64_t>(), count)) {
    if (index >= all.size(0)) throw Error("tensor_loader: a tensor has shrunk to ", tensor_text(all));
    into = std::copy_n(
        static_cast<const char*>(all.const_data_ptr()) + (row * static_cast<std::size_t>(index)), row, into);
  }
  return batch;
}

std::int64_t common_length(const AnyBatch& data) {
  at::Tensor first;
  data.for_each_tensor([&](const at::Tensor& tensor) {
    if (tensor.dim() == 0) {
      throw Error("tensor_loader: ", tensor_text(tensor), " has no dimension for the samples");
    }
    if (!first.defined()) first = tensor;
    if (tensor.size(0) == first.size(0)) return;
    throw Error("tensor_loader: the tensors have different lengths, ", tensor_text(first), " and ",
                tensor_text(tensor), "; each needs one row for each sample");
  });
  if (!first.defined()) {
    throw Error("tensor_loader: the data holds no tensor; a struct must list its members with FULMEN_FIELDS");
  }
  return first.size(0);
}

void seed_sample(at::Generator& generator, std::uint64_t seed, std::int64_t index) {
  if (!generator.defined()) generator = at::detail::createCPUGenerator();
  generator.set_current_seed(mix({seed, static_cast<std::uint64_t>(index)}));
}

void fail_samples(const char* what, std::span<const std::int64_t> indices) {
  const std::string place = concat("dataset_loader cannot ", what, ' ', join(indices));
  try {
    throw;
  } catch (c10::Error& error) {
    error.add_context(place);
    throw;
  } catch (const std::exception& error) {
    throw_if_one_of<Error, std::runtime_error, std::range_error, std::overflow_error, std::logic_error,
                    std::out_of_range, std::invalid_argument, std::length_error, std::domain_error>(error,
                                                                                                    place);
  } catch (...) {  // NOLINT(bugprone-empty-catch): it is thrown again below.
  }
  // The program may catch it by its type, which has no way to take another message.
  report(MessageLevel::warning, concat(place, ": ", describe(std::current_exception())));
  throw;
}

std::optional<std::int64_t> joined_rows(const AnyBatch& batch, std::int64_t count, std::int64_t sample_dims) {
  at::Tensor first;
  bool equally_long = true;
  batch.for_each_tensor([&](const at::Tensor& tensor) {
    if (tensor.dim() == 0) return;
    if (!first.defined()) first = tensor;
    equally_long = equally_long && tensor.size(0) == first.size(0);
  });
  if (!first.defined() || !equally_long) return std::nullopt;
  // Sequences may be stacked with time first.
  const bool stacked =
      sample_dims >= 0 ? first.dim() > sample_dims : first.dim() > 1 && first.size(1) == count;
  return stacked ? std::nullopt : std::optional(first.size(0));
}

std::unique_ptr<Reader> read_alone(const Source& source, std::int64_t epoch) {
  std::unique_ptr<Reader> reader = source.open();
  reader->start({.epoch = epoch, .seed = global_seed()});
  return reader;
}

}  // namespace detail

Loader<torch::data::Example<>> tensor_loader(at::Tensor data, at::Tensor target,
                                             const LoaderOptions& options) {
  if (!data.defined() || !target.defined()) {
    throw Error("tensor_loader: the ", data.defined() ? "target" : "data", " is an undefined tensor");
  }
  return tensor_loader(torch::data::Example<>(std::move(data), std::move(target)), options);
}

}  // namespace fulmen
