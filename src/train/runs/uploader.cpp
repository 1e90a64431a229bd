#include "train/runs/uploader.h"

#include <algorithm>

#include "base/core/messages.h"
#include "base/core/text.h"
#include "train/runs/run_index.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr auto between_looks = 250ms;
/// A round follows each save. This is for the logs in between, and the most that a retry waits.
constexpr auto longest_pause = 30s;
constexpr std::size_t most_open_files = 128;
constexpr int last_tries = 4;

bool is_amid_save(const fs::path& folder) {
  const std::vector<IndexEntry> entries = read_index(folder);
  return !entries.empty() && entries.back().kind < IndexEntry::Kind::done;
}

}  // namespace

Uploader::Uploader(std::string url, fs::path folder)
    : url_(std::move(url)),
      folder_(std::move(folder)),
      run_(folder_.filename()),
      history_(contents_of(folder_ / history_name)),
      thread_([this](const std::stop_token& stop) { keep_up(stop); }) {}

void Uploader::keep_up(const std::stop_token& stop) {
  std::mutex mutex;
  std::condition_variable_any never;
  std::unique_lock lock(mutex);
  std::string index_sent;
  std::chrono::seconds retry_after{};
  for (auto due = std::chrono::steady_clock::now(); !stop.stop_requested() && !is_disowned_;
       never.wait_for(lock, stop, between_looks, [] { return false; })) {
    const std::string index = version_of_file(folder_ / index_name);
    const bool was_away = retry_after > 0s;
    if (std::chrono::steady_clock::now() < due && (was_away || index == index_sent)) continue;
    const std::optional<std::string> error = try_round();
    if (error && !was_away) {
      report(MessageLevel::warning,
             concat("cannot upload to ", url_, ": ", *error, "; training goes on, and so do the tries"));
    }
    if (!error && was_away) rank_zero_info(concat("uploads to ", url_, " work again"));
    retry_after = error ? std::clamp(2 * retry_after, 1s, longest_pause) : 0s;
    due = std::chrono::steady_clock::now() + (error ? retry_after : longest_pause);
    index_sent = index;
  }
}

void Uploader::finish() {
  thread_ = {};
  std::optional<std::string> error = try_round();
  for (int tries = 1; error && tries < last_tries; ++tries) {
    std::this_thread::sleep_for(tries * 1s);
    error = try_round();
  }
  if (!error && !is_disowned_) return;
  std::vector<std::string> missing;
  for (const auto& [name, version] : local_versions()) {
    if (!uploaded_ || !uploaded_->contains(name) || uploaded_->at(name) != version) missing.push_back(name);
  }
  report(MessageLevel::warning,
         concat("these files of ", folder_, " have not arrived at ", url_, ": ", printable(join(missing, 20)),
                error ? "; to send them, resume the run on this disk; the cause: " + *error : ""));
}

std::optional<std::string> Uploader::try_round() try {
  if (!store_) store_ = open_remote_store(url_);
  while (claim_copy() && !send_changes()) {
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
  if (theirs.empty()) uploaded_.reset();  // It is new, or someone has deleted it.
  if (theirs != history_) store_->write(run_ + '/' + history_name, InputFile(folder_ / history_name));
  if (uploaded_) return true;
  Uploaded remembered = read_uploaded(folder_);
  Uploaded present;
  for (const auto& [name, file] : store_->list(run_)) {
    if (is_copied(name))
      present[name] = remembered[name].starts_with(concat(file.size, '-')) ? remembered[name] : "?";
  }
  uploaded_ = std::move(present);
  return true;
}

// At any moment, the copy has all that its index and its newest checkpoint speak of.
bool Uploader::send_changes() {
  const View view = take_view();
  for (const Change& change : view.changes) {
    store_->write(run_ + '/' + change.name, change.contents);
    (*uploaded_)[change.name] = change.version;
  }
  if (view.has_more) return false;
  for (auto file = uploaded_->begin(); file != uploaded_->end();) {
    const bool is_gone = !view.versions.contains(file->first) && !view.live.contains(file->first);
    if (is_gone) store_->remove(run_ + '/' + file->first);
    file = is_gone ? uploaded_->erase(file) : std::next(file);
  }
  write_uploaded(folder_, *uploaded_);
  warn_of_outside_files();
  return true;
}

Uploaded Uploader::local_versions() const {
  Uploaded versions;
  std::error_code gone;
  for (const auto& entry :
       fs::recursive_directory_iterator(folder_, fs::directory_options::follow_directory_symlink, gone)) {
    const fs::path name = entry.path().lexically_relative(folder_);
    if (is_copied(name) && entry.is_regular_file(gone)) versions[name] = version_of_file(entry.path());
  }
  return versions;
}

Uploader::View Uploader::take_view() const {
  // Logs come first, then new checkpoints, then those that take an older one's name, and last the index.
  const auto turn = [&](const std::string& name) {
    if (name == index_name) return 3;
    if (!name.ends_with(".ckpt")) return 0;
    return uploaded_->contains(name) ? 2 : 1;
  };
  for (int tries = 0; tries < 200; ++tries, std::this_thread::sleep_for(5ms)) {
    const std::string index = version_of_file(folder_ / index_name);
    if (index.empty()) throw Error("the run's folder has lost its ", index_name);
    if (is_amid_save(folder_)) continue;
    View view{.versions = local_versions(), .live = live_checkpoints(folder_), .changes = {}};
    std::vector<std::string> changed;
    for (const auto& [name, version] : view.versions) {
      if (!uploaded_->contains(name) || uploaded_->at(name) != version) changed.push_back(name);
    }
    std::ranges::stable_sort(changed, {}, turn);
    view.has_more = changed.size() > most_open_files;
    if (view.has_more) changed.resize(most_open_files);
    try {
      for (const std::string& name : changed) {
        view.changes.push_back(
            {name, view.versions[name], reading(name, [&] { return InputFile(folder_ / name); })});
      }
    } catch (const Error&) {
      if (version_of_file(folder_ / index_name) == index) throw;
    }
    if (version_of_file(folder_ / index_name) == index) return view;
  }
  throw Error("a save in the run's folder has not come to its end");
}

void Uploader::warn_of_outside_files() {
  if (has_warned_of_outside_) return;
  for (const IndexEntry& entry : read_index(folder_)) {
    if (entry.kind > IndexEntry::Kind::weights || *entry.path.lexically_relative(folder_).begin() != "..")
      continue;
    has_warned_of_outside_ = true;
    report(MessageLevel::warning, concat(entry.path,
                                         " is outside the run's folder, so remote_dir does not get it; "
                                         "leave dirpath unset for the checkpoints that are to go there"));
    return;
  }
}

}  // namespace fulmen::detail
