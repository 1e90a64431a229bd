#pragma once

#include <filesystem>
#include <optional>
#include <string>

// Vendors ship their runtimes inside Python packages. These functions find them without running Python.
namespace fulmen::detail {

/// The folder of the first package with that name: on PYTHONPATH, beside LibTorch, or in the active virtual
/// or conda environment.
std::optional<std::filesystem::path> find_package(const std::string& name);

/// Ends the error about a package that was not found.
inline constexpr const char* where_packages_go =
    "Fulmen looks on PYTHONPATH, beside LibTorch, and in the active virtual or conda environment";

/// The version that pip has recorded for the package in that folder, or "unknown".
std::string version_of_package(const std::filesystem::path& folder);

/// Whether this process is a Python that has imported torch. There, only an import sets a runtime up in full.
bool is_within_pytorch();

}  // namespace fulmen::detail
