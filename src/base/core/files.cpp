#include "base/core/files.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <fcntl.h>
#include <iostream>
#include <map>
#include <sys/stat.h>
#include <system_error>
#include <unistd.h>

#include <fulmen/core/error.h>
#include <fulmen/core/messages.h>

#include "base/core/resources.h"
#include "base/core/text.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

fs::path temporary_name(const fs::path& path) {
  return path.parent_path() / ("." + path.filename().string() + ".tmp");
}

[[noreturn]] void throw_second_writer(const fs::path& path) {
  throw Error("cannot write ", path, ": it is being written already; give each writer a name of its own");
}

/// "s3:/bucket" counts, as that is what Python's paths make of a URL.
bool is_url(std::string_view path) {
  const std::string scheme = lower_case(std::string(path.substr(0, path.find('/'))));
  return scheme.size() > 2 && scheme.size() < path.size() && scheme.back() == ':' && scheme.front() >= 'a' &&
         scheme.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789+-.:") == std::string::npos;
}

Descriptor open_to_read(const fs::path& path) {
  if (is_url(path.native())) throw Error("it is a URL; download the file, and give its local path");
  // O_NONBLOCK, or a named pipe would wait here for a writer.
  Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file) throw Error(with_limit(std::generic_category().message(errno)));
  return file;
}

/// Adds the files of `folder` and of those below it. `above` has the folders by which it was reached.
void add_files(const std::filesystem::path& folder, std::vector<std::filesystem::path> above,
               std::map<std::string, std::vector<std::filesystem::path>>& files) {
  const std::filesystem::path real = normal_path(folder);
  if (std::ranges::count(above, real) > 0)
    throw Error("the link ", folder, " leads back to ", real, "; remove it");
  above.push_back(real);
  for (const std::filesystem::path& entry : visible_entries(folder)) {
    std::error_code unreadable;  // Whoever opens such a file reports it.
    if (std::filesystem::is_directory(entry, unreadable)) {
      add_files(entry, above, files);
    } else {
      files[folder.native()].push_back(entry);
    }
  }
}

}  // namespace

void expect_local(const fs::path& path) {
  if (!is_url(path.native())) return;
  throw Error("the path ", path,
              " is a URL, and Fulmen reads and writes local files only; give a local path, and set "
              "remote_dir to keep a copy of the run there");
}

std::vector<std::filesystem::path> visible_entries(const std::filesystem::path& folder) {
  expect_local(folder);
  std::error_code error;
  std::vector<std::filesystem::path> entries;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with('.') && name != "__MACOSX") entries.push_back(entry.path());
  }
  if (error) throw Error("cannot list ", folder, ": ", error.message());
  std::ranges::sort(entries, {}, &std::filesystem::path::native);
  return entries;
}

std::vector<std::filesystem::path> files_under(const std::filesystem::path& folder) {
  std::map<std::string, std::vector<std::filesystem::path>> by_folder;
  add_files(folder, {}, by_folder);
  std::vector<std::filesystem::path> files;
  for (auto& entry : by_folder) std::ranges::move(entry.second, std::back_inserter(files));
  return files;
}

std::vector<fs::path> data_files(const std::vector<fs::path>& paths,
                                 const std::vector<std::string>& extensions, std::string_view reader) {
  std::vector<fs::path> files;
  for (const fs::path& path : paths) {
    if (!fs::is_directory(path)) {
      files.push_back(path);
      continue;
    }
    std::vector<fs::path> found = files_under(path);
    std::erase_if(
        found, [&](const fs::path& file) { return std::ranges::count(extensions, extension_of(file)) == 0; });
    if (found.empty())
      throw Error(reader, ": ", path, " has no file that ends in one of ", join(extensions),
                  "; name the files themselves");
    expect_one_split(path, found);
    std::ranges::move(found, std::back_inserter(files));
  }
  return files;
}

std::string split_named(const std::string& word) {
  static const std::map<std::string, std::string> splits = {
      {"dev", "val"},      {"eval", "val"},      {"holdout", "test"},   {"test", "test"},
      {"testing", "test"}, {"train", "train"},   {"training", "train"}, {"val", "val"},
      {"valid", "val"},    {"validation", "val"}};
  std::string bare = lower_case(word);
  for (const std::string_view ending : {"set", "data"}) {
    if (bare.ends_with(ending)) bare = bare.substr(0, bare.size() - ending.size());
  }
  const auto found = splits.find(bare);
  return found != splits.end() ? found->second : "";
}

