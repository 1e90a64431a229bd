#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>

#include "base/core/files.h"

namespace fulmen::detail {

/// A part of a file, or all of it.
struct FileRange {
  FileRange(const InputFile& whole) : FileRange(whole, 0, whole.size()) {}
  FileRange(const InputFile& whole, std::uint64_t start, std::uint64_t length)
      : file(&whole), offset(start), size(length) {}

  const InputFile* file;
  std::uint64_t offset;
  std::uint64_t size;
};

/// The files under one URL of an object store, by their relative names. Each function throws an `Error` if
/// the store fails it.
class RemoteStore {
 public:
  struct File {
    std::chrono::system_clock::time_point modified;
    std::uint64_t size = 0;
  };
  using Listing = std::map<std::string, File>;

  virtual ~RemoteStore() = default;
  /// The files below a folder, which need not exist, by their names from there.
  virtual Listing list(const std::string& folder) = 0;
  /// Returns false if there is no such file.
  virtual bool read(const std::string& name, const std::function<void(std::string_view)>& sink) = 0;
  /// The file appears whole or not at all.
  virtual void write(const std::string& name, const FileRange& contents) = 0;
  virtual void remove(const std::string& name) = 0;
};

/// fulmen::arrow sets this before `main`, in a program that links it.
inline std::unique_ptr<RemoteStore> (*open_remote_store)(const std::string& url) = nullptr;
/// libfulmen_c has this instead, which sets `open_remote_store` or throws.
inline void (*load_remote_store)() = nullptr;

}  // namespace fulmen::detail
