#include "train/checkpoint/run_choice.h"

#include <algorithm>
#include <fstream>

#include <fulmen/core/messages.h>

#include "base/core/text.h"
#include "base/formats/any_format.h"
#include "distributed/launch/launchers.h"
#include "train/checkpoint/upgrade.h"
#include "train/runs/fetch.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* attempt_file = ".attempt";

Value leave_out(const Unread& /*part*/) {
  return {};
}

Value read_contents(const RunChoice& choice, const fs::path& file) {
  const ChooseTensors mapped = choice.maps_optimizers ? for_each_shardable : nullptr;
  if (choice.read_objects) {
    read_any_format(file, leave_out, for_each_shardable);  // It throws if the file is damaged.
    if (Value whole = choice.read_objects(file); !whole.is_none()) return whole;
  }
  return read_with_warning(file, mapped);
}

void load(RunChoice& choice, const fs::path& file) {
  Value contents = read_contents(choice, file);
  choice.checkpoint = reading(file, [&] { return upgrade(std::move(contents)); });
  choice.file = normal_path(file);
}

/// Loads the newest checkpoint of a run that is not damaged. Returns false if the run has none at all.
bool load_last(RunChoice& choice, const Manifest& run, bool with_weights_only) {
  const std::vector<fs::path> files = run.newest_first(with_weights_only);
  const auto newest =
      std::ranges::find(run.files().rbegin(), run.files().rend(), false, &SavedFile::weights_only);
  if (newest != run.files().rend() && !fs::exists(newest->info.path)) {
    rank_zero_warn(concat("the run's newest checkpoint, ", newest->info.path,
                          ", is missing; if it has been moved, give its path as ckpt_path"));
  }
  for (const fs::path& file : files) {
    try {
      load(choice, file);
      return true;
    } catch (const Error& error) {
      if (&file == &files.back()) {
        throw Error(error.what(), "; the run has no sound checkpoint, so remove it to start afresh");
      }
      rank_zero_warn(concat(error.what(), "; falling back to the checkpoint before it"));
      choice.damaged.insert(file);
    }
  }
  return false;
}

fs::path best_of(const fs::path& folder) {
  const Manifest run(folder);
  if (!run.best().empty()) return run.best();
  RunChoice last;  // The checkpoints say it too, and may have been copied alone.
  if (!load_last(last, run, /*with_weights_only=*/true) || last.checkpoint.best.empty()) {
    throw Error("ckpt_path is \"best\", but the run in ", folder,
                " has no checkpoint; fit with a ModelCheckpoint, or give a path");
  }
  return folder / last.checkpoint.best;
}

/// For a look at what a checkpoint says of its run, with no warning and without the optimizers' state.
Checkpoint peek_at(const fs::path& file) {
  return upgrade(read_any_format(file, leave_out, for_each_shardable));
}

/// For a run of an earlier release, only its checkpoints tell.
Identity identity_of(const Manifest& run) {
  if (!run.identity().empty()) return run.identity();
  for (const fs::path& file : run.newest_first(/*with_weights_only=*/true)) {
    try {
      return peek_at(file).identity;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is reported if this run is the one.
    }
  }
  return {};
}

/// The run that "last" and "best" speak of.
struct FoundRun {
  std::optional<fs::path> folder;
  /// How that run differs from the call or, if there is none, how the newest does. It ends a sentence.
  std::string difference = {};
};

FoundRun find_run(const TrainerOptions& options, const WantedRun& wanted) {
  if (!options.run_name.empty()) return {options.default_root_dir / options.run_name};
  FoundRun found;
  for (const fs::path& folder : RunFolder::newest_first(options.default_root_dir)) {
    const Manifest run(folder);
    if (wanted.same_model && run.files().empty()) continue;  // It has nothing to evaluate.
    const Identity theirs = identity_of(run);
    const WantedRun::Fit fit = wanted.fit_of(theirs);
    if (fit == WantedRun::Fit::same_run) return {folder};
    if (found.folder || (fit == WantedRun::Fit::none && !found.difference.empty())) continue;
    if (fit == WantedRun::Fit::same_model) found.folder = folder;
    const bool is_the_model = fit == WantedRun::Fit::none && wanted.same_model;
    found.difference =
        concat("; in ", folder, ", ",
               first_difference(is_the_model ? *wanted.same_model : wanted.identity, theirs).value_or(""));
  }
  return found;
}

/// Throws if there is none.
fs::path folder_of(const FoundRun& found, const TrainerOptions& options, const fs::path& ckpt_path) {
  if (!found.folder && !found.difference.empty()) {
    throw Error("ckpt_path is ", ckpt_path, ", but no run under ", options.default_root_dir, " is this one",
                found.difference, "; fit first, or give a run_name or a path");
  }
  return found.folder.value_or(options.default_root_dir);
}

