#include "train/runs/run_folder.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <fcntl.h>
#include <fstream>
#include <ranges>
#include <set>
#include <sys/file.h>
#include <thread>
#include <unistd.h>

#include <fulmen/core/error.h>

#include "base/core/environment.h"
#include "distributed/launch/slurm.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr std::string_view version_prefix = "version_";
constexpr std::string_view lock_name = ".lock";

/// The entries of a folder, or none if it cannot be read.
fs::directory_iterator entries_of(const fs::path& folder) {
  std::error_code ignored;
  return {folder, ignored};
}

std::int64_t version_of(const fs::path& folder) {
  const std::string name = folder.filename().string();
  int version = -1;
  if (name.starts_with(version_prefix)) {
    std::from_chars(name.data() + version_prefix.size(), name.data() + name.size(), version);
  }
  return version;
}

/// Whoever creates a folder owns it.
bool claim(const fs::path& folder) {
  std::error_code error;
  const bool created = fs::create_directory(folder, error);
  if (error && error != std::errc::file_exists) {
    throw Error("cannot create the run folder ", folder, ": ", error.message());
  }
  return created;
}

void finish_interrupted_save(const fs::path& folder) {
  std::vector<IndexEntry> entries = read_index(folder);
  auto entry = std::ranges::find_if(entries.rbegin(), entries.rend(), [](const IndexEntry& one) {
                 return one.kind >= IndexEntry::Kind::done;
               }).base();
  if (entry == entries.end()) return;
  bool all_there = true;
  for (; entry != entries.end(); ++entry) {
    if (entry->kind != IndexEntry::Kind::replaced) {
      AtomicFile::recover(entry->path);
      all_there = all_there && fs::exists(entry->path);
    } else if (all_there && entry->path.extension() == ".ckpt") {
      fs::remove(entry->path);
    }
  }
  entries.push_back({.kind = IndexEntry::Kind::done});
  write_index(folder, entries);
}

/// SLURM has ended that attempt, or given its node up, and NFS can keep the lock of a dead node for good.
void break_lock_of_earlier_attempt(const fs::path& lock, const std::string& job, int requeues) {
  std::string holder;
  int its_requeues = 0;
  if (std::ifstream(lock) >> holder >> its_requeues && holder == job && its_requeues < requeues)
    fs::remove(lock);
}

}  // namespace

RunFolder::RunFolder(const fs::path& path) : path_(normal_path(path)) {
  create_folder(path_);
  const std::optional<std::string> job = slurm_job();
  const int requeues = number_variable("SLURM_RESTART_COUNT").value_or(0);
  if (job && requeues > 0) break_lock_of_earlier_attempt(path_ / lock_name, *job, requeues);
  lock_ = Descriptor(open((path_ / lock_name).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!lock_) throw_errno(concat("write to the run folder ", path_));
  // The ranks of a job that was just killed may need a moment to go.
  const auto deadline = std::chrono::steady_clock::now() + 2s;
  while (!try_lock(lock_)) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw Error("another job is writing to the run folder ", path_,
                  "; wait for it, or choose another run_name; if its machine has died, delete ",
                  path_ / lock_name);
    }
    std::this_thread::sleep_for(20ms);
  }
  // If this fails, the lock is only harder to break.
  if (ftruncate(lock_.get(), 0) == 0 && job && write_all(lock_, concat(*job, ' ', requeues, '\n')))
    fsync(lock_.get());
  finish_interrupted_save(path_);
  AtomicFile::remove_abandoned(path_);
  AtomicFile::remove_abandoned(path_ / "checkpoints");
}

RunFolder RunFolder::create_next(const fs::path& root, const Taken& taken) {
  create_folder(root);
  std::int64_t version = 0;
  for (const auto& entry : entries_of(root)) version = std::max(version, version_of(entry.path()) + 1);
  for (const std::string& name : taken) version = std::max(version, version_of(name) + 1);
  while (!claim(root / concat(version_prefix, version))) ++version;
  return RunFolder(root / concat(version_prefix, version));
}

