#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>
#include <nlohmann/json.hpp>

#include <fulmen/core/value.h>

#include "compute/exported/tensor_meta.h"

// A .pt2 file: a zip archive with a graph in JSON, and the bytes of its tensors.
namespace fulmen::detail {

struct ArchivedGraph {
  /// What torch/_export/serde/schema.py calls an ExportedProgram.
  nlohmann::json program;
  /// The tensors that are not in the state dict, such as buffers that are not persistent.
  std::map<std::string, at::Tensor> constants;
};

/// Whether the caller gives that input. The others come first, and are the model's own tensors.
inline bool is_argument(const nlohmann::json& input_spec) {
  return input_spec.contains("user_input") || input_spec.contains("constant_input");
}

/// Whether an argument is a whole number that the export has left free.
inline bool is_free_number(const nlohmann::json& argument) {
  return argument.contains("as_sym_int") && argument.at("as_sym_int").contains("as_name");
}

struct Archive {
  ArchivedGraph main;
  /// The state dict. Tied weights are one tensor.
  std::map<std::string, at::Tensor> weights;
  /// What `fulmen_export` adds: the graph of evaluation, and the modules that evaluate in the main one too.
  std::optional<ArchivedGraph> evaluation = std::nullopt;
  std::vector<std::string> always_evaluating = {};
  /// Only a file that Fulmen has written has one. Its graph is that of evaluation.
  Value description = {};
};

/// `torch.export.load` gives it among its `extra_files`.
inline constexpr const char* description_record = "extra/fulmen.json";

enum class ModelFormat : std::uint8_t { none, exported, torchscript };
ModelFormat model_format(const std::filesystem::path& path);
/// Whether it is a .pt2 file that has a description.
bool is_written_by_fulmen(const std::filesystem::path& path);

/// It may throw the errors of `nlohmann::json` too.
Archive read_archive(const std::filesystem::path& path);

/// The tensors that the export was given as examples, in order. There are none if the file does not hold
/// them.
std::vector<at::Tensor> read_examples(const std::filesystem::path& path);

}  // namespace fulmen::detail
