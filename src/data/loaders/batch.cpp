#include <algorithm>

#include <c10/util/Type.h>

#include <fulmen/core/error.h>
#include <fulmen/data/batch.h>
#include <fulmen/data/collate.h>
#include <fulmen/data/source.h>

#include "base/core/binary.h"
#include "base/core/text.h"

namespace fulmen::detail {

void* AnyBatch::get(const std::type_info& wanted) const {
  if (!batch_)
    throw Error("there is no batch, as this rank's stream has given none; give each rank at least one");
  if (*type_ != wanted) {
    throw Error("the batch is a ", c10::demangle(type_->name()), ", not a ", c10::demangle(wanted.name()));
  }
  return batch_.get();
}

RankBatch counted_batch(const AnyBatch& batch, bool counts_first_tensor) {
  if (batch.samples) return {.batch = batch, .samples = *batch.samples};
  std::vector<std::int64_t> rows;
  batch.for_each_tensor([&](const at::Tensor& tensor) {
    if (tensor.dim() > 0) rows.push_back(tensor.size(0));
  });
  if (rows.empty()) return {.batch = batch, .samples = 1};
  if (counts_first_tensor) return {.batch = batch, .samples = rows.front()};
  const std::int64_t samples = std::ranges::max(rows, {}, [&](std::int64_t count) {
    return std::tuple(std::ranges::count(rows, count), count > 0, -count);
  });
  std::erase(rows, 0);
  return {.batch = batch, .samples = samples, .rows = std::move(rows)};
}

std::int64_t checksum_of(const AnyBatch& batch, std::int64_t so_far) {
  auto checksum = static_cast<std::uint32_t>(so_far);
  batch.for_each_tensor([&](const at::Tensor& tensor) {
    if (tensor.layout() == at::kStrided)
      checksum = crc32(bytes_of(tensor.detach().cpu().resolve_conj().contiguous()), checksum);
  });
  return checksum;
}

DataPosition position_after(const DataPosition& from, const RankBatch& batch) {
  return {.batches = from.batches + 1,
          .samples = from.samples + batch.total_samples.value_or(0),
          .rank_batches = from.rank_batches + batch.ranks,
          .cycles = from.cycles,
          .parts = batch.parts};
}

at::Tensor stack_samples(const std::vector<at::Tensor>& samples) {
  const at::Tensor& first = samples.front();
  for (const at::Tensor& sample : samples) {
    if (sample.defined() == first.defined() && (!first.defined() || sample.sizes() == first.sizes())) {
      continue;
    }
    throw Error("collate: one sample has ", tensor_text(first), " where another has ", tensor_text(sample),
                "; give dataset_loader a collate function that pads them, such as pad_collate(), or resize "
                "them with transform_loader");
  }
  return first.defined() ? torch::stack(samples) : at::Tensor();
}

at::Tensor pad_samples(const std::vector<at::Tensor>& samples, const std::vector<double>& values,
                       std::size_t place) {
  if (values.size() != 1 && place >= values.size()) {
    throw Error("pad_collate: a sample has more tensors than the ", values.size(),
                " values; give one for all, or one for each");
  }
  const at::Tensor& first = samples.front();
  if (std::ranges::none_of(samples, &at::Tensor::defined)) return {};
  std::vector<std::int64_t> shape = first.sizes().vec();
  for (const at::Tensor& sample : samples) {
    if (!first.defined() || !sample.defined() || sample.dim() != first.dim() ||
        sample.dtype() != first.dtype()) {
      throw Error("pad_collate: one sample has ", tensor_text(first), " where another has ",
                  tensor_text(sample), "; give them one type and one number of dimensions");
    }
    std::ranges::transform(shape, sample.sizes(), shape.begin(), std::ranges::max);
  }
  if (std::ranges::all_of(samples, [&](const at::Tensor& sample) { return sample.sizes() == shape; })) {
    return torch::stack(samples);
  }
  const double value = values[values.size() == 1 ? 0 : place];
  if (!is_fractional(first) &&
      at::scalar_tensor(value, at::kDouble).to(first.scalar_type()).item<double>() != value) {
    throw Error("pad_collate: ", tensor_text(first), " cannot hold ", value,
                "; give a value for each of a sample's tensors");
  }
  shape.insert(shape.begin(), std::ssize(samples));
  at::Tensor batch = torch::full(shape, value, first.options());
  for (std::int64_t row = 0; const at::Tensor& sample : samples) {
    at::Tensor corner = batch[row++];
    for (std::int64_t dim = 0; dim < sample.dim(); ++dim) corner = corner.narrow(dim, 0, sample.size(dim));
    corner.copy_(sample);
  }
  return batch;
}

}  // namespace fulmen::detail
