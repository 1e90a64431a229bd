#include "trainer/saving.h"

#include <algorithm>
#include <cmath>

#include "formats/pickler.h"
#include "formats/torch_file.h"
#include "trainer/exchange.h"
#include "trainer/snapshot.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;
using Requests = std::vector<Saves::Request>;

/// Reserves the name to write to. Empty if it is among those requested already.
std::optional<AtomicFile> claim(const Requests& requested, const fs::path& path, const SaveOptions& options) {
  if (options.overwrite) {
    const auto same = [&](const Saves::Request& request) {
      return request.file && request.file->path() == path;
    };
    return std::ranges::any_of(requested, same) ? std::nullopt : std::optional(AtomicFile::create(path));
  }
  for (int version = 0;; ++version) {
    fs::path name = path;
    if (version > 0) {
      name.replace_filename(concat(path.stem().string(), "-v", version, path.extension().string()));
    }
    const auto taken = [&] { return fs::exists(name) && std::ranges::count(options.replaces, name) == 0; };
    if (taken()) continue;
    // Asked again under the lock, as another job that shares the folder may have just finished that file.
    if (std::optional<AtomicFile> file = AtomicFile::try_create(name); file && !taken()) return file;
  }
}

void write_all(Requests requests, const Value& snapshot, std::int64_t step, RunFolder* folder) {
  for (auto& [file, options] : requests) {
    if (!file) continue;
    write_torch_file(options.weights_only ? without_resume_state(snapshot) : snapshot,
                     [&out = *file](std::string_view bytes) { out.write(bytes); });
  }
  using Kind = IndexEntry::Kind;
  std::vector<IndexEntry> entries;
  const Value* notes = snapshot.find("fulmen") != nullptr ? snapshot.at("fulmen").find("notes") : nullptr;
  for (auto& [file, options] : requests) {
    if (!file) continue;
    file->sync();
    const Value* note = notes != nullptr ? notes->find(file->path().native()) : nullptr;
    entries.push_back({.kind = options.weights_only ? Kind::weights : Kind::checkpoint,
                       .step = step,
                       .path = file->path(),
                       .note = note != nullptr ? note->as_string() : ""});
  }
  for (const Saves::Request& request : requests) {
    for (const fs::path& old : request.options.replaces) {
      if (std::ranges::count(entries, old, &IndexEntry::path) == 0) {
        entries.push_back({.kind = Kind::replaced, .path = old});
      }
    }
  }
  if (folder != nullptr) folder->begin_save(entries);
  for (Saves::Request& request : requests) {
    if (request.file) request.file->commit();
  }
  for (const IndexEntry& entry : entries) {
    if (entry.kind == Kind::replaced) fs::remove(entry.path);
  }
  if (folder != nullptr) folder->end_save();
}

/// Runs `work` on rank 0. After a rank has died, that is all that can be done.
Value on_rank_zero(Run& run, const std::function<Value()>& work) {
  if (run.group.healthy() || !run.now.exception) return from_rank_zero(run.group, "save_checkpoint", work);
  return run.group.rank() == 0 ? work() : Value("");
}

void save_requested(Run& run) {
  const Profiler::Part part(run.profiler, "checkpoints");
  Requests requests = std::exchange(run.saves.requested, {});
  const std::optional<CheckpointInfo> best = best_checkpoint(run);
  for (Logger* logger : run.open_loggers) {
    if (best) logger->log_best(*best);
    logger->flush();
  }
  Value snapshot = take_snapshot(run);
  if (std::ranges::all_of(requests,
                          [](const Saves::Request& request) { return request.options.weights_only; })) {
    snapshot = without_resume_state(std::move(snapshot));
  }
  RunFolder* folder = run.folder && run.stage == Stage::fit ? &*run.folder : nullptr;
  if (!std::ranges::all_of(requests, [](const Saves::Request& request) {
        return request.options.timing == SaveTiming::background;
      })) {
    on_rank_zero(run, [&] {
      write_all(std::move(requests), snapshot, run.progress.global_step, folder);
      return Value();
    });
  } else if (run.group.rank() == 0) {
    // The copy is freed as soon as it is written, not when the result is fetched.
    run.saves.writing = std::async(
        std::launch::async,
        [files = std::move(requests), copy = deep_copy(std::move(snapshot)), step = run.progress.global_step,
         folder]() mutable { write_all(std::move(files), std::exchange(copy, {}), step, folder); });
  }
}

}  // namespace

fs::path save_checkpoint(Run& run, const fs::path& path, const SaveOptions& options) {
  if (run.now.checkpoint != nullptr) throw Error("save_checkpoint cannot be called from ", run.where);
  const Profiler::Part part(run.profiler, "checkpoints");
  Saves::Request request{.file = std::nullopt, .options = options};
  const Value name = on_rank_zero(run, [&] {
    if (path.empty()) throw Error("save_checkpoint: the path is empty");
    if (run.saves.writing.valid()) run.saves.writing.get();  // One copy of the state at a time.
    for (fs::path& old : request.options.replaces) old = normal_path(old);
    if (auto file = claim(run.saves.requested, normal_path(path), request.options)) {
      request.file.emplace(std::move(*file));
    }
    return to_value(request.file ? request.file->path() : normal_path(path));
  });
  run.saves.requested.push_back(std::move(request));
  if (options.timing == SaveTiming::now) save_requested(run);
  return name.as_string();
}

void take_requested_checkpoint(Run& run) {
  // Ranks may be out of step in an evaluation batch, and nobody can have asked there.
  if (!run.saves.requested.empty() && run.now.scope != Scope::eval_batch) save_requested(run);
}

void expect_saves_sound(Run& run) {
  std::future<void>& writing = run.saves.writing;
  if (writing.valid() && writing.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    writing.get();
  }
}

void wait_for_saves(Run& run) {
  const Profiler::Part part(run.profiler, "checkpoints");
  from_rank_zero(run.group, "the wait for checkpoints", [&] {
    if (run.saves.writing.valid()) run.saves.writing.get();
    return Value();
  });
}

void mark_cut(Run& run) {
  for (Logger* logger : run.open_loggers) logger->flush();
  run.saves.cut = take_cut(run);
}

bool saves_checkpoints(const Run& run) {
  return std::ranges::count(run.cast.listeners, CallbackOrder::checkpoint, &Listener::order) > 0;
}

std::optional<CheckpointInfo> best_checkpoint(const Run& run) {
  std::optional<CheckpointInfo> latest;
  for (const Listener& listener : run.cast.listeners) {
    const auto* callback = dynamic_cast<const Callback*>(listener.hooks);
    std::optional<CheckpointInfo> best = callback != nullptr ? callback->best_checkpoint() : std::nullopt;
    if (best && !std::isnan(best->score)) return best;
    if (best && (!latest || best->step > latest->step)) latest = std::move(best);
  }
  return latest;
}

}  // namespace fulmen::detail
