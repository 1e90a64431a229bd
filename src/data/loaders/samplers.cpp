#include "data/loaders/samplers.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numeric>
#include <ranges>

#include <ATen/CPUGeneratorImpl.h>

#include "base/core/random.h"
#include "base/core/text.h"

namespace fulmen::detail {
namespace {

/// Cuts an order of `size` samples into batches of one size.
Sampler fixed_batches(std::int64_t size, const LoaderOptions& options,
                      std::function<IndexMap(const Pass&, std::uint64_t)> order) {
  const std::int64_t each = options.batch_size;
  return {.traits = {.batch_size = each, .samples = size},
          .batches_left =
              [=](const Pass& pass) {
                const std::int64_t left = std::max<std::int64_t>(size - pass.from.samples, 0);
                return (left / each) + ((!options.drop_last || pass.evaluates) && left % each > 0 ? 1 : 0);
              },
          .plan =
              [size, each, order = std::move(order)](const Pass& pass, std::uint64_t seed) {
                return BatchPlan{order(pass, seed),
                                 [size, each, first = pass.from.samples](std::int64_t batch) {
                                   return std::min(first + (batch * each), size);
                                 }};
              }};
}

/// Batches of any sizes, one after another.
struct BatchList {
  std::vector<std::int64_t> samples;
  /// Where each batch starts, and then where the last one ends.
  std::vector<std::int64_t> starts = {0};

  std::int64_t size() const { return std::ssize(starts) - 1; }
  std::int64_t left_after(const DataPosition& from) const {
    return std::max<std::int64_t>(size() - from.rank_batches, 0);
  }
  void end_batch() { starts.push_back(std::ssize(samples)); }
  bool operator==(const BatchList&) const = default;

  /// It is above 0.
  std::int64_t checksum() const {
    std::uint64_t sum = 0;
    for (const auto* numbers : {&samples, &starts}) {
      for (const std::int64_t number : *numbers) sum = mix({sum, static_cast<std::uint64_t>(number)});
    }
    return static_cast<std::int64_t>(sum >> 33U) + 1;
  }
};

BatchPlan plan_of(const std::shared_ptr<const BatchList>& list, const DataPosition& from) {
  return {.order = [list](std::int64_t place) { return list->samples[place]; },
          .start = [list, done = from.rank_batches](
                       std::int64_t batch) { return list->starts[std::min(done + batch, list->size())]; }};
}

/// Groups samples by length. The number of batches follows from the lengths, and so is the same in each
/// epoch.
class Buckets {
 public:
  Buckets(std::vector<std::int64_t> lengths, std::optional<std::int64_t> max_tokens,
          const LoaderOptions& options)
      : lengths_(std::move(lengths)), max_tokens_(max_tokens), options_(options) {
    std::vector<std::int64_t> all(lengths_.size());
    std::iota(all.begin(), all.end(), 0);
    in_order_ = std::make_shared<BatchList>(group(all));
    by_length_ = std::make_shared<BatchList>(group(sorted(kept(all))));
  }

  const std::shared_ptr<const BatchList>& unshuffled(bool training) const {
    return training ? by_length_ : in_order_;
  }

  std::shared_ptr<const BatchList> for_pass(const Pass& pass, std::uint64_t seed) const {
    if (!pass.shuffle || !options_.shuffle) return unshuffled(pass.shuffle);
    const BatchList grouped = group(sorted(kept(random_order(std::ssize(lengths_), seed))));
    auto list = std::make_shared<BatchList>();
    for (const std::int64_t batch : random_order(grouped.size(), mix({seed, 0}))) {
      list->samples.insert(list->samples.end(), grouped.samples.begin() + grouped.starts[batch],
                           grouped.samples.begin() + grouped.starts[batch + 1]);
      list->end_batch();
    }
    return list;
  }

 private:
  static std::vector<std::int64_t> random_order(std::int64_t size, std::uint64_t seed) {
    const at::Tensor order = permutation(size, seed);
    return {order.const_data_ptr<std::int64_t>(), order.const_data_ptr<std::int64_t>() + size};
  }

  /// Dropping samples after they are sorted would always drop the longest.
  std::vector<std::int64_t> kept(std::vector<std::int64_t> samples) const {
    if (options_.drop_last && !max_tokens_)
      samples.resize(samples.size() - (samples.size() % options_.batch_size));
    return samples;
  }

  std::vector<std::int64_t> sorted(std::vector<std::int64_t> samples) const {
    // Looking the lengths up within the sort would miss the cache at each comparison.
    std::vector<std::pair<std::int64_t, std::int64_t>> keyed;
    keyed.reserve(samples.size());
    for (const std::int64_t sample : samples) keyed.emplace_back(lengths_[sample], sample);
    std::ranges::stable_sort(keyed, {}, &decltype(keyed)::value_type::first);
    std::ranges::copy(keyed | std::views::values, samples.begin());
    return samples;
  }

  BatchList group(const std::vector<std::int64_t>& samples) const {
    BatchList list;
    std::int64_t longest = 1;
    for (const std::int64_t sample : samples) {
      longest = std::max(longest, lengths_[sample]);
      const std::int64_t most = max_tokens_ ? *max_tokens_ / longest : std::int64_t{options_.batch_size};
      if (std::ssize(list.samples) - list.starts.back() >= most) {
        list.end_batch();
        longest = std::max<std::int64_t>(lengths_[sample], 1);
      }
      list.samples.push_back(sample);
    }
    if (!samples.empty()) list.end_batch();
    return list;
  }

