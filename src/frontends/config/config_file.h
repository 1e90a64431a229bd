#pragma once

#include <filesystem>
#include <string>

#include <fulmen/core/value.h>

namespace fulmen::detail {

inline constexpr std::size_t most_config_bytes = 1U << 20U;

/// YAML as lists, dictionaries, nulls and text. Throws past 1 MiB, 32 levels or 100,000 values.
Value parse_yaml(const std::string& text);
/// The same, of a file whose top level is a mapping or empty.
Value read_config(const std::filesystem::path& path);

}  // namespace fulmen::detail
