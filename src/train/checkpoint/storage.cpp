#include "train/checkpoint/storage.h"

#include <algorithm>

#include "base/core/snapshot.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

AtomicFile create_free_version(const fs::path& path, const std::vector<fs::path>& replaced) {
  for (int version = 0;; ++version) {
    fs::path name = path;
    if (version > 0) {
      name.replace_filename(concat(path.stem().string(), "-v", version, path.extension().string()));
    }
    const auto taken = [&] { return fs::exists(name) && std::ranges::count(replaced, name) == 0; };
    if (taken()) continue;
    // Asked again under the lock, as another job that shares the folder may have just finished that file.
    if (std::optional<AtomicFile> file = AtomicFile::try_create(name); file && !taken())
      return std::move(*file);
  }
}

}  // namespace

Value without_resume_state(Value checkpoint) {
  if (checkpoint.find("state_dict") == nullptr) return checkpoint;
  checkpoint = without(checkpoint, {"callbacks", "optimizer_states", "lr_schedulers", "MixedPrecision"});
  if (const Value* own = checkpoint.find("fulmen")) checkpoint["fulmen"] = without(*own, {"resume"});
  return checkpoint;
}

fs::path PendingFiles::add(const fs::path& path, SaveOptions options) {
  for (fs::path& old : options.replaces) old = normal_path(old);
  fs::path name = normal_path(path);
  if (!options.overwrite) {
    name = files_.emplace_back(create_free_version(name, options.replaces), options.weights_only).file.path();
  } else if (std::ranges::none_of(files_, [&](const File& other) { return other.file.path() == name; })) {
    files_.emplace_back(AtomicFile::create(name), options.weights_only);
  }
  std::ranges::move(options.replaces, std::back_inserter(replaced_));
  return name;
}

bool PendingFiles::weights_only() const {
  return std::ranges::all_of(files_, &File::weights_only);
}

void PendingFiles::write(const Value& checkpoint, std::int64_t step, RunFolder* folder,
                         const FetchTensor& fetch) {
  using Kind = IndexEntry::Kind;
  std::vector<IndexEntry> entries;
  for (File& pending : files_) {
    write_torch_file(
        pending.weights_only ? without_resume_state(checkpoint) : checkpoint,
        [&](std::string_view bytes) { pending.file.write(bytes); }, fetch);
    pending.file.sync();
    const Value* note = lookup(lookup(checkpoint, "fulmen"), "notes").find(pending.file.path().native());
    entries.push_back({.kind = pending.weights_only ? Kind::weights : Kind::checkpoint,
                       .step = step,
                       .path = pending.file.path(),
                       .note = note != nullptr ? note->as_string() : ""});
  }
  for (const fs::path& old : replaced_) {
    if (std::ranges::count(entries, old, &IndexEntry::path) == 0)
      entries.push_back({.kind = Kind::replaced, .path = old});
  }
  if (folder != nullptr) folder->begin_save(entries);
  for (File& pending : files_) pending.file.commit();
  for (const IndexEntry& entry : entries) {
    if (entry.kind == Kind::replaced) fs::remove(entry.path);
  }
  if (folder != nullptr) folder->end_save();
}

}  // namespace fulmen::detail
