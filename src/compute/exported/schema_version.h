#pragma once

#include <nlohmann/json.hpp>

// Which of PyTorch's export schemas Fulmen reads: all of one major version, as PyTorch itself does. A minor
// version only adds kinds of things, which their readers refuse, and fields.
namespace fulmen::detail {

/// The ends of errors about a file that is too new, and about one that is too old.
inline constexpr const char* schema_remedy = "; upgrade Fulmen, or export it with PyTorch 2.11 to 2.16";
inline constexpr const char* export_again = "; export it again with PyTorch 2.11 to 2.16";

/// The schema of PyTorch 2.14 to 2.16.
inline constexpr std::int64_t known_major = 8;
inline constexpr std::int64_t known_minor = 20;

/// Throws for another major version. Returns whether the minor one is newer than any that Fulmen knows.
bool has_newer_schema(const nlohmann::json& program);

/// These throw at an unknown field that has a value, in a place where it could change a result.
void expect_known_fields(const nlohmann::json& program);
void expect_known_payload(const nlohmann::json& entry);

}  // namespace fulmen::detail
