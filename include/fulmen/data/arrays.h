#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <fulmen/core/value.h>

// NumPy's files. Arrays of numbers and booleans are read; others, such as Python objects, are refused.
namespace fulmen {

/// The array of a `numpy.save` file. From 16 MiB on, the file is mapped and not read, so it may be larger
/// than the memory, and must not be rewritten while the tensor lives. Changing the tensor leaves the file as
/// it is.
at::Tensor read_npy(const std::filesystem::path& path);

/// The arrays of a `numpy.savez` or `numpy.savez_compressed` file, by name and in the file's order.
/// If `names` has any, only those are read, and each must be there.
StateDict read_npz(const std::filesystem::path& path, const std::vector<std::string>& names = {});

/// Writes what `numpy.load` reads. NumPy has no bfloat16, which becomes float32. The file appears whole or
/// not at all.
void write_npz(const StateDict& arrays, const std::filesystem::path& path);

}  // namespace fulmen