void expect_one_split(const std::filesystem::path& folder,
                      const std::vector<std::filesystem::path>& contents) {
  std::map<std::string, std::filesystem::path> found;
  bool has_held_out = false;
  for (const std::filesystem::path& entry : contents) {
    const std::filesystem::path relative = entry.lexically_relative(folder);
    const std::string own = split_named(relative.begin()->stem());
    has_held_out = has_held_out || own == "test" || own == "val";
    std::string name = lower_case(relative);
    std::ranges::replace_if(name, [](char c) { return c < 'a' || c > 'z'; }, ' ');
    std::istringstream words(name);
    std::string split;
    for (std::string word; split.empty() && words >> word;) split = split_named(word);
    found.try_emplace(split, entry);
  }
  if (!has_held_out) found.erase("");
  if (found.size() < 2) return;
  throw Error(
      "the folder ", folder, " has both ", found.begin()->second, " and ", found.rbegin()->second,
      ", which would be read as one set of data; name one of them, or rename them if they are no splits");
}

std::uint64_t most_unpacked(std::uint64_t size) {
  return std::max<std::uint64_t>(256U << 20U, 64 * size);
}

void expect_moderate_unpacking(std::uint64_t size, std::uint64_t unpacked, std::string_view remedy) {
  if (unpacked <= most_unpacked(size)) return;
  throw Error("its ", size, " bytes unpack to more than the limit, which is 256 MiB or 64 times the size; ",
              remedy);
}

std::string extension_of(const std::filesystem::path& path) {
  return lower_case(path.extension());
}

void create_folder(const fs::path& folder) {
  expect_local(folder);
  std::error_code error;
  if (!folder.empty()) fs::create_directories(folder, error);
  if (error) throw Error("cannot create the folder ", folder, ": ", error.message());
}

InputFile::InputFile(const fs::path& path) : InputFile(open_to_read(path)) {}

InputFile::InputFile(Descriptor file) : file_(std::move(file)) {
  struct stat status{};
  if (fstat(file_.get(), &status) != 0) throw_errno("read it");
  if (!S_ISREG(status.st_mode)) {
    throw Error(S_ISDIR(status.st_mode) ? "it is a folder" : "it is not a plain file");
  }
  size_ = static_cast<std::uint64_t>(status.st_size);
}

void InputFile::expect(std::uint64_t offset, std::uint64_t length) const {
  if (offset > size_ || length > size_ - offset) {
    throw Error("it is cut short or damaged: it has ", size_, " bytes, but refers to ", length, " at offset ",
                offset);
  }
}

void InputFile::read(std::uint64_t offset, void* into, std::uint64_t length) const {
  expect(offset, length);
  if (read_at(file_, offset, into, length, "it") < length) throw Error("it shrank while it was being read");
}

std::string InputFile::read(std::uint64_t offset, std::uint64_t length) const {
  expect(offset, length);
  std::string bytes(length, '\0');
  read(offset, bytes.data(), length);
  return bytes;
}

std::optional<AtomicFile> AtomicFile::try_create(const fs::path& path) {
  expect_local(path);
  if (!path.has_filename() || fs::is_directory(path)) throw Error("cannot write ", path, ": it is a folder");
  create_folder(path.parent_path());
  const fs::path temporary = temporary_name(path);
  const bool is_new = access(temporary.c_str(), F_OK) != 0;
  LockableFile file(temporary, O_WRONLY | O_CREAT | O_NOFOLLOW);
  if (!file) throw_errno(concat("write ", path));
  // The previous holder of the lock may have renamed the file in the meantime.
  if (file.try_lock() == LockState::busy || !is_at(file.descriptor(), temporary)) return std::nullopt;
  if (is_new) {
    if (ftruncate(file.descriptor().get(), 0) != 0) throw_errno(concat("write ", path));
    return AtomicFile(path, std::move(file));
  }
  // Where locks do not reach across machines, its writer may be alive. The two must not share one file.
  if (unlink(temporary.c_str()) != 0 && errno != ENOENT) throw_errno(concat("write ", path));
  return try_create(path);
}

