#pragma once

#include <filesystem>

#include "base/formats/torch_file.h"

namespace fulmen::detail {

/// Reads a file of torch.save or safetensors, or all the shards that an index such as
/// model.safetensors.index.json names. The contents show which it is.
Value read_any_format(const std::filesystem::path& path, const OnUnread& on_unread,
                      ChooseTensors mapped = nullptr);

/// Names a part of a file that cannot be read.
std::string unread_text(const std::string& name, const std::string& kind);

/// `read_checkpoint`. For `mapped`, see `read_torch_file`.
Value read_with_warning(const std::filesystem::path& path, ChooseTensors mapped);

}  // namespace fulmen::detail
