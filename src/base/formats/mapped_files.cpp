#include "base/formats/mapped_files.h"

#include <atomic>
#include <mutex>
#include <sys/stat.h>

#include "base/formats/tensors.h"

namespace fulmen::detail {
namespace {

struct WatchedFile {
  std::filesystem::path path;
  struct stat status;
  c10::weak_intrusive_ptr<c10::StorageImpl> memory;

  bool is(const struct stat& other) const {
    return other.st_dev == status.st_dev && other.st_ino == status.st_ino;
  }
  bool is_rewritten_by(const struct stat& now) const {
    return is(now) && (now.st_size != status.st_size || now.st_mtim.tv_sec != status.st_mtim.tv_sec ||
                       now.st_mtim.tv_nsec != status.st_mtim.tv_nsec);
  }
};

struct WatchList {
  std::atomic<bool> is_used = false;
  std::mutex mutex;
  std::vector<WatchedFile> files;
  std::size_t next = 0;
};

WatchList& watch_list() {
  static WatchList list;
  return list;
}

}  // namespace

at::Tensor map_and_watch(const InputFile& file, const std::filesystem::path& path) {
  struct stat status = {};
  if (fstat(file.descriptor().get(), &status) != 0) throw_errno("look at it");
  at::Tensor bytes = map_memory(file, 0, file.size());
  WatchList& list = watch_list();
  const std::scoped_lock lock(list.mutex);
  // A program that reads a file again knows that it has changed.
  std::erase_if(list.files,
                [&](const WatchedFile& old) { return old.memory.expired() || old.is_rewritten_by(status); });
  list.files.push_back({std::filesystem::absolute(path), status, bytes.storage().getWeakStorageImpl()});
  list.is_used = true;
  return bytes;
}

void expect_mapped_files_unchanged(std::size_t most) {
  WatchList& list = watch_list();
  if (!list.is_used) return;
  const std::scoped_lock lock(list.mutex);
  for (most = std::min(most, list.files.size()); most > 0; --most) {
    const WatchedFile& file = list.files[list.next++ % list.files.size()];
    // One that has been deleted, or replaced by a rename, keeps its contents.
    if (struct stat now = {};
        !file.memory.expired() && stat(file.path.c_str(), &now) == 0 && file.is_rewritten_by(now)) {
      throw Error("the data ", file.path,
                  " has been rewritten while it was in use, which has changed its tensor; write new data to "
                  "another file, or clone the tensor after reading it");
    }
  }
}

}  // namespace fulmen::detail