AtomicFile AtomicFile::create(const fs::path& path) {
  std::optional<AtomicFile> file = try_create(path);
  if (!file) throw_second_writer(path);
  return std::move(*file);
}

AtomicFile::~AtomicFile() {
  if (file_ && is_at(file_.descriptor(), temporary_name(path_))) unlink(temporary_name(path_).c_str());
}

void AtomicFile::write(std::string_view bytes) {
  if (!write_all(file_.descriptor(), bytes)) throw_errno(concat("write ", path_));
}

void AtomicFile::sync() {
  if (!std::exchange(synced_, true) && fsync(file_.descriptor().get()) != 0)
    throw_errno(concat("write ", path_));
}

void AtomicFile::recover(const fs::path& path) {
  LockableFile file(temporary_name(path), O_WRONLY | O_NOFOLLOW);
  if (file && file.try_lock() != LockState::busy) AtomicFile(path, std::move(file)).commit();
}

void AtomicFile::remove_abandoned(const fs::path& folder, std::string_view ending) {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with('.') || !name.ends_with(concat(ending, ".tmp"))) continue;
    const LockableFile file(entry.path(), O_WRONLY | O_NOFOLLOW | O_NONBLOCK);
    // On a file system without locks, the file may be a live job's.
    if (file && file.try_lock() == LockState::free && is_at(file.descriptor(), entry.path())) {
      fs::remove(entry.path(), ignored);
    }
  }
}

void AtomicFile::commit() {
  sync();
  const fs::path temporary = temporary_name(path_);
  if (!is_at(file_.descriptor(), temporary) && access(temporary.c_str(), F_OK) == 0)
    throw_second_writer(path_);
  if (rename(temporary.c_str(), path_.c_str()) != 0) throw_errno(concat("write ", path_));
  file_ = {};
  // The new name survives a power cut only once its folder is synced.
  const Descriptor folder(
      open(fs::absolute(path_).parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder) fsync(folder.get());
}

std::string contents_of(const fs::path& path) {
  expect_local(path);
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && errno == ENOENT) return {};
  if (!file) throw_errno(concat("read ", path));
  std::string contents;
  std::array<char, 1U << 14U> chunk{};
  while (const ssize_t got = read(file.get(), chunk.data(), chunk.size())) {
    if (got < 0 && errno != EINTR) throw_errno(concat("read ", path));
    if (got > 0) contents.append(chunk.data(), static_cast<std::size_t>(got));
  }
  return contents;
}

fs::path normal_path(const fs::path& path) {
  expect_local(path);
  std::error_code error;
  const fs::path absolute = fs::absolute(path.empty() ? "." : path);
  const fs::path resolved = fs::weakly_canonical(absolute, error);
  const fs::path normal = error ? absolute.lexically_normal() : resolved;
  return normal.has_filename() ? normal : normal.parent_path();
}

fs::path proximate_path(const fs::path& path) {
  return path.empty() ? path : normal_path(path).lexically_proximate(normal_path("."));
}

bool leads_out(const fs::path& relative) {
  return !relative.empty() && *relative.begin() == "..";
}

void flush_output() {
  std::cout.flush();
  std::fflush(nullptr);
}

void expect_output_written() {
  if (!std::cout.flush() || std::fflush(stdout) != 0) throw_errno("write the output");
}

void expect_writable(const fs::path& folder) {
  create_folder(folder);
  if (access(folder.c_str(), W_OK | X_OK) != 0) throw_errno(concat("write to the folder ", folder));
}

fs::path set_aside(const fs::path& file) {
  if (!fs::exists(file)) return {};
  const auto place = [&](int number) {
    return file.parent_path() / "earlier" / concat(number) / file.filename();
  };
  int number = 1;
  while (fs::exists(place(number))) ++number;
  create_folder(place(number).parent_path());
  fs::rename(file, place(number));
  return place(number);
}

void write_file(const fs::path& path, std::string_view contents) {
  AtomicFile file = AtomicFile::create(path);
  file.write(contents);
  file.commit();
}

}  // namespace fulmen::detail
