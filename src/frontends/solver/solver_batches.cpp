#include "frontends/solver/solver_batches.h"

#include "base/core/text.h"
#include "frontends/recipe/model/losses.h"
#include "frontends/solver/solver_array.h"

namespace fulmen::detail {

namespace {

/// LibTorch's operators would take longer than all else that the C API adds to a small step.
template <class Real>
bool is_moderate(const at::Tensor& tensor) {
  if (tensor.scalar_type() != c10::CppTypeToScalarType<Real>::value) return true;
  unsigned faults = 0;
  for (const Real value :
       std::span(tensor.const_data_ptr<Real>(), static_cast<std::size_t>(tensor.numel()))) {
    faults |= std::abs(value) <= static_cast<Real>(1e15) ? 0U : 1U;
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

c::Batch read_batch(SolverArrays inputs, SolverArrays targets) {
  if (inputs.empty()) {
    if (!targets.empty()) throw Error("there are targets, but no inputs");
    return {.inputs = {torch::empty({0})}, .targets = {}};
  }
  c::Batch batch;
  const auto read = [&](SolverArrays arrays, const char* role, std::vector<at::Tensor>& tensors) {
    for (const fulmen_array& described : arrays) {
      const SolverArray array(described, role, tensors.size());
      const at::Tensor& view = array.view();
      if (view.dim() == 0 || (!batch.inputs.empty() && view.size(0) != samples_in(batch))) {
        throw Error(array.name(), " is ", tensor_text(view),
                    batch.inputs.empty() ? "" : ", and the input is " + tensor_text(batch.inputs.front()),
                    "; the first dimension of each must count the same samples");
      }
      tensors.push_back(array.read());
    }
  };
  read(inputs, "the input", batch.inputs);
  read(targets, "the target", batch.targets);
  return batch;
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

void write_outputs(const Outputs& outputs, SolverArrays arrays) {
  if (arrays.size() > outputs.size()) {
    throw Error("there are ", arrays.size(), " arrays for the outputs, and the model gives ", outputs.size());
  }
  std::vector<std::pair<SolverArray, at::Tensor>> writes;
  for (const fulmen_array& described : arrays) {
    const std::size_t number = writes.size();
    const SolverArray array(described, "the output", number);
    const at::Tensor& values = outputs.size() == 1
                                   ? outputs.begin()->second
                                   : outputs.at(number == 0 ? "output" : concat("output_", number));
    if (!same_but_for_ones(values.sizes().vec(), array.view().sizes().vec())) {
      throw Error("the model gives ", tensor_text(values), ", and the array for ", array.name(), " is ",
                  tensor_text(array.view()), "; give it that shape");
    }
    array.expect_writable();
    writes.emplace_back(array, with_type(values, array.view().scalar_type(), "the model's output"));
  }
  for (const auto& [array, values] : writes) array.write(values);
}

torch::data::Example<> example_of(const c::Batch& arrays) {
  if (arrays.inputs.size() > 1 || arrays.targets.size() > 1) {
    throw Error("the model takes one input and one target, and gets ", arrays.inputs.size(), " and ",
                arrays.targets.size(), "; for more, derive it from fulmen::Model<fulmen::c::Batch>");
  }
  return {arrays.inputs.front(), arrays.targets.empty() ? at::Tensor() : arrays.targets.front()};
}

}  // namespace fulmen::detail
