#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <typeinfo>
#include <utility>
#include <vector>

#include <ATen/core/Generator.h>

#include <fulmen/core/options.h>
#include <fulmen/data/collate.h>
#include <fulmen/data/loader.h>

// Loaders over numbered samples. They are sharded among ranks and resume in mid-epoch. Order and per-sample
// randomness depend on the seed, the epoch and the index, and not on the number of workers or ranks.
namespace fulmen {

struct LoaderOptions {
  /// Samples in a batch, on each rank.
  Count batch_size = 1;
  /// Whether training leaves out a last batch that does not fill every rank.
  bool drop_last = false;
  /// Threads that prepare batches ahead. With 0, the training thread makes each batch when it is needed.
  Count num_workers = 0;
  /// Batches that each worker may be ahead.
  Count prefetch_factor = 2;
  /// Whether each training epoch has a new order. Evaluation always goes in dataset order.
  bool shuffle = false;
};

struct SamplingOptions {
  /// The samples in an epoch; by default, as many as the loader has.
  std::optional<Count> num_samples = std::nullopt;
  /// Whether an epoch may have a sample more than once.
  bool replacement = true;
};

struct BucketOptions {
  /// A limit on a batch's samples times the longest of their lengths, on each rank. If it is set, the
  /// loader's `batch_size` is not used.
  std::optional<Count> max_tokens = std::nullopt;
};

/// An epoch's batches, each as the numbers of its samples.
using BatchIndices = std::vector<std::vector<std::int64_t>>;

namespace detail {

/// Changes the sample that has that index; `seed` is that of the epoch.
using SampleTransform = std::function<void(AnyBatch& sample, std::int64_t index, std::uint64_t seed)>;

/// Numbered samples.
struct Dataset {
  std::int64_t size = 0;
  const std::type_info* sample_type = nullptr;
  /// Makes the batch of the samples `indices`. The transform may be empty.
  std::function<AnyBatch(const at::Tensor& indices, std::uint64_t seed, const SampleTransform&)> fetch;
  /// `Source::fingerprint`. It may be empty.
  std::function<std::int64_t()> fingerprint = {};
  /// For windows of a series: how many later samples have values of each one.
  std::int64_t overlap = 0;
};

SourcePtr indexed_source(const char* name, Dataset dataset, const LoaderOptions& options);
/// `gather` makes a batch from the rows of tensors.
SourcePtr rows_source(const AnyBatch& data, const std::type_info& type,
                      std::function<AnyBatch(const at::Tensor&)> gather, const LoaderOptions& options);
SourcePtr transformed_source(const Source& source, const std::type_info& sample_type,
                             std::function<void(AnyBatch&, at::Generator&)> transform);
SourcePtr bucket_source(const Source& source, const at::Tensor& lengths, const BucketOptions& options);
SourcePtr listed_source(const Source& source, std::function<BatchIndices(std::int64_t)> batches);
std::vector<SourcePtr> split_source(const Source& source, std::span<const double> fractions,
                                    std::uint64_t seed);
std::vector<SourcePtr> ranges_of_source(const Source& source, std::span<const double> fractions,
                                        std::int64_t gap);
SourcePtr overlapping_source(const Source& source, std::int64_t overlap);
SourcePtr weighted_source(const Source& source, const at::Tensor& weights, const SamplingOptions& options);
at::Tensor gather_rows(const at::Tensor& all, const at::Tensor& indices);
void seed_sample(at::Generator& generator, std::uint64_t seed, std::int64_t index);
/// Throws the present exception again, and says what failed for which samples.
[[noreturn]] void fail_samples(const char* what, std::span<const std::int64_t> indices);
/// The rows of a batch whose `count` samples were batches themselves, and were joined instead of stacked.
std::optional<std::int64_t> joined_rows(const AnyBatch& batch, std::int64_t count, std::int64_t sample_dims);

template <class Batch>
Loader<Batch> with_overlap(const Loader<Batch>& loader, std::int64_t overlap) {
  return Loader<Batch>(overlapping_source(*loader.detail_source(), overlap));
}

template <class Batch, std::size_t Parts>
std::array<Loader<Batch>, Parts> loaders_of(const std::vector<SourcePtr>& parts) {
  return [&]<std::size_t... Index>(std::index_sequence<Index...>) {
    return std::array<Loader<Batch>, Parts>{Loader<Batch>(parts[Index])...};
  }(std::make_index_sequence<Parts>());
}

template <class Get>
auto get_sample(const Get& get, std::int64_t index, at::Generator& generator, std::uint64_t seed) {
  if constexpr (std::invocable<const Get&, std::int64_t, at::Generator&>) {
    seed_sample(generator, seed, index);
    return get(index, generator);
  } else {
    return get(index);
  }
}

template <class Get>
using SampleOf = decltype(get_sample(std::declval<const Get&>(), 0, std::declval<at::Generator&>(), 0));

/// The sample that a transform returns, or `Batch` if the transform is generic.
template <class Transform, class Batch>
struct TransformedSample {
  using Type = Batch;
};

template <class Transform, class Batch>
  requires requires(Transform transform) { std::function(transform); }
struct TransformedSample<Transform, Batch> {
  using Type = std::decay_t<typename decltype(std::function(std::declval<Transform>()))::result_type>;
};

}  // namespace detail

/// Batches of rows from tensors in memory, with one gather each. `data` is a tensor, or any batch type whose
/// tensors have the same length.
template <class Batch>
Loader<Batch> tensor_loader(Batch data, const LoaderOptions& options = {}) {
  const detail::AnyBatch whole = detail::AnyBatch::of(data);
  auto gather = [data = std::move(data)](const at::Tensor& indices) {
    Batch batch = data;
    detail::for_each_tensor(batch, [&](at::Tensor& all) { all = detail::gather_rows(all, indices); });
    return detail::AnyBatch::of(std::move(batch));
  };
  return Loader<Batch>(detail::rows_source(whole, typeid(Batch), std::move(gather), options));
}

Loader<torch::data::Example<>> tensor_loader(at::Tensor data, at::Tensor target,
                                             const LoaderOptions& options = {});

/// Batches of `size` samples, each from `get(index)` or `get(index, generator)`, put together by
/// `combine(std::vector<Sample>)`. Workers call both at the same time. Draw randomness from the generator
/// alone: LibTorch's global one would make the run irreproducible. If `get` gives ready-made batches, which
/// `combine` passes on or concatenates, their rows count as the samples.
template <class Get, std::invocable<std::vector<detail::SampleOf<Get>>> Combine>
auto dataset_loader(Count size, Get get, Combine combine, const LoaderOptions& options = {}) {
  using Sample = detail::SampleOf<Get>;
  using Samples = std::vector<Sample>;
  auto fetch = [get = std::move(get), combine = std::move(combine)](
                   const at::Tensor& indices, std::uint64_t seed, const detail::SampleTransform& transform) {
    const std::span all(indices.const_data_ptr<std::int64_t>(), static_cast<std::size_t>(indices.numel()));
    at::Generator generator;
    Samples samples;
    samples.reserve(all.size());
    try {
      for (const std::int64_t index : all) {
        if (transform) {
          detail::AnyBatch sample = detail::AnyBatch::of(detail::get_sample(get, index, generator, seed));
          transform(sample, index, seed);
          samples.push_back(std::move(sample.as<Sample>()));
        } else {
          samples.push_back(detail::get_sample(get, index, generator, seed));
        }
      }
    } catch (...) {
      detail::fail_samples("get sample", all.subspan(samples.size(), 1));
    }
    std::int64_t sample_dims = -1;
    if constexpr (std::is_class_v<Sample>) {
      detail::for_each_tensor(samples.front(), [&](const at::Tensor& tensor) {
        if (sample_dims < 0) sample_dims = tensor.dim();
      });
    }
    try {
      detail::AnyBatch batch = detail::AnyBatch::of(combine(std::move(samples)));
      batch.samples = detail::joined_rows(batch, indices.numel(), sample_dims);
      return batch;
    } catch (...) {
      detail::fail_samples("make a batch of the samples", all);
    }
  };
  using Batch = std::invoke_result_t<Combine, Samples>;
  return Loader<Batch>(
      detail::indexed_source("dataset_loader", {size, &typeid(Sample), std::move(fetch)}, options));
}

/// The same, with the samples put together by `collate`.
template <class Get>
auto dataset_loader(Count size, Get get, const LoaderOptions& options = {}) {
  const auto combine = [](const std::vector<detail::SampleOf<Get>>& samples) { return collate(samples); };
  return dataset_loader(size, std::move(get), combine, options);
}

/// Draws each training epoch from a tensor or dataset loader, with one weight for each of its samples. A part
/// of a split also takes one for each sample of the whole dataset.
template <class Batch>
Loader<Batch> weighted_loader(const Loader<Batch>& loader, const at::Tensor& weights,
                              const SamplingOptions& options = {}) {
  return Loader<Batch>(detail::weighted_source(*loader.detail_source(), weights, options));
}

/// Groups the samples of a tensor or dataset loader by length, so that little is padded. `lengths` has one
/// number for each sample of the whole dataset, also if the loader is a part of a split. With `shuffle`, each
/// epoch has a new order of batches, and of samples of equal length. Evaluation goes in dataset order.
template <class Batch>
Loader<Batch> bucket_loader(const Loader<Batch>& loader, const at::Tensor& lengths,
                            const BucketOptions& options = {}) {
  return Loader<Batch>(detail::bucket_source(*loader.detail_source(), lengths, options));
}

/// The batches that `batches(epoch)` lists, of the samples of a tensor or dataset loader. The ranks take the
/// lists in turn. They must depend on the epoch alone. Evaluation uses those of epoch 0.
template <class Batch>
Loader<Batch> batch_loader(const Loader<Batch>& loader, std::function<BatchIndices(std::int64_t)> batches) {
  return Loader<Batch>(detail::listed_source(*loader.detail_source(), std::move(batches)));
}

/// The same loader, with each sample replaced by `transform(sample)` or `transform(sample, generator)` before
/// it joins its batch. A tensor loader's sample is one row of each tensor. Workers call it at the same time.
///
///     auto [train, val] = fulmen::random_split(all, {0.9, 0.1});
///     train = fulmen::transform_loader(train, augment);
template <class Batch, class Transform>
Loader<Batch> transform_loader(const Loader<Batch>& loader, Transform transform) {
  using Sample = typename detail::TransformedSample<Transform, Batch>::Type;
  auto apply = [transform = std::move(transform)](detail::AnyBatch& sample,
                                                  [[maybe_unused]] at::Generator& generator) {
    if constexpr (std::invocable<const Transform&, Sample, at::Generator&>) {
      sample = detail::AnyBatch::of<Sample>(transform(std::move(sample.as<Sample>()), generator));
    } else {
      sample = detail::AnyBatch::of<Sample>(transform(std::move(sample.as<Sample>())));
    }
  };
  return Loader<Batch>(detail::transformed_source(*loader.detail_source(), typeid(Sample), std::move(apply)));
}

/// Deals the samples of a tensor or dataset loader into loaders with the same options. The split depends on
/// `seed` alone, so every rank and every restart gets the same one. Windows that overlap, from
/// `window_loader`, `token_loader` or a tensor's `unfold`, are split as by `ordered_split`.
///
///     auto [train, val] = fulmen::random_split(all, {0.9, 0.1});
template <class Batch, std::size_t Parts>
std::array<Loader<Batch>, Parts> random_split(
    const Loader<Batch>& loader,
    const double (&fractions)[Parts],  // NOLINT(*-c-arrays): deduces Parts
    std::uint64_t seed = 0) {
  return detail::loaders_of<Batch, Parts>(detail::split_source(*loader.detail_source(), fractions, seed));
}

/// Cuts the samples into ranges, in their order, as a series needs. Each part but the last leaves out its
/// last `gap` samples, or as many as are known to overlap the next part.
template <class Batch, std::size_t Parts>
std::array<Loader<Batch>, Parts> ordered_split(
    const Loader<Batch>& loader,
    const double (&fractions)[Parts],  // NOLINT(*-c-arrays): deduces Parts
    Count gap = 0) {
  return detail::loaders_of<Batch, Parts>(detail::ranges_of_source(*loader.detail_source(), fractions, gap));
}

}  // namespace fulmen
