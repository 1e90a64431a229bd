#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

namespace fulmen::detail {

/// Throws "cannot <action>: <what errno says>".
[[noreturn]] void throw_errno(const std::string& action);

/// Owns a file descriptor. One that has the number of a closed standard stream is given another.
class Descriptor {
 public:
  explicit Descriptor(int number = -1);
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

/// An empty file in `folder` that is gone once it is closed.
Descriptor unnamed_file(const std::filesystem::path& folder);

/// A file with those contents that is in memory alone. `name` is what /proc and errors call it.
Descriptor file_in_memory(const char* name, std::string_view contents = {});

/// Writes all of `bytes`, or returns false with errno set.
bool write_all(const Descriptor& file, std::string_view bytes);

/// Reads `length` bytes, or fewer if the file ends before, and returns how many. `name` is for an error.
std::uint64_t read_at(const Descriptor& file, std::uint64_t offset, void* into, std::uint64_t length,
                      const std::string& name);

/// Whether `path` still names the open file.
bool is_at(const Descriptor& file, const std::filesystem::path& path);

}  // namespace fulmen::detail
