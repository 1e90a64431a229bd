#include "frontends/solver/solver_batches.h"

#include "base/core/conversion.h"
#include "base/core/text.h"
#include "frontends/recipe/model/losses.h"

namespace fulmen::detail {

namespace {

constexpr double most_moderate = 1e15;

template <class Real>
bool is_moderate(const at::Tensor& tensor) {
  if (tensor.scalar_type() != c10::CppTypeToScalarType<Real>::value) return true;
  if (!tensor.is_cpu()) return tensor.abs().le(most_moderate).all().item<bool>();
  // LibTorch's operators would take longer than all else that the C API adds to a small step.
  unsigned faults = 0;
  for (const Real value :
       std::span(tensor.const_data_ptr<Real>(), static_cast<std::size_t>(tensor.numel()))) {
    faults |= std::abs(value) <= static_cast<Real>(most_moderate) ? 0U : 1U;
  }
  return faults == 0;
}

}  // namespace

bool all_moderate(const c::Batch& batch) {
  const auto holds = [](const at::Tensor& tensor) {
    return is_moderate<float>(tensor) && is_moderate<double>(tensor);
  };
  return std::ranges::all_of(batch.inputs, holds) && std::ranges::all_of(batch.targets, holds);
}

c::Batch read_batch(SolverArrays inputs, SolverArrays targets, const ArrayDevice& device) {
  if (inputs.empty()) {
    if (!targets.empty()) throw Error("there are targets, but no inputs");
    return {.inputs = {torch::empty({0})}, .targets = {}};
  }
  const auto read = [&](SolverArrays arrays, const char* role) {
    std::vector<at::Tensor> tensors;
    tensors.reserve(arrays.size());
    for (const fulmen_array& array : arrays)
      tensors.push_back(SolverArray(array, role, tensors.size(), device).read());
    return tensors;
  };
  c::Batch batch{.inputs = read(inputs, "the input"), .targets = read(targets, "the target")};
  if (std::ranges::all_of(batch.inputs, [](const at::Tensor& input) { return input.dim() == 0; })) {
    throw Error("the input is ", tensor_text(batch.inputs.front()),
                "; give it a first dimension that counts the samples");
  }
  return batch;
}

bool is_empty(const c::Batch& batch) {
  const auto has_no_rows = [](const at::Tensor& tensor) { return tensor.numel() == 0; };
  const auto is_scalar_or_empty = [](const at::Tensor& tensor) {
    return tensor.dim() == 0 || tensor.numel() == 0;
  };
  return std::ranges::any_of(batch.inputs, has_no_rows) &&
         std::ranges::all_of(batch.targets.empty() ? batch.inputs : batch.targets, is_scalar_or_empty) &&
         (batch.targets.empty() || std::ranges::any_of(batch.targets, has_no_rows));
}

bool has_one_length(const c::Batch& batch) {
  const auto is_as_long = [&first = batch.inputs.front()](const at::Tensor& tensor) {
    return tensor.dim() > 0 && first.dim() > 0 && tensor.size(0) == first.size(0);
  };
  return std::ranges::all_of(batch.inputs, is_as_long) && std::ranges::all_of(batch.targets, is_as_long);
}

c::Batch stand_in_for(const c::Batch& batch) {
  return changed(batch, [are_rows = has_one_length(batch)](const at::Tensor& array) {
    std::vector<std::int64_t> shape = array.sizes().vec();
    if (are_rows) shape.front() = 0;
    std::ranges::replace(shape, 0, 2);  // Batch norm refuses one.
    return array.new_zeros(shape);
  });
}

std::int64_t version_of(const c::Batch& batch) {
  std::int64_t version = 0;
  for (const auto* tensors : {&batch.inputs, &batch.targets}) {
    for (const at::Tensor& tensor : *tensors) version += tensor._version();
  }
  return version;
}

Signature signature_of(const c::Batch& batch) {
  Signature signature = {std::ssize(batch.inputs)};
  for (const auto* tensors : {&batch.inputs, &batch.targets}) {
    for (const at::Tensor& tensor : *tensors) {
      signature.push_back(-1 - static_cast<std::int64_t>(tensor.scalar_type()));
      std::ranges::copy(tensor.sizes(), std::back_inserter(signature));
    }
  }
  return signature;
}

std::vector<at::Tensor> in_order(const Outputs& outputs, std::size_t count) {
  if (outputs.size() == 1) return {outputs.begin()->second};
  std::vector<at::Tensor> ordered;
  for (std::size_t i = 0; i < std::min(count, outputs.size()); ++i)
    ordered.push_back(outputs.at(i == 0 ? "output" : output_name(i)));
  return ordered;
}

Outputs read_gradients(SolverArrays arrays, const ArrayDevice& device) {
  Outputs gradients;
  for (std::size_t i = 0; i < arrays.size(); ++i)
    gradients[output_name(i)] = SolverArray(arrays[i], "the output's gradient", i, device).read();
  return gradients;
}

void write_results(std::span<const at::Tensor> results, SolverArrays arrays, const char* role,
                   const ArrayDevice& device) {
  if (arrays.size() > results.size()) {
    throw Error("there are ", arrays.size(), " arrays for ", role, "s, and the model gives ", results.size());
  }
  c10::SmallVector<std::pair<SolverArray, at::Tensor>, 2> writes;
  for (const fulmen_array& described : arrays) {
    const at::Tensor& values = results[writes.size()];
    SolverArray array(described, role, writes.size(), device);
    if (!same_but_for_ones(values.sizes(), array.view().sizes())) {
      throw Error("the model gives ", tensor_text(values), ", and the array for ", array.name(), " is ",
                  tensor_text(array.view()), "; give it that shape");
    }
    array.expect_writable();
    at::Tensor converted = with_type(values, array.view().scalar_type(), "the model's output");
    writes.emplace_back(std::move(array), std::move(converted));
  }
  for (const auto& [array, values] : writes) array.write(values);
}

torch::data::Example<> example_of(const c::Batch& arrays) {
  if (arrays.inputs.size() > 1 || arrays.targets.size() > 1) {
    throw Error("the model takes one input and one target, and gets ", arrays.inputs.size(), " and ",
                arrays.targets.size(), "; for more, derive it from fulmen::Model<fulmen::c::Batch>");
  }
  if (!has_one_length(arrays)) {
    throw Error("the target is ", tensor_text(arrays.targets.front()), ", and the input is ",
                tensor_text(arrays.inputs.front()),
                "; the first dimension of each must count the same samples");
  }
  return {arrays.inputs.front(), arrays.targets.empty() ? at::Tensor() : arrays.targets.front()};
}

}  // namespace fulmen::detail
