#pragma once

#include <ATen/core/Tensor.h>

#include "base/core/files.h"

// Data that is mapped into memory changes when its file is rewritten, so such files are watched.
namespace fulmen::detail {

/// The bytes of `file`, which is at `path`. It is watched for as long as a tensor has them.
at::Tensor map_and_watch(const InputFile& file, const std::filesystem::path& path);

/// Throws if a watched file has been written to. It looks at `most` of them, in turn.
void expect_mapped_files_unchanged(std::size_t most = SIZE_MAX);

}  // namespace fulmen::detail
