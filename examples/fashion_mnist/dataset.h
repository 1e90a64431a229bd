#pragma once

#include <filesystem>
#include <string>

#include <torch/data/example.h>
#include <torch/types.h>

namespace fashion {

/// The subset that is kept with the examples.
std::filesystem::path bundled_data();

/// Reads the IDX files of "train" or "t10k", gzipped or not. The images come as [count, 1, 28, 28],
/// normalized.
torch::data::Example<> read_split(const std::filesystem::path& folder, const std::string& split);

}  // namespace fashion
