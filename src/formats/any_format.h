#pragma once

#include <filesystem>

#include "formats/unread.h"

namespace fulmen::detail {

/// Reads a file of torch.save or safetensors, or all the shards that an index such as
/// model.safetensors.index.json names. The contents show which it is.
Value read_any_format(const std::filesystem::path& path, const OnUnread& on_unread);

}  // namespace fulmen::detail
