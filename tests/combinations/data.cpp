#include "combinations/data.h"

#include <algorithm>

#include <fulmen/callbacks/replay_buffer.h>
#include <fulmen/data/combined.h>
#include <fulmen/data/stream.h>

namespace fulmen::testing {
namespace {

/// The samples from `first` up to `end`, each a function of its number. Two in eight have no tokens.
Tokens rows(std::int64_t first, std::int64_t end) {
  const torch::Tensor index = torch::arange(first, end);
  const torch::Tensor x = ((index.unsqueeze(1) + 1) * torch::tensor({0.7F, 1.3F, 2.1F, 2.9F})).sin();
  const torch::Tensor tokens = torch::tensor({1, 3, 0, 0, 2, 3, 1, 2}).index_select(0, index % 8);
  return {.x = x,
          .y = x.slice(1, 1) * x.slice(1, 0, 3) + 0.5,
          .mask = torch::arange(3).lt(tokens.unsqueeze(1)).to(torch::kFloat)};
}

Tokens with_noise(Tokens clean, const at::Generator& generator) {
  clean.x = clean.x + 0.1 * torch::randn(clean.x.sizes(), generator);
  return clean;
}

LoaderOptions loader_options(const DataChoices& data) {
  return {.batch_size = data.batch_size,
          .drop_last = data.drop_last,
          .num_workers = data.workers,
          .shuffle = data.shuffle};
}

Loader<Tokens> dataset(const DataChoices& data, std::int64_t size) {
  const auto get = [all = rows(0, size), noise = data.noise](std::int64_t index, at::Generator& generator) {
    const Tokens sample{.x = all.x[index], .y = all.y[index], .mask = all.mask[index]};
    return noise ? with_noise(sample, generator) : sample;
  };
  return dataset_loader(size, get, loader_options(data));
}

/// A batch has `batch_size` runs of one or two samples, in an order that turns with the epoch.
Loader<Tokens> listed(const DataChoices& data) {
  return batch_loader(dataset(data, 2 * data.samples), [data](std::int64_t epoch) {
    BatchIndices batches;
    for (std::int64_t place = 0; place < data.samples; ++place) {
      if (place % data.batch_size == 0) batches.emplace_back();
      const std::int64_t run = (place + epoch) % data.samples;
      batches.back().push_back(run);
      if (run % 3 == 0) batches.back().push_back(data.samples + run);
    }
    return batches;
  });
}

/// A batch never has more than `batch_size` samples.
Loader<Tokens> buckets(const DataChoices& data) {
  BucketOptions options;
  if (data.loader == "token buckets") options.max_tokens = std::max<std::int64_t>(5, 3 * data.batch_size);
  return bucket_loader(dataset(data, data.samples), 3 + (torch::arange(data.samples) % 3), options);
}

/// Each rank takes its slice of the samples. A ragged stream ends where the others give an empty batch.
Loader<Tokens> stream(const DataChoices& data, Trainer& trainer) {
  auto* replay = data.replay ? &trainer.add<ReplayBuffer<Tokens>>({.capacity = 5}) : nullptr;
  const auto slice = [data, replay](const StreamPosition& at, std::int64_t end) {
    const std::int64_t first = std::min(((at.batch_idx * at.world_size) + at.rank) * data.batch_size, end);
    Tokens batch = rows(first, std::min(first + data.batch_size, end));
    if (replay != nullptr) {
      replay->add(batch);
      batch = replay->sample(data.batch_size);
    }
    return data.noise ? with_noise(batch, at.generator) : batch;
  };
  const StreamOptions options{.prefetch = data.workers};
  if (data.loader == "endless stream") {
    return stream_loader([slice](StreamPosition& at) { return slice(at, INT64_MAX); }, options);
  }
  const auto next = [data, slice](StreamPosition& at) -> std::optional<Tokens> {
    const std::int64_t rank = data.loader == "ragged stream" ? at.rank : 0;
    if (((at.batch_idx * at.world_size) + rank) * data.batch_size >= data.samples) return std::nullopt;
    return slice(at, data.samples);
  };
  return stream_loader(next, options);
}

}  // namespace

Loader<Tokens> plain_training_data(const DataChoices& data, Trainer& trainer) {
  if (data.streams()) return stream(data, trainer);
  if (data.loader == "tensor") {
    const Loader<Tokens> plain = tensor_loader(rows(0, data.samples), loader_options(data));
    return data.noise ? transform_loader(plain, with_noise) : plain;
  }
  if (data.loader == "listed") return listed(data);
  if (data.loader.ends_with("buckets")) return buckets(data);
  if (data.loader == "dataset") return dataset(data, data.samples);
  require(data.loader == "weighted", "there is a loader called " + data.loader);
  return weighted_loader(dataset(data, data.samples), rows(0, data.samples).mask.sum(1) + 0.5);
}

Loader<TwoParts> combined_training_data(const DataChoices& data) {
  return combined_loader(data.loader == "min_size" ? CombineMode::min_size : CombineMode::max_size_cycle,
                         dataset(data, data.samples),
                         tensor_loader(rows(100, 100 + data.second_samples), loader_options(data)));
}

Loader<Tokens> validation_data(const DataChoices& data) {
  return tensor_loader(rows(200, 200 + data.val_samples), {.batch_size = data.batch_size});
}

}  // namespace fulmen::testing