/// The folder that this fit had in an earlier attempt of the job. A job may hold several fits, in the same
/// order each time.
std::optional<fs::path> earlier_attempt(const TrainerOptions& options, const Attempt& attempt) {
  std::vector<std::pair<std::size_t, fs::path>> found;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(options.default_root_dir, ignored)) {
    const bool named_right = options.run_name.empty() || entry.path().filename() == options.run_name;
    if (attempt.follows(entry.path() / attempt_file) && named_right) {
      found.emplace_back(entry.path().native().size(), entry.path());
    }
  }
  return found.empty() ? std::nullopt : std::optional(std::ranges::min(found).second);
}

RunFolder new_folder(const TrainerOptions& options, const std::optional<Attempt>& attempt,
                     const RunFolder::Taken& taken) {
  const fs::path& root = options.default_root_dir;
  if (!options.run_name.empty()) return RunFolder(root / options.run_name);
  if (!attempt || attempt->run_name.empty()) return RunFolder::create_next(root, taken);
  return RunFolder::create_free(root, attempt->run_name, taken);
}

/// Returns the names of the runs under `remote_dir`.
RunFolder::Taken consult_remote(const TrainerOptions& options, const RunRequest& request, bool needs_folder) {
  const bool resumes = is_last_or_best(request.from.ckpt_path);
  if (options.remote_dir.empty() || (!needs_folder && !resumes)) return {};
  return fetch_run(options, resumes ? &request.wanted : nullptr);
}

/// Sets `choice.logs.previous_dir` to the run that holds `choice.file`, and returns whether the file is its
/// newest.
bool trace_file(RunChoice& choice, const TrainerOptions& options, const FoundRun& found) {
  for (const fs::path& folder : {choice.file.parent_path().parent_path(), choice.file.parent_path(),
                                 found.folder.value_or(""), choice.checkpoint.folder}) {
    const std::vector<fs::path> files =
        folder.empty() ? std::vector<fs::path>() : Manifest(folder).newest_first(/*with_weights_only=*/false);
    if (std::ranges::count(files, choice.file) == 0) continue;
    choice.logs.previous_dir = normal_path(folder);
    const bool ours =
        options.run_name.empty()
            ? choice.logs.previous_dir.parent_path() == normal_path(options.default_root_dir)
            : choice.logs.previous_dir == normal_path(options.default_root_dir / options.run_name);
    return ours && files.front() == choice.file && Manifest::exists(folder);
  }
  return false;
}

/// The checkpoint that a call is likely to start from, or another of the same run. It may be empty.
fs::path likely_checkpoint(const TrainerOptions& options, const RunRequest& request) {
  const fs::path& given = request.from.ckpt_path;
  const std::optional<Attempt> attempt = request.needs_folder ? detect_attempt() : std::nullopt;
  consult_remote(options, request, /*needs_folder=*/attempt && attempt->requeues > 0);
  std::optional<fs::path> run = attempt ? earlier_attempt(options, *attempt) : std::nullopt;
  if (!run && !is_last_or_best(given)) return given;
  if (!run) run = find_run(options, request.wanted).folder;
  const std::vector<fs::path> files =
      run ? Manifest(*run).newest_first(/*with_weights_only=*/true) : std::vector<fs::path>();
  return files.empty() ? fs::path() : files.front();
}

}  // namespace

std::optional<std::int64_t> stored_seed(const TrainerOptions& options, const RunRequest& request) try {
  const fs::path file = likely_checkpoint(options, request);
  if (file.empty()) return std::nullopt;
  const Checkpoint stored = peek_at(file);
  if (const Value seed = lookup(stored.other_entries, "config_seed"); !seed.is_none()) return seed.as_int();
  const std::optional<std::string> seed = fact_of(stored.identity, "seed");
  return seed ? parse_number<std::int64_t>(*seed) : std::nullopt;
} catch (const Error&) {
  return std::nullopt;  // The call reports it.
}

