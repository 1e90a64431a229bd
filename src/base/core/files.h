#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <fulmen/core/error.h>

#include "base/core/descriptor.h"
#include "base/core/lockable_file.h"

namespace fulmen::detail {

/// Throws if the path is a URL, such as "s3://bucket/x". The functions below do that themselves.
void expect_local(const std::filesystem::path& path);

/// Replaces `path` in one move, so that a crash leaves either the old contents or the new.
void write_file(const std::filesystem::path& path, std::string_view contents);

/// All of a file, or nothing if it does not exist.
std::string contents_of(const std::filesystem::path& path);

/// An absolute path without dots or links, so that equal files have equal names.
std::filesystem::path normal_path(const std::filesystem::path& path);
/// The same from the working folder, so that it holds when that is moved. An empty path stays empty.
std::filesystem::path proximate_path(const std::filesystem::path& path);
/// Whether a relative path ends outside the folder that it starts from.
bool leads_out(const std::filesystem::path& relative);

/// Creates the folder if need be, and throws unless files can be made in it.
void expect_writable(const std::filesystem::path& folder);

/// Moves a file that an earlier run has left, if there is one, into the folder "earlier" beside it.
/// Returns where it is now.
std::filesystem::path set_aside(const std::filesystem::path& file);

/// Of both the C and the C++ streams.
void flush_output();
/// Throws unless all that was printed has arrived.
void expect_output_written();

void create_folder(const std::filesystem::path& folder);

/// What a folder holds directly, sorted by name. Names that start with a dot, and "__MACOSX", are left out.
std::vector<std::filesystem::path> visible_entries(const std::filesystem::path& folder);

/// The files in a folder and below it, through links too. They are sorted by folder, and then by name.
std::vector<std::filesystem::path> files_under(const std::filesystem::path& folder);

/// Throws if the names of `contents` show that a folder which is read as one has, say, both training and test
/// data.
void expect_one_split(const std::filesystem::path& folder,
                      const std::vector<std::filesystem::path>& contents);
/// The `paths`, with each folder replaced by the files under it that have one of the `extensions`. Throws, in
/// the name of the `reader`, if a folder has none.
std::vector<std::filesystem::path> data_files(const std::vector<std::filesystem::path>& paths,
                                              const std::vector<std::string>& extensions,
                                              std::string_view reader);
/// "train", "val" or "test" if the word is a usual name for that part of the data, and else empty.
std::string split_named(const std::string& word);

/// What a compressed file of that size may unpack to.
std::uint64_t most_unpacked(std::uint64_t size);
/// Throws, with the `remedy`, if it unpacks to more.
void expect_moderate_unpacking(std::uint64_t size, std::uint64_t unpacked, std::string_view remedy);

/// In lower case, with its dot.
std::string extension_of(const std::filesystem::path& path);

/// A file to read at any offset.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);
  explicit InputFile(Descriptor file);

  std::uint64_t size() const { return size_; }

  /// These throw if the file does not reach that far; `expect` does no more than that.
  void expect(std::uint64_t offset, std::uint64_t length) const;
  void read(std::uint64_t offset, void* into, std::uint64_t length) const;
  std::string read(std::uint64_t offset, std::uint64_t length) const;
  /// The first bytes, which show its format.
  std::string start() const { return read(0, size_ < 32 ? size_ : 32); }
  const Descriptor& descriptor() const { return file_; }

 private:
  Descriptor file_;
  std::uint64_t size_ = 0;
};

/// Runs `work`, and adds the file's name to its error.
template <class Work>
auto reading(const std::filesystem::path& path, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error("cannot read ", path, ": ", error.what());
  }
}

/// A file that appears whole or not at all: it is written under a temporary name, synced and renamed.
/// The temporary file is locked, so it also reserves the name, and one left by a crash is replaced.
class AtomicFile {
 public:
  /// Empty if someone else is writing to `path`.
  static std::optional<AtomicFile> try_create(const std::filesystem::path& path);
  static AtomicFile create(const std::filesystem::path& path);

  AtomicFile(AtomicFile&&) noexcept = default;
  AtomicFile& operator=(AtomicFile&&) = delete;
  ~AtomicFile();

  const std::filesystem::path& path() const { return path_; }
  void write(std::string_view bytes);
  /// Puts the contents on the disk, still under the temporary name. `commit` does it too.
  void sync();
  void commit();

  /// Finishes the commit of a file that was synced by a process that was then killed.
  static void recover(const std::filesystem::path& path);
  /// Deletes the temporary files that killed processes have left in `folder`, for names with that ending.
  static void remove_abandoned(const std::filesystem::path& folder, std::string_view ending = {});

 private:
  AtomicFile(std::filesystem::path path, LockableFile file)
      : path_(std::move(path)), file_(std::move(file)) {}

  std::filesystem::path path_;
  LockableFile file_;
  bool synced_ = false;
};

}  // namespace fulmen::detail
