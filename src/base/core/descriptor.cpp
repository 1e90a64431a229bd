#include "base/core/descriptor.h"

#include <cerrno>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <system_error>
#include <unistd.h>

#include <fulmen/core/error.h>

#include "base/core/resources.h"

namespace fulmen::detail {

void throw_errno(const std::string& action) {
  throw Error("cannot ", action, ": ", with_limit(std::generic_category().message(errno)));
}

Descriptor::Descriptor(int number) : number_(number) {
  if (number < 0 || number > STDERR_FILENO) return;
  number_ = fcntl(number, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  close(number);
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Descriptor unnamed_file(const std::filesystem::path& folder) {
  if (Descriptor file{open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600)}) return file;
  std::string name = folder / ".scratch-XXXXXX";  // NFS has no O_TMPFILE.
  Descriptor file(mkostemp(name.data(), O_CLOEXEC));
  if (!file) throw_errno(concat("make a file in ", folder));
  unlink(name.c_str());
  return file;
}

Descriptor file_in_memory(const char* name, std::string_view contents) {
  Descriptor file(memfd_create(name, MFD_CLOEXEC));
  if (!file || !write_all(file, contents)) throw_errno(concat("make a file in memory for ", name));
  return file;
}

bool write_all(const Descriptor& file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file.get(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(static_cast<std::size_t>(written));
  }
  return true;
}

std::uint64_t read_at(const Descriptor& file, std::uint64_t offset, void* into, std::uint64_t length,
                      const std::string& name) {
  std::uint64_t done = 0;
  while (done < length) {
    const ssize_t got =
        pread(file.get(), static_cast<char*>(into) + done, length - done, static_cast<off_t>(offset + done));
    if (got == 0) break;
    if (got < 0 && errno != EINTR) throw_errno("read " + name);
    if (got > 0) done += static_cast<std::uint64_t>(got);
  }
  return done;
}

bool is_at(const Descriptor& file, const std::filesystem::path& path) {
  struct stat opened{};
  struct stat named{};
  return fstat(file.get(), &opened) == 0 && stat(path.c_str(), &named) == 0 && opened.st_ino == named.st_ino;
}

}  // namespace fulmen::detail
