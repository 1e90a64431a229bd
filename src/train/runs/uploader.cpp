#include "train/runs/uploader.h"

#include <algorithm>
#include <ctime>

#include "base/core/messages.h"
#include "base/core/text.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

/// A round follows each commit. This is for the logs in between, and the most that a retry waits.
constexpr auto longest_pause = 30s;
constexpr std::size_t most_open_files = 128;
constexpr int last_tries = 4;

}  // namespace

Uploader::Uploader(std::string url, const Manifest& manifest) : url_(std::move(url)), manifest_(manifest) {}

void Uploader::commit(const std::function<void()>& change) {
  const std::scoped_lock lock(mutex_);
  change();
  has_news_ = true;
  committed_.notify_one();
}

void Uploader::keep_up(const std::stop_token& stop) {
  for (std::chrono::seconds retry_after{}; !is_disowned_;) {
    const bool was_away = retry_after > 0s;
    {
      std::unique_lock lock(mutex_);
      committed_.wait_for(lock, stop, was_away ? retry_after : longest_pause,
                          [&] { return has_news_ && !was_away; });
    }
    if (stop.stop_requested()) return;
    const std::optional<std::string> error = try_round();
    if (error && !was_away) {
      report(MessageLevel::warning,
             concat("cannot upload to ", url_, ": ", *error, "; training goes on, and so do the tries"));
    }
    if (!error && was_away) rank_zero_info(concat("uploads to ", url_, " work again"));
    retry_after = error ? std::clamp(2 * retry_after, 1s, longest_pause) : 0s;
  }
}

std::optional<std::string> Uploader::finish() {
  thread_ = {};
  std::optional<std::string> error = try_round();
  for (int tries = 1; error && tries < last_tries; ++tries) {
    std::this_thread::sleep_for(tries * 1s);
    error = try_round();
  }
  if (!error && !is_disowned_) return std::nullopt;
  std::vector<std::string> missing;
  for (const auto& [name, path] : local_files()) {
    if (uploaded_[name] != version_of_file(path)) missing.push_back(name);
  }
  return concat("these files of ", folder_, " have not arrived at ", url_, ": ", printable(join(missing, 20)),
                error ? "; to send them, resume the run on this disk; the cause: " + *error
                      : "; another job has written that copy");
}

std::optional<std::string> Uploader::try_round() try {
  if (!store_) store_ = open_remote_store(url_);
  while (claim_copy() && !send(plan_round())) {
  }
  return std::nullopt;
} catch (const std::exception&) {
  return describe(std::current_exception());
}

bool Uploader::claim_copy() {
  if (is_disowned_) return false;
  const std::string theirs = remote_history(*store_, run_);
  if (!history_.starts_with(theirs)) {
    is_disowned_ = true;
    report(MessageLevel::warning, concat("another job has written the run ", run_, " under ", url_,
                                         ", so this one uploads nothing more; give each its own run_name"));
    return false;
  }
  if (theirs.empty()) uploaded_.clear();  // It is new, or someone has deleted it.
  if (theirs != history_) store_->write(run_ + '/' + history_name, InputFile(folder_ / history_name));
  if (has_listed_copy_) return true;
  const RemoteStore::Listing present = store_->list(run_);
  for (auto file = uploaded_.begin(); file != uploaded_.end();) {
    const auto there = present.find(file->first);
    if (there != present.end() && !file->second.starts_with(concat(there->second.size, '-')))
      file->second = "?";
    file = there == present.end() ? uploaded_.erase(file) : std::next(file);
  }
  return has_listed_copy_ = true;
}

std::map<std::string, fs::path> Uploader::local_files() const {
  std::map<std::string, fs::path> files;
  std::error_code gone;
  for (const auto& entry :
       fs::recursive_directory_iterator(folder_, fs::directory_options::follow_directory_symlink, gone)) {
    const fs::path name = entry.path().lexically_relative(folder_);
    if (is_copied(name) && entry.is_regular_file(gone)) files[name] = entry.path();
  }
  for (const SavedFile& file : manifest_.files()) {
    if (fs::is_regular_file(file.info.path, gone))
      files[name_in_copy(folder_, file.info.path)] = file.info.path;
  }
  return files;
}

Uploader::Round Uploader::plan_round() {
  const std::scoped_lock lock(mutex_);
  has_news_ = false;
  if (!Manifest::exists(folder_)) throw Error("the run's folder has lost its ", index_name);
  const std::map<std::string, fs::path> files = local_files();
  std::set<std::string> replaced;
  for (const fs::path& path : manifest_.replaced()) replaced.insert(name_in_copy(folder_, path));
  for (const SavedFile& file : manifest_.files()) replaced.erase(name_in_copy(folder_, file.info.path));

  Round round;
  // The copy keeps what the disk has lost, apart from a log that a new run has set aside.
  for (const auto& [name, version] : uploaded_) {
    const bool has_moved = !name.ends_with(".ckpt") && name.find('/') == std::string::npos;
    if (!files.contains(name) && (has_moved || replaced.contains(name))) round.obsolete.push_back(name);
  }
  // At any moment, the copy has all that its index and its newest checkpoint speak of. So logs come first,
  // then new checkpoints, then those that take an older one's name, and last the index.
  std::multimap<int, std::string> changed;
  for (const auto& [name, path] : files) {
    const bool is_there = uploaded_.contains(name);
    if (is_there && uploaded_.at(name) == version_of_file(path)) continue;
    changed.emplace(name == index_name ? 3 : (name.ends_with(".ckpt") ? 1 + static_cast<int>(is_there) : 0),
                    name);
  }
  for (const auto& entry : changed) {
    round.has_more = round.changes.size() == most_open_files;
    if (round.has_more) break;
    const fs::path& path = files.at(entry.second);
    round.changes.push_back(
        {entry.second, version_of_file(path), reading(path, [&] { return InputFile(path); })});
  }
  return round;
}

void Uploader::keep_foreign(const std::string& name) {
  Descriptor contents = unnamed_file(folder_);
  const bool is_there = store_->read(run_ + '/' + name, [&](std::string_view part) {
    if (!write_all(contents, part)) throw_errno("keep a copy of " + name);
  });
  if (!is_there) return;
  const std::string kept = concat(run_, "/earlier/", std::time(nullptr), '/', name);
  store_->write(kept, InputFile(std::move(contents)));
  report(MessageLevel::warning,
         concat("the run needs the name ", name, " under ", url_, ", so the file that had it is now ", kept));
}

bool Uploader::send(const Round& round) {
  for (const Change& change : round.changes) {
    if (change.name.ends_with(".ckpt") && !uploaded_.contains(change.name)) keep_foreign(change.name);
  }
  // Noted before they go, so that a kill leaves no file there that the run would take for someone else's.
  for (const Change& change : round.changes) uploaded_[change.name] = "?";
  write_uploaded(folder_, uploaded_);
  if (!round.changes.empty() && round.changes.back().name == index_name)
    store_->write(run_ + '/' + announced_name, round.changes.back().contents);
  for (const Change& change : round.changes) {
    store_->write(run_ + '/' + change.name, change.contents);
    uploaded_[change.name] = change.version;
  }
  if (round.has_more) return false;
  for (const std::string& name : round.obsolete) {
    store_->remove(run_ + '/' + name);
    uploaded_.erase(name);
  }
  write_uploaded(folder_, uploaded_);
  return true;
}

}  // namespace fulmen::detail
