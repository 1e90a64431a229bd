#include <c10/util/Type.h>

#include <fulmen/core/error.h>
#include <fulmen/data/batch.h>
#include <fulmen/data/collate.h>
#include <fulmen/data/source.h>

#include "core/text.h"

namespace fulmen::detail {

void* AnyBatch::get(const std::type_info& wanted) const {
  if (*type_ != wanted) {
    throw Error("the batch is a ", c10::demangle(type_->name()), ", not a ", c10::demangle(wanted.name()));
  }
  return batch_.get();
}

std::int64_t AnyBatch::guess_size() const {
  std::optional<std::int64_t> size;
  for_each_tensor([&](const at::Tensor& tensor) {
    if (!size && tensor.dim() > 0) size = tensor.size(0);
  });
  return size.value_or(1);
}

DataPosition position_after(const DataPosition& from, const RankBatch& batch) {
  return {.batches = from.batches + 1,
          .samples = from.samples + batch.total_samples.value_or(0),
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
                "; give dataset_loader a collate function that pads them");
  }
  return first.defined() ? torch::stack(samples) : at::Tensor();
}

}  // namespace fulmen::detail
