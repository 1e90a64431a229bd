#pragma once

#include <filesystem>

#include <fulmen/core/value.h>

namespace fulmen::detail {

/// A number that changes when the tensors within `value` do. Of those on a device, it sees only the sum and
/// the norm.
std::int64_t fingerprint_of_tensors(Value value);

/// The size and a checksum of a file or a folder, wherever it lies. It reads all of up to 64 MiB, and of more
/// an even sample.
std::string fingerprint_of_files(const std::filesystem::path& path);

}  // namespace fulmen::detail
