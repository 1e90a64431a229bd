#pragma once

#include "compute/exported/archive.h"

namespace fulmen::detail {

/// Writes the main graph, its tensors and the description, as `torch.export.save` would. The file's examples
/// are zeros, and so hold no data of the user's. It appears whole or not at all.
void write_archive(const Archive& archive, const std::filesystem::path& path);

}  // namespace fulmen::detail
