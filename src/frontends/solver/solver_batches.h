#pragma once

#include <span>

#include <fulmen/c/model.h>

#include "frontends/solver/solver_array.h"

// Between a solver's arrays and a model's batches.
namespace fulmen::detail {

using SolverArrays = std::span<const fulmen_array>;

/// No arrays at all are a batch without samples.
c::Batch read_batch(SolverArrays inputs, SolverArrays targets, const ArrayDevice& device);
/// Whether it has no samples. Its arrays may differ in length, as a graph's nodes and edges do.
bool is_empty(const c::Batch& batch);
bool has_one_length(const c::Batch& batch);

/// The batch with each tensor replaced by what `change` makes of it.
template <class Change>
c::Batch changed(c::Batch batch, const Change& change) {
  for_each_tensor(batch, [&](at::Tensor& tensor) { tensor = change(tensor); });
  return batch;
}

inline c::Batch copy_of(const c::Batch& batch) {
  return changed(batch, [](const at::Tensor& tensor) { return tensor.clone(); });
}
/// Zeros in the batch's shapes, but with two rows where it has none or where all have as many.
c::Batch stand_in_for(const c::Batch& batch);

/// Whether no value is NaN, or so large that its square might overflow. The tensors are contiguous.
bool all_moderate(const c::Batch& batch);

/// A number that grows whenever something writes to one of its tensors.
std::int64_t version_of(const c::Batch& batch);

/// The types and shapes of a batch.
using Signature = c10::SmallVector<std::int64_t, 16>;
Signature signature_of(const c::Batch& batch);

/// What a stepper calls the output in that place.
inline std::string output_name(std::size_t place) {
  return place == 0 ? "" : concat("output_", place);
}
/// The outputs in the order of a solver's arrays: "output", "output_1" and so on.
std::vector<at::Tensor> in_order(const Outputs& outputs, std::size_t count);
/// The gradients of those, under the names that a stepper takes.
Outputs read_gradients(SolverArrays arrays, const ArrayDevice& device);

/// Writes each of `results` to the array in its place, or throws and writes none. The arrays are called
/// `role`.
void write_results(std::span<const at::Tensor> results, SolverArrays arrays, const char* role,
                   const ArrayDevice& device);

}  // namespace fulmen::detail
