#pragma once

#include <filesystem>
#include <functional>

#include <fulmen/core/value.h>

#include "core/files.h"

// A model in several files, with an index such as model.safetensors.index.json.
namespace fulmen::detail {

bool is_shard_index(const InputFile& file);

/// The tensors of all the shards that the index names in `folder`, each of which `read_shard` reads.
Value read_shards(const InputFile& index, const std::filesystem::path& folder,
                  const std::function<Value(const InputFile&)>& read_shard);

}  // namespace fulmen::detail
