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

/// Throws if the folder has a checkpoint that is not from the copy, as a fetch would bury or replace it.
void expect_no_own_checkpoints(RemoteStore& store, const fs::path& folder) {
  Uploaded fetched = read_uploaded(folder);
  for (const fs::path& file : files_under(folder)) {
    const std::string name = file.lexically_relative(folder);
    if (file.extension() != ".ckpt" || fetched[name] == version_of_file(file)) continue;
    const InputFile own(file);
    std::uint64_t alike = 0;
    bool differs = false;
    const bool is_there = store.read(folder.filename() / name, [&](std::string_view part) {
      differs = differs || alike + part.size() > own.size() || own.read(alike, part.size()) != part;
      alike += part.size();
    });
    if (is_there && !differs && alike == own.size()) continue;
    throw Diverged("the run's copy under remote_dir is to be fetched, but it lacks ", file,
                   ", which may be newer; to go on from that file, move it and give it as ckpt_path, and "
                   "else delete it");
  }
}

/// The index comes last, so a folder that has one is whole.
void download(RemoteStore& store, const fs::path& folder, const std::string& history) {
  const RunFolder locked(folder);
  expect_no_own_checkpoints(store, folder);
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
  Manifest::adopt_fetched(
      locked.path(), remote_text(store, folder.filename() / index_name).value_or(""),
      remote_text(store, folder.filename() / announced_name).value_or(""), [&](const fs::path& path) {
        const auto there = listing.find(path.lexically_relative(locked.path()));
        return there != listing.end() && is_copied(there->first) && there->second.modified <= indexed;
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
      Manifest::adopt_fetched(locked.path(), contents_of(folder / index_name), "",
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

/// The newest of the runs that fit best, in the store or on this disk.
std::optional<std::string> wanted_remote(RemoteStore& store, const RemoteStore::Listing& listing,
                                         const fs::path& root, const WantedRun& wanted) {
  // Newest first. Each has its name, and whether it is in the store.
  std::set<std::tuple<fs::file_time_type, std::size_t, std::string, bool>, std::greater<>> runs;
  for (const auto& [name, file] : listing) {
    const std::string run = name.substr(0, name.find('/'));
    if (name == run + '/' + index_name) runs.emplace(file_time(file.modified), run.size(), run, true);
  }
  for (const fs::path& folder : RunFolder::newest_first(root)) {
    runs.emplace(fs::last_write_time(folder / index_name), folder.filename().native().size(),
                 folder.filename(), false);
  }
  std::optional<std::string> chosen;
  std::string nearest;
  for (const auto& [time, length, run, is_remote] : runs) {
    const std::string index = is_remote ? remote_text(store, run + '/' + index_name).value_or("")
                                        : contents_of(root / run / index_name);
    Identity theirs;
    for (IndexEntry& entry : parse_index(root / run, index)) {
      if (entry.kind == IndexEntry::Kind::identity) theirs = std::move(entry.identity);
    }
    const WantedRun::Fit fit = wanted.fit_of(theirs);
    if (fit == WantedRun::Fit::same_run) return run;
    if (fit == WantedRun::Fit::same_model && !chosen) chosen = run;
    if (is_remote && nearest.empty())
      nearest = concat("in ", printable(run), ", ", first_difference(wanted.identity, theirs).value_or(""));
  }
  if (!chosen && !nearest.empty()) rank_zero_info("no run under remote_dir is this one; " + nearest);
  return chosen;
}

}  // namespace

RunFolder::Taken fetch_run(const TrainerOptions& options, const WantedRun* wanted) {
  const fs::path& root = options.default_root_dir;
  const std::optional<Attempt> attempt = detect_attempt();
  const bool is_requeued = attempt && attempt->requeues > 0;
  const std::string job = is_requeued && options.run_name.empty() ? attempt->run_name : "";
  const bool resumes = wanted != nullptr;
  RunFolder::Taken names;
  try {
    const std::unique_ptr<RemoteStore> store = open_remote_store(options.remote_dir);
    const RemoteStore::Listing listing = store->list("");
    for (const auto& entry : listing) {
      const std::size_t slash = entry.first.find('/');
      // A run that was killed at its start has only its history there.
      const bool is_part_of_a_run =
          is_copied(entry.first) || fs::path(entry.first).filename() == history_name;
      if (slash != std::string::npos && is_part_of_a_run) names.insert(entry.first.substr(0, slash));
    }
    const std::optional<std::string> newest = resumes && options.run_name.empty() && job.empty()
                                                  ? wanted_remote(*store, listing, root, *wanted)
                                                  : std::nullopt;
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
