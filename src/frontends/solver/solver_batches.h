#pragma once

#include <span>

#include <fulmen/c/model.h>

// Between a solver's arrays and a model's batches.
namespace fulmen::detail {

using SolverArrays = std::span<const fulmen_array>;

/// Throws unless all arrays have the same number of samples. No arrays at all are a batch without samples.
c::Batch read_batch(SolverArrays inputs, SolverArrays targets);
inline std::int64_t samples_in(const c::Batch& batch) {
  return batch.inputs.front().size(0);
}

/// The batch with each tensor replaced by what `change` makes of it.
template <class Change>
c::Batch changed(c::Batch batch, const Change& change) {
  for_each_tensor(batch, [&](at::Tensor& tensor) { tensor = change(tensor); });
  return batch;
}

/// Whether no value is NaN, or so large that its square might overflow. The tensors are contiguous, and on
/// the CPU.
bool all_moderate(const c::Batch& batch);

/// A number that grows whenever something writes to one of its tensors.
std::int64_t version_of(const c::Batch& batch);

/// The types and shapes of a batch.
using Signature = c10::SmallVector<std::int64_t, 16>;
Signature signature_of(const c::Batch& batch);

/// Writes all of `arrays`, or throws and writes none.
void write_outputs(const Outputs& outputs, SolverArrays arrays);

}  // namespace fulmen::detail
