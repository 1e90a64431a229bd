#pragma once

#include <concepts>
#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include <torch/nn/module.h>

// Takes a model that is written in C++ to Python, ONNX, C and Fortran. docs/deploying.md shows the way.
namespace fulmen {

struct SaveExportedOptions {
  /// For each input, the dimension that counts the samples, or `std::nullopt` if it has none. By default, it
  /// is the first dimension of each.
  std::vector<std::optional<std::int64_t>> batch_dimensions = {};
};

namespace detail {

struct ExportedFunction {
  std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)> call;
  /// Whether Python gets a tuple, and not one tensor.
  bool gives_tuple = false;
};

template <class Function>
ExportedFunction exported_function(Function function) {
  using Tensors = std::vector<at::Tensor>;
  if constexpr (std::convertible_to<std::invoke_result_t<Function&, const Tensors&>, at::Tensor>) {
    return {.call = [function](const Tensors& inputs) { return Tensors{function(inputs)}; }};
  } else {
    return {.call = std::move(function), .gives_tuple = true};
  }
}

void save_function(torch::nn::Module& model, const ExportedFunction& function,
                   const std::vector<at::Tensor>& examples, const std::filesystem::path& path,
                   const SaveExportedOptions& options);

}  // namespace detail

/// Writes what `function` computes, with `model` in evaluation mode, as a .pt2 file that `torch.export.load`
/// and `load_exported` run. The function gives a tensor, or a vector of them. The file has the model's
/// weights with their names and ties. It takes any batch size, and otherwise the example's types and shapes.
///
/// The function must compute on the calling thread. It runs several times, on other batch sizes too. If no
/// graph would always give its results, as with a branch on a value, this throws and names the operator. The
/// model and the generators stay as they were, and the file appears whole or not at all.
template <std::invocable<const at::Tensor&> Function>
void save_exported(torch::nn::Module& model, Function&& function, const at::Tensor& example,
                   const std::filesystem::path& path, const SaveExportedOptions& options = {}) {
  const auto on_first = [&](const std::vector<at::Tensor>& inputs) { return function(inputs.front()); };
  detail::save_function(model, detail::exported_function(on_first), {example}, path, options);
}

/// The same for a function of several inputs.
template <std::invocable<const std::vector<at::Tensor>&> Function>
void save_exported(torch::nn::Module& model, Function&& function, const std::vector<at::Tensor>& examples,
                   const std::filesystem::path& path, const SaveExportedOptions& options = {}) {
  detail::save_function(model, detail::exported_function(std::ref(function)), examples, path, options);
}

}  // namespace fulmen
