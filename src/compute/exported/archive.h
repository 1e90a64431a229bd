#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <ATen/core/Tensor.h>
#include <nlohmann/json.hpp>

// A .pt2 file: a zip archive with a graph in JSON, and the bytes of its tensors.
namespace fulmen::detail {

struct Archive {
  /// What torch/_export/serde/schema.py calls an ExportedProgram.
  nlohmann::json program;
  /// The state dict. Tied weights are one tensor.
  std::map<std::string, at::Tensor> weights;
  /// Other tensors, buffers that are not persistent among them.
  std::map<std::string, at::Tensor> constants;
};

enum class ModelFormat : std::uint8_t { none, exported, torchscript };
ModelFormat model_format(const std::filesystem::path& path);

/// It may throw the errors of `nlohmann::json` too.
Archive read_archive(const std::filesystem::path& path);

/// The file has numbers of its own for element types.
at::ScalarType element_type_of(const nlohmann::json& number);

}  // namespace fulmen::detail