RunFolder RunFolder::create_free(const fs::path& root, const std::string& name, const Taken& taken) {
  create_folder(root);
  fs::path path = root / name;
  for (int number = 2; taken.contains(path.filename()) || !claim(path); ++number)
    path = root / concat(name, '-', number);
  return RunFolder(path);
}

bool RunFolder::is_locked(const fs::path& folder) {
  const Descriptor lock(open((folder / lock_name).c_str(), O_RDONLY | O_CLOEXEC));
  return lock && flock(lock.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

bool RunFolder::has_index(const fs::path& folder) {
  std::error_code ignored;
  return !folder.empty() && fs::exists(folder / index_name, ignored);
}

std::optional<fs::path> RunFolder::newest(const fs::path& root) {
  std::vector<std::tuple<fs::file_time_type, std::int64_t, fs::path>> runs;
  for (const auto& entry : entries_of(root)) {
    std::error_code error;
    const auto time = fs::last_write_time(entry.path() / index_name, error);
    if (!error) runs.emplace_back(time, version_of(entry.path()), entry.path());
  }
  return runs.empty() ? std::nullopt : std::optional(std::get<fs::path>(std::ranges::max(runs)));
}

std::vector<fs::path> RunFolder::checkpoints(const fs::path& folder) {
  std::vector<fs::path> found;
  if (!has_index(folder)) {
    // Someone has copied the checkpoints alone.
    for (const auto& entry : entries_of(folder / "checkpoints")) {
      if (entry.path().extension() == ".ckpt" && entry.is_regular_file()) {
        found.push_back(normal_path(entry.path()));
      }
    }
    std::ranges::sort(found, std::greater(), [](const fs::path& file) { return fs::last_write_time(file); });
  }
  for (const std::vector<IndexEntry> live = live_entries(folder);
       const auto& entry : live | std::views::reverse) {
    if (entry.kind == IndexEntry::Kind::checkpoint) found.push_back(normal_path(entry.path));
  }
  return found;
}

std::vector<IndexEntry> RunFolder::live_entries(const fs::path& folder) {
  std::vector<IndexEntry> live;
  std::set<std::string> seen;
  for (const std::vector<IndexEntry> all = read_index(folder);
       const auto& entry : all | std::views::reverse) {
    if (entry.kind == IndexEntry::Kind::done || entry.kind == IndexEntry::Kind::replaced) continue;
    std::error_code ignored;
    const bool exists = entry.kind == IndexEntry::Kind::stopped || fs::is_regular_file(entry.path, ignored);
    if (seen.insert(entry.path).second && exists) live.push_back(entry);
  }
  std::ranges::reverse(live);
  return live;
}

void RunFolder::begin_run() {
  lists_earlier_run_ = has_index(path_);
  if (!lists_earlier_run_) write_index(path_, {});
}

void RunFolder::resume_run(std::vector<IndexEntry> earlier, IndexEntry checkpoint) {
  if (const auto listed = std::ranges::find(earlier, checkpoint.path, &IndexEntry::path);
      listed != earlier.end()) {
    checkpoint.note = listed->note;
    earlier.erase(listed);
  }
  earlier.insert(earlier.end(), {checkpoint, {.kind = IndexEntry::Kind::done}});
  write_index(path_, earlier);
}

void RunFolder::begin_save(const std::vector<IndexEntry>& entries) {
  std::exchange(lists_earlier_run_, false) ? write_index(path_, entries) : append_to_index(path_, entries);
}

void RunFolder::end_save() const {
  append_to_index(path_, {{.kind = IndexEntry::Kind::done}});
}

void RunFolder::record_stop(std::int64_t step) const {
  if (!lists_earlier_run_) append_to_index(path_, {{.kind = IndexEntry::Kind::stopped, .step = step}});
}

}  // namespace fulmen::detail
