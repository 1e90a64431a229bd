#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include <fulmen/data/batch.h>

namespace fulmen {
namespace detail {

using TensorFunction = std::function<std::vector<at::Tensor>()>;

/// The outputs of `function`, with a backward pass that calls it again. It holds the `inputs`.
std::vector<at::Tensor> run_for_recompute(TensorFunction function, const std::vector<at::Tensor>& inputs);

template <class T>
std::vector<at::Tensor> tensors_in(T& value) {
  std::vector<at::Tensor> tensors;
  for_each_tensor(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  return tensors;
}

}  // namespace detail

/// Activation checkpointing: returns `function(inputs...)`, but keeps nothing from within it for the backward
/// pass, which calls it again. The gradients are the same. The second call has the first one's random numbers
/// and autocast, and leaves no trace in tensors such as batch norm's statistics.
///
/// `function` and `inputs` are copied. A lambda must capture only what lives until the backward pass, so take
/// local variables by value. The result is a tensor, or a tuple, vector or struct with tensors.
template <class Function, class... Inputs>
auto recompute(Function function, Inputs... inputs) {
  using Result = std::decay_t<std::invoke_result_t<Function&, Inputs&...>>;
  static_assert(!std::is_void_v<Result>, "recompute needs a function that returns its tensors");
  std::tuple<Inputs...> arguments(std::move(inputs)...);
  const std::vector<at::Tensor> given = detail::tensors_in(arguments);
  auto first = std::make_shared<std::optional<Result>>();
  const std::vector<at::Tensor> outputs = detail::run_for_recompute(
      [function = std::move(function), arguments = std::move(arguments),
       wanted = std::weak_ptr(first)]() mutable {
        auto copies = arguments;  // The function may assign to its parameters.
        Result result = std::apply(function, copies);
        std::vector<at::Tensor> tensors = detail::tensors_in(result);
        if (const auto place = wanted.lock()) place->emplace(std::move(result));
        return tensors;
      },
      given);
  Result result = std::move(**first);
  auto output = outputs.begin();
  detail::for_each_tensor(result, [&](at::Tensor& tensor) { tensor = *output++; });
  return result;
}

}  // namespace fulmen
