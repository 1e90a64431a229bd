#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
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
  /// Whether to leave out a last batch that does not fill every rank.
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

namespace detail {

/// Makes the batch of the samples `indices`; `seed` is that of the epoch.
using Fetch = std::function<AnyBatch(const at::Tensor& indices, std::uint64_t seed)>;

SourcePtr indexed_source(const char* name, std::int64_t size, Fetch fetch, const LoaderOptions& options);
std::vector<SourcePtr> split_source(const Source& source, std::span<const double> fractions,
                                    std::uint64_t seed);
SourcePtr weighted_source(const Source& source, const at::Tensor& weights, const SamplingOptions& options);
at::Tensor gather_rows(const at::Tensor& all, const at::Tensor& indices);
std::int64_t common_length(const AnyBatch& data);
void seed_sample(at::Generator& generator, std::uint64_t seed, std::int64_t index);
/// Throws the present exception again, and says what failed for which samples.
[[noreturn]] void fail_samples(const char* what, std::span<const std::int64_t> indices);
/// The rows of a batch whose `count` samples were batches themselves, and were joined instead of stacked.
std::optional<std::int64_t> joined_rows(const AnyBatch& batch, std::int64_t count, std::int64_t sample_dims);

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

}  // namespace detail

/// Batches of rows from tensors in memory, with one gather each. `data` is a tensor, or any batch type whose
/// tensors have the same length.
template <class Batch>
Loader<Batch> tensor_loader(Batch data, const LoaderOptions& options = {}) {
  const std::int64_t size = detail::common_length(detail::AnyBatch::of(data));
  auto gather = [data = std::move(data)](const at::Tensor& indices, std::uint64_t) {
    Batch batch = data;
    detail::for_each_tensor(batch, [&](at::Tensor& all) { all = detail::gather_rows(all, indices); });
    return detail::AnyBatch::of(std::move(batch));
  };
  return Loader<Batch>(detail::indexed_source("tensor_loader", size, std::move(gather), options));
}

Loader<torch::data::Example<>> tensor_loader(at::Tensor data, at::Tensor target,
                                             const LoaderOptions& options = {});

/// Batches of `size` samples, each from `get(index)` or `get(index, generator)`, put together by
/// `combine(std::vector<Sample>)`. Workers call both at the same time. Draw randomness from the generator
/// alone: LibTorch's global one would make the run irreproducible. If `get` gives ready-made batches, which
/// `combine` passes on or concatenates, their rows count as the samples.
template <class Get, std::invocable<std::vector<detail::SampleOf<Get>>> Combine>
auto dataset_loader(Count size, Get get, Combine combine, const LoaderOptions& options = {}) {
  using Samples = std::vector<detail::SampleOf<Get>>;
  auto fetch = [get = std::move(get), combine = std::move(combine)](const at::Tensor& indices,
                                                                    std::uint64_t seed) {
    const std::span all(indices.const_data_ptr<std::int64_t>(), static_cast<std::size_t>(indices.numel()));
    at::Generator generator;
    Samples samples;
    samples.reserve(all.size());
    try {
      for (const std::int64_t index : all) samples.push_back(detail::get_sample(get, index, generator, seed));
    } catch (...) {
      detail::fail_samples("get sample", all.subspan(samples.size(), 1));
    }
    std::int64_t sample_dims = -1;
    if constexpr (std::is_class_v<detail::SampleOf<Get>>) {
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
  return Loader<Batch>(detail::indexed_source("dataset_loader", size, std::move(fetch), options));
}

/// The same, with the samples put together by `collate`.
template <class Get>
auto dataset_loader(Count size, Get get, const LoaderOptions& options = {}) {
  const auto combine = [](const std::vector<detail::SampleOf<Get>>& samples) { return collate(samples); };
  return dataset_loader(size, std::move(get), combine, options);
}

/// Draws each training epoch from a tensor or dataset loader, with one weight for each of its samples.
template <class Batch>
Loader<Batch> weighted_loader(const Loader<Batch>& loader, const at::Tensor& weights,
                              const SamplingOptions& options = {}) {
  return Loader<Batch>(detail::weighted_source(*loader.detail_source(), weights, options));
}

/// Deals the samples of a tensor or dataset loader into loaders with the same options. The split depends on
/// `seed` alone, so every rank and every restart gets the same one.
///
///     auto [train, val] = fulmen::random_split(all, {0.9, 0.1});
template <class Batch, std::size_t Parts>
std::array<Loader<Batch>, Parts> random_split(
    const Loader<Batch>& loader,
    const double (&fractions)[Parts],  // NOLINT(*-c-arrays): deduces Parts
    std::uint64_t seed = 0) {
  const std::vector<detail::SourcePtr> parts = detail::split_source(*loader.detail_source(), fractions, seed);
  return [&]<std::size_t... Index>(std::index_sequence<Index...>) {
    return std::array<Loader<Batch>, Parts>{Loader<Batch>(parts[Index])...};
  }(std::make_index_sequence<Parts>());
}

}  // namespace fulmen
