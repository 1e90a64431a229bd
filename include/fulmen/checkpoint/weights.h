#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <torch/nn/module.h>

#include <fulmen/core/convert.h>
#include <fulmen/core/value.h>

// Files that Python reads and writes. Reading only builds data: it never runs anything from the file.
namespace fulmen {

/// The module's live parameters and buffers, in the order of PyTorch's `state_dict()`.
StateDict state_dict(const torch::nn::Module& module);

/// All that a checkpoint, a `torch.save` file, a safetensors file or an index of shards holds, with its
/// tensors on the CPU. Python objects of other kinds come back as nothing, and a warning names them.
Value read_checkpoint(const std::filesystem::path& path);

/// Writes a value as `torch.save` would. The file appears whole or not at all.
void write_checkpoint(const Value& value, const std::filesystem::path& path);

/// The weights in such a file: those under `key`, where "." is the whole file; or else under "state_dict"; or
/// else under a usual key such as "model"; or else all its tensors. Nested dictionaries and lists give dotted
/// names. Throws if two entries could be the model, or if one of the weights cannot be read.
StateDict read_state_dict(const std::filesystem::path& path, const std::string& key = {});

/// What the model passed to `save_hyperparameters`, to build it again.
template <class Hyperparameters>
Hyperparameters read_hyperparameters(const std::filesystem::path& path) {
  return from_value<Hyperparameters>(read_checkpoint(path).at("hyper_parameters"));
}

struct LoadOptions {
  /// As in `read_state_dict`. None is needed if only the whole file, or only one entry, has the names of the
  /// module.
  std::string key = {};
  /// Turns a name in the file into the module's name for it, or into "" to pass it over.
  std::function<std::string(std::string)> rename = {};
  /// Whether anything in the report is an error, which leaves the module as it was.
  bool strict = true;
};

/// What was not loaded.
struct LoadReport {
  /// In both, with different shapes or with types that do not convert.
  std::vector<std::string> misshapen;
  /// In the module only.
  std::vector<std::string> missing;
  /// In the file only, unreadable, or overridden by another name of a tied weight.
  std::vector<std::string> unexpected;
};

/// A second base for a model whose `state_dict` is not just its parameters and buffers by their names.
/// Checkpoints, `ddp_spawn` and the tuner then go by these two.
class CustomStateDict {
 public:
  /// How strictly to load: `resizes` and `strict`.
  struct Rules {
    /// Whether the model's tensors take on the shapes and types that are given.
    bool resizes = false;
    /// Whether anything in the report is an error.
    bool strict = true;
  };

  virtual ~CustomStateDict() = default;
  /// A dictionary, in which parameters and buffers are the live tensors.
  virtual Value state_dict() const = 0;
  /// Takes what `state_dict` has given, and reports what it has not loaded.
  virtual LoadReport load_state_dict(const Value& saved, const Rules& rules) = 0;
};

/// Copies a file's weights into the module's parameters and buffers, which keep their type and device. A
/// tied weight needs only one of its names in the file.
LoadReport load_weights(torch::nn::Module& module, const std::filesystem::path& path,
                        const LoadOptions& options = {});

struct SaveWeightsOptions {
  /// Whether a parameter or a buffer goes into the file. By default, all do.
  std::function<bool(const std::string& name, const at::Tensor& weight)> filter = {};
};

/// Writes the parameters and buffers: as safetensors if the name ends in ".safetensors", else as `torch.save`
/// would. A tied weight is stored once. The file appears whole or not at all.
void save_weights(const torch::nn::Module& module, const std::filesystem::path& path,
                  const SaveWeightsOptions& options = {});

}  // namespace fulmen