  std::vector<std::int64_t> lengths_;
  std::optional<std::int64_t> max_tokens_;
  LoaderOptions options_;
  std::shared_ptr<const BatchList> in_order_;
  std::shared_ptr<const BatchList> by_length_;
};

/// The batches that a user's function lists. It keeps those of the first epoch and of the latest.
class ListedBatches {
 public:
  ListedBatches(std::int64_t size, std::function<BatchIndices(std::int64_t)> batches)
      : size_(size), batches_(std::move(batches)), first_(ask(0)), latest_(first_) {
    if (*ask(0) == *first_) return;
    throw Error(
        "batch_loader: the function gave other batches when it was asked again for epoch 0, so ranks and "
        "resumes would disagree; seed a generator of its own with the epoch");
  }

  std::shared_ptr<const BatchList> of(std::int64_t epoch) {
    if (epoch == 0) return first_;
    const std::scoped_lock lock(mutex_);
    if (epoch != latest_epoch_) latest_ = ask(epoch);
    latest_epoch_ = epoch;
    return latest_;
  }

 private:
  std::shared_ptr<const BatchList> ask(std::int64_t epoch) const {
    auto list = std::make_shared<BatchList>();
    for (const std::vector<std::int64_t>& batch : batches_(epoch)) {
      const auto refuse = [&](const std::string& fault) {
        throw Error("batch_loader: batch ", list->size(), " of epoch ", epoch, fault);
      };
      if (batch.empty()) refuse(" is empty; leave it out");
      for (const std::int64_t sample : batch) {
        if (sample < 0 || sample >= size_)
          refuse(concat(" has the sample ", sample, "; the loader's are 0 to ", size_ - 1));
        list->samples.push_back(sample);
      }
      list->end_batch();
    }
    if (list->size() == 0) throw Error("batch_loader: epoch ", epoch, " has no batches; list at least one");
    return list;
  }

  std::int64_t size_;
  std::function<BatchIndices(std::int64_t)> batches_;
  std::shared_ptr<const BatchList> first_;
  std::shared_ptr<const BatchList> latest_;
  std::int64_t latest_epoch_ = 0;
  std::mutex mutex_;
};

}  // namespace

Sampler plain_sampler(std::int64_t size, const LoaderOptions& options) {
  return fixed_batches(
      size, options, [size, shuffle = options.shuffle](const Pass& pass, std::uint64_t seed) {
        return shuffle && pass.shuffle ? shuffled(size, seed, pass.shuffles_in_memory) : IndexMap();
      });
}

Sampler weighted_sampler(std::int64_t size, const at::Tensor& weights, const SamplingOptions& sampling,
                         const LoaderOptions& options) {
  const OptionCheck check("weighted_loader");
  check.that(weights.defined() && weights.dim() == 1 && weights.size(0) == size, "weights",
             tensor_text(weights), concat("one number for each of the ", size, " samples"));
  const at::Tensor chances = weights.detach().to(at::kCPU, at::kDouble, false, /*copy=*/true);
  check.at_least(0, "the least weight", chances.min().item<double>());
  const auto total = chances.sum().item<double>();
  check.that(total > 0 && std::isfinite(total), "the sum of the weights", total, "finite and above 0");
  const std::int64_t count = sampling.num_samples.value_or(size);
  const auto possible = chances.count_nonzero().item<std::int64_t>();
  check.at_least(1, "num_samples", count);
  check.that(sampling.replacement || count <= possible, "num_samples", count,
             concat("at most the ", possible, " that have weight, without replacement"));

  // Not `multinomial`, which stops at 2^24 samples.
  return fixed_batches(count, options, [=](const Pass& pass, std::uint64_t seed) {
    const at::Generator generator = at::detail::createCPUGenerator(pass.shuffle ? seed : pass.seed);
    if (!sampling.replacement) {
      return table_of(std::get<1>((torch::empty_like(chances).exponential_(1, generator) / chances)
                                      .topk(count, 0, /*largest=*/false)));
    }
    const at::Tensor edges = chances.cumsum(0);
    return table_of(
        at::searchsorted(edges, (1 - torch::rand({count}, generator, torch::kDouble)) * edges[-1]));
  });
}

Sampler bucket_sampler(std::vector<std::int64_t> lengths, std::optional<std::int64_t> max_tokens,
                       const LoaderOptions& options) {
  const std::int64_t size = std::ssize(lengths);
  const auto buckets = std::make_shared<const Buckets>(std::move(lengths), max_tokens, options);
  return {
      .traits = {.checksum = buckets->unshuffled(true)->checksum(), .samples = size},
      .batches_left =
          [buckets](const Pass& pass) { return buckets->unshuffled(pass.shuffle)->left_after(pass.from); },
      .plan = [buckets](const Pass& pass,
                        std::uint64_t seed) { return plan_of(buckets->for_pass(pass, seed), pass.from); }};
}

Sampler list_sampler(std::int64_t size, std::function<BatchIndices(std::int64_t)> batches) {
  if (!batches) throw Error("batch_loader: the function is empty; give one from an epoch to its batches");
  const auto listed = std::make_shared<ListedBatches>(size, std::move(batches));
  const auto of = [listed](const Pass& pass) { return listed->of(pass.shuffle ? pass.epoch : 0); };
  return {.traits = {.checksum = listed->of(0)->checksum(), .samples = size},
          .batches_left = [of](const Pass& pass) { return of(pass)->left_after(pass.from); },
          .plan = [of](const Pass& pass, std::uint64_t) { return plan_of(of(pass), pass.from); }};
}

}  // namespace fulmen::detail
