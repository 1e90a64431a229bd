#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <torch/nn/module.h>

#include <fulmen/core/value.h>

// Models that were defined in Python. docs/python-models.md says how to export one.
namespace fulmen {

/// A model from a file. Its submodules, parameters and buffers have Python's names, ties and `requires_grad`.
class ExportedModule : public torch::nn::Module {
 public:
  /// An input's `name` and `type`.
  struct Input {
    std::string name;
    /// The element type that it must have. TorchScript does not record one.
    std::optional<at::ScalarType> type = std::nullopt;
  };

  /// The first output of a model that has one input.
  at::Tensor forward(const at::Tensor& input);

  /// Takes the model's tensor inputs and gives its outputs, with tuples, lists and dictionaries flattened in
  /// order. An output that is `None` is an undefined tensor, and a number is a tensor without dimensions.
  virtual std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs) = 0;

  /// What `run` takes.
  virtual std::vector<Input> inputs() const = 0;

  /// Its operators in a line, which is the same for each export of one model. TorchScript gives none.
  virtual std::string graph_summary() const { return {}; }

  /// What `fulmen export` has noted of the data, such as its "columns" and "classes". Other files have
  /// nothing.
  virtual Value description() const { return {}; }

  /// Unlike in LibTorch, a new type leaves whole numbers alone. Complex ones follow to float32 and float64.
  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Dtype dtype, bool non_blocking = false) override;
  using Module::to;

 protected:
  ExportedModule() : Module("ExportedModule") {}
};

struct ExportedOptions {
  /// Says that only the model's dropout and norms depend on its mode, so that a graph of training can serve
  /// for evaluation. Without it, that is allowed only for the classes of `torch.nn`.
  bool derive_evaluation = false;
  /// For a file of `torch.export.save`: the same model, exported after `model.eval()`. Evaluation then runs
  /// that file's graph, with the weights of this module.
  std::filesystem::path evaluation_file = {};
  /// Namespaces of custom operators that the file may call, such as "torchvision". Your program must link
  /// them.
  std::vector<std::string> operator_namespaces = {};
  /// Submodules that run again in the backward pass, as with `fulmen::recompute`, to save memory. A `*`
  /// stands for one part of a name, as in "transformer.h.*".
  std::vector<std::string> recompute = {};
};

/// Reads a file of Fulmen, `fulmen_export.export` or `torch.export.save`, with its tensors on the CPU. The
/// last loads in the mode that it was exported in, and is refused if it shows that it has lost a backward
/// pass or an input. A file can call only LibTorch's tensor operators: it runs no other code, and touches no
/// other file.
std::shared_ptr<ExportedModule> load_exported(const std::filesystem::path& path,
                                              const ExportedOptions& options = {});

/// Reads a scripted or traced model that `torch.jit.save` wrote. Such a file holds code, which runs as it
/// loads, so load only one that you trust.
std::shared_ptr<ExportedModule> load_torchscript(const std::filesystem::path& path);

}  // namespace fulmen