RunChoice choose_for_fit(const TrainerOptions& options, const RunRequest& request, bool sharded) {
  const fs::path& ckpt_path = request.from.ckpt_path;
  const bool needs_folder = request.needs_folder;
  RunChoice choice;
  choice.maps_optimizers = sharded;
  choice.read_objects = request.from.read_objects;
  const RunFolder::Taken taken = consult_remote(options, request, needs_folder);
  // A fit that leaves nothing behind, such as a finder's trial, has no earlier attempt and is none.
  const std::optional<Attempt> attempt = needs_folder ? detect_attempt() : std::nullopt;
  const bool named_by_job = attempt && !attempt->run_name.empty() && options.run_name.empty();
  std::optional<fs::path> own = attempt ? earlier_attempt(options, *attempt) : std::nullopt;
  const bool restarted = own.has_value();
  const bool looks = ckpt_path == "best" || (ckpt_path == "last" && !own && !named_by_job);
  const FoundRun found = looks || !options.run_name.empty() ? find_run(options, request.wanted) : FoundRun();
  choice.was_picked = looks && !restarted && options.run_name.empty();
  if (looks && ckpt_path == "last") own = found.folder;

  if (own && fs::exists(*own)) {
    choice.folder.emplace(*own);  // Locked first, so that nobody changes it while it is read.
    if (load_last(choice, Manifest(*own), /*with_weights_only=*/false)) {
      choice.logs.previous_dir = choice.folder->path();
    } else if (!restarted) {
      choice.folder.reset();  // Its logs may be those of a finished run.
    }
  }
  if (choice.file.empty() && ckpt_path == "last") {
    rank_zero_info(concat(
        "found no checkpoint under ",
        options.run_name.empty() ? options.default_root_dir : options.default_root_dir / options.run_name,
        found.difference.empty() ? "" : " that is from this run", ", so this run starts afresh",
        found.difference));
  } else if (choice.file.empty() && !ckpt_path.empty()) {
    load(choice, ckpt_path == "best" ? best_of(folder_of(found, options, ckpt_path)) : ckpt_path);
    // Going on from an older checkpoint in the same folder would overwrite what came after it.
    if (trace_file(choice, options, found) && !choice.folder) choice.folder.emplace(choice.logs.previous_dir);
  }
  if (!choice.folder && needs_folder) {
    const bool branches =
        !options.run_name.empty() &&
        choice.logs.previous_dir == normal_path(options.default_root_dir / options.run_name);
    choice.folder = branches ? RunFolder::create_free(options.default_root_dir, options.run_name, taken)
                             : new_folder(options, attempt, taken);
    if (branches) {
      rank_zero_info(
          concat("the run has later checkpoints, so this branch of it goes to ", choice.folder->path()));
    }
  }

  choice.logs.mode = choice.file.empty() ? LogMode::start : LogMode::resume;
  choice.logs.log_dir = choice.folder ? choice.folder->path() : normal_path(options.default_root_dir);
  choice.logs.used_by_fit =
      choice.logs.previous_dir == choice.logs.log_dir || Manifest::exists(choice.logs.log_dir);
  if (attempt && choice.folder) {
    write_file(choice.folder->path() / attempt_file, attempt->text());
  }
  return choice;
}

RunChoice choose_for_evaluation(const TrainerOptions& options, const RunRequest& request,
                                const FitResult& last_fit) {
  RunChoice choice;
  const auto& [ckpt_path, may_lack_run, read_objects] = request.from;
  choice.read_objects = read_objects;
  const bool has_run = Manifest::exists(last_fit.log_dir);
  const RunFolder::Taken taken = has_run ? RunFolder::Taken() : consult_remote(options, request, false);
  if (is_last_or_best(ckpt_path)) {
    const FoundRun found =
        last_fit.log_dir.empty() ? find_run(options, request.wanted) : FoundRun{last_fit.log_dir};
    if (may_lack_run && !Manifest::exists(found.folder.value_or(""))) {
      rank_zero_warn(
          "there is neither a ckpt_path nor such a run, so the model has the weights that it was built with" +
          found.difference);
    } else if (const fs::path run = folder_of(found, options, ckpt_path); ckpt_path == "best") {
      load(choice, last_fit.best ? last_fit.best->path : best_of(run));
    } else if (!load_last(choice, Manifest(run), /*with_weights_only=*/true)) {
      throw Error("ckpt_path is \"last\", but there is no checkpoint in ", run,
                  "; fit first, or give a path");
    }
    if (!choice.file.empty() && last_fit.log_dir.empty())
      rank_zero_info(concat("the weights are from ", choice.file, found.difference));
  } else if (!ckpt_path.empty()) {
    load(choice, ckpt_path);
  }

  // The scores of other weights must not pass for those of a run.
  const fs::path run =
      has_run || options.run_name.empty() ? last_fit.log_dir : options.default_root_dir / options.run_name;
  const bool is_taken = Manifest::exists(run);
  choice.scores_its_run = is_taken && (choice.file.empty() ? has_run : Manifest(run).has(choice.file));
  if (request.needs_folder && (has_run || choice.scores_its_run)) {
    choice.folder.emplace(run);
  } else if (request.needs_folder) {
    choice.folder = is_taken ? RunFolder::create_free(options.default_root_dir, options.run_name, taken)
                             : new_folder(options, std::nullopt, taken);
  }
  choice.logs.mode = LogMode::append;
  choice.logs.log_dir = has_run ? last_fit.log_dir : normal_path(options.default_root_dir);
  if (choice.folder) choice.logs.log_dir = choice.folder->path();
  return choice;
}

}  // namespace fulmen::detail
