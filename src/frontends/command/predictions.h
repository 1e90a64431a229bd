#pragma once

#include "frontends/recipe/data/file_data.h"

// The file that `predict` writes. Its ending tells its format.
namespace fulmen::detail {

/// Throws unless predictions can go there. They replace only earlier ones, and none of the `inputs`.
void expect_free_output(const std::filesystem::path& output,
                        std::initializer_list<std::filesystem::path> inputs);

void write_predictions(const Outputs& outputs, std::optional<Loss> loss, FileData& data,
                       const std::filesystem::path& output);

}  // namespace fulmen::detail
