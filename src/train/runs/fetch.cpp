#include "train/runs/fetch.h"

#include <fulmen/core/messages.h>

#include "base/core/text.h"
#include "distributed/launch/launchers.h"
#include "train/runs/remote_run.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

/// Neither copy of a run continues the other.
struct Diverged : Error {
  using Error::Error;
};

fs::file_time_type file_time(std::chrono::system_clock::time_point time) {
  return std::chrono::file_clock::from_sys(time);
}

void download_file(RemoteStore& store, const fs::path& folder, const std::string& name,
                   const RemoteStore::File& listed) {
  AtomicFile file = AtomicFile::create(folder / name);
  if (!store.read(folder.filename() / name, [&](std::string_view part) { file.write(part); })) {
    throw Error(name, " has gone from there, as a job is still writing the run; try again");
  }
  file.commit();
  fs::last_write_time(folder / name, file_time(listed.modified));
}

/// The index comes last, so a folder that has one is whole.
void download(RemoteStore& store, const fs::path& folder, const std::string& history) {
  const RunFolder locked(folder);
  fs::remove(folder / index_name);
  const RemoteStore::Listing listing = store.list(folder.filename());
  Uploaded uploaded;
  for (const auto& [name, listed] : listing) {
    if (!is_copied(name) || name == index_name) continue;
    download_file(store, folder, name, listed);
    uploaded[name] = version_of_file(folder / name);
  }
  write_uploaded(folder, uploaded);
  write_file(folder / history_name, concat(history, fetched_line));
  if (!listing.contains(index_name)) return;
  const auto indexed = listing.at(index_name).modified;
  Manifest::adopt_fetched(locked.path(), remote_text(store, folder.filename() / index_name).value_or(""),
                          [&](const fs::path& path) {
                            const auto there = listing.find(path.lexically_relative(locked.path()));
                            return there != listing.end() && is_copied(there->first) &&
                                   there->second.modified <= indexed;
                          });
  fs::last_write_time(folder / index_name, file_time(indexed));
}

/// Brings back what the folder has lost. With no checkpoint left, one that it has replaced is better than
/// none.
void download_lost_files(RemoteStore& store, const std::string& url, const fs::path& folder) {
  if (RunFolder::is_locked(folder)) return;
  const RunFolder locked(folder);
  const Manifest manifest(folder);
  std::set<std::string> lost;
  for (const SavedFile& file : manifest.files()) {
    if (!fs::exists(file.info.path)) lost.insert(name_in_copy(locked.path(), file.info.path));
  }
  const bool has_checkpoint = !manifest.newest_first(/*with_weights_only=*/false).empty();
  for (const auto& [name, listed] : store.list(folder.filename())) {
    const bool is_needed =
        (!name.ends_with(".ckpt") && !name.starts_with("outside/")) || lost.contains(name) || !has_checkpoint;
    if (!is_copied(name) || !is_needed || fs::exists(folder / name)) continue;
    rank_zero_info(concat("fetching the missing ", folder / name, " from ", url));
    download_file(store, folder, name, listed);
    if (name.starts_with("outside/"))
      Manifest::adopt_fetched(locked.path(), contents_of(folder / index_name),
                              [](const fs::path&) { return false; });
  }
}

fs::path move_aside(const fs::path& folder) {
  const RunFolder locked(folder);
  fs::path place = concat(folder.string(), "-superseded");
  for (int number = 2; fs::exists(place); ++number) place = concat(folder.string(), "-superseded-", number);
  fs::rename(folder, place);
  // It must not pass for the newest run.
  fs::last_write_time(place / index_name, file_time({}));
  return place;
}

void bring_up_to_date(RemoteStore& store, const std::string& url, const fs::path& folder) {
  const std::string theirs = remote_history(store, folder.filename());
  const std::string ours = contents_of(folder / history_name);
  if (Manifest::exists(folder) && !ours.ends_with(fetched_line)) {
    if (ours.starts_with(theirs)) {
      download_lost_files(store, url, folder);
      return;
    }
    if (ours.empty() || !theirs.starts_with(ours)) {
      throw Diverged("the run in ", folder, " and the one of that name under ", url,
                     " have been trained apart; move one of them away, or choose another run_name");
    }
    rank_zero_warn(concat("another machine has continued the run in ", folder, ", so that folder is now ",
                          move_aside(folder)));
  }
  rank_zero_info(concat("fetching ", folder, " from ", url));
  download(store, folder, theirs);
}

/// The run in which a fit last started or saved, unless that is another one on this disk.
std::optional<std::string> newest_remote(const RemoteStore::Listing& listing, const fs::path& root) {
  std::optional<std::tuple<fs::file_time_type, std::size_t, std::string>> newest;
  for (const auto& [name, file] : listing) {
    const std::string run = name.substr(0, name.find('/'));
    if (name == run + '/' + index_name) {
      newest = std::max(newest, std::optional(std::tuple(file_time(file.modified), run.size(), run)));
    }
  }
  if (!newest) return std::nullopt;
  const auto& [modified, length, run] = *newest;
  const std::vector<fs::path> own = RunFolder::newest_first(root);
  const bool own_is_newer =
      !own.empty() && own[0].filename() != run && fs::last_write_time(own[0] / index_name) > modified;
  return own_is_newer ? std::nullopt : std::optional(run);
}

}  // namespace

RunFolder::Taken fetch_run(const TrainerOptions& options, const fs::path& ckpt_path) {
  const fs::path& root = options.default_root_dir;
  const std::optional<Attempt> attempt = detect_attempt();
  const bool is_requeued = attempt && attempt->requeues > 0;
  const std::string job = is_requeued && options.run_name.empty() ? attempt->run_name : "";
  const bool resumes = ckpt_path == "last" || ckpt_path == "best";
  RunFolder::Taken names;
  try {
    const std::unique_ptr<RemoteStore> store = open_remote_store(options.remote_dir);
    const RemoteStore::Listing listing = store->list("");
    for (const auto& entry : listing) {
      const std::size_t slash = entry.first.find('/');
      if (slash != std::string::npos && is_copied(entry.first)) names.insert(entry.first.substr(0, slash));
    }
    const std::optional<std::string> newest =
        resumes && options.run_name.empty() && job.empty() ? newest_remote(listing, root) : std::nullopt;
    for (const std::string& name : names) {
      const bool is_jobs = !job.empty() && (name == job || name.starts_with(job + '-'));
      if (name == options.run_name || name == newest || is_jobs) {
        bring_up_to_date(*store, options.remote_dir, root / name);
      }
    }
  } catch (const Diverged&) {
    throw;
  } catch (const Error& error) {
    const std::vector<fs::path> own =
        options.run_name.empty() ? RunFolder::newest_first(root) : std::vector{root / options.run_name};
    const std::string fault = concat("cannot read remote_dir, ", options.remote_dir, ": ", error.what());
    if ((resumes || is_requeued) &&
        (own.empty() || Manifest(own[0]).newest_first(/*with_weights_only=*/false).empty())) {
      throw Error(
          fault, "; it may have the run to go on from, so try again, or leave ckpt_path out to start afresh");
    }
    rank_zero_warn(fault + "; going on with what this disk has");
  }
  return names;
}

}  // namespace fulmen::detail
