#include "frontends/sweep/sweep_folder.h"

#include <thread>

#include <fulmen/checkpoint/weights.h>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* state_folder = ".sweep";
constexpr const char* identity_name = "identity.pt";
constexpr const char* older_name = "older_defaults";
constexpr const char* inputs_name = "contents.pt";

JobLock wait_for_lock(const fs::path& path) {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
    if (std::optional<JobLock> lock = JobLock::try_take(path)) return std::move(*lock);
  }
}

using Entries = std::map<std::string, std::string>;

/// Lets `check` see the entries that a file has, if there is one. Then adds to it those that it lacks.
void remember(const fs::path& file, const Entries& entries,
              const std::function<void(const Entries&)>& check) {
  Entries known;
  if (fs::exists(file)) {
    from_value(read_checkpoint(file), known);
    check(known);
  }
  const std::size_t before = known.size();
  known.insert(entries.begin(), entries.end());
  if (known.size() > before) write_checkpoint(to_value(known), file);
}

}  // namespace

SweepFolder::SweepFolder(const SweepPlan& plan, const fs::path& root, const Value& config)
    : path_(normal_path(root / plan.name)), identity_(identity_of(plan, config)) {
  create_folder(path_ / state_folder);
  create_folder(path_ / "logs");
  const JobLock lock = wait_for_lock(path_ / state_folder / "lock");
  remember(path_ / state_folder / identity_name, identity_, [&](const Entries& earlier) {
    expect_same_sweep(earlier, identity_, path_);
    // Release 0.2 had no such option, and the file is about to get it.
    if (!earlier.contains("trainer.sync_batchnorm")) write_file(path_ / state_folder / older_name, "");
  });
  const Entries inputs = input_files_of(plan, config, path_);
  remember(path_ / state_folder / inputs_name, inputs, [&](const Entries& earlier) {
    for (const auto& [file, contents] : inputs) {
      if (!earlier.contains(file) || earlier.at(file) == contents) continue;
      throw Error("the input ", std::quoted(printable(file)),
                  " has changed since the sweep began, so the scores could not be compared; put it back, or "
                  "start anew with --sweep.name; if the program writes it, list its setting under written");
    }
  });
  if (plan.as_trial) return;
  // A trial whose folder has been deleted is trained again.
  for (const fs::path& file : visible_entries(path_ / state_folder)) {
    const std::string name = file.filename();
    if (file.extension() != ".result" || fs::exists(path_ / name.substr(0, name.find('-')))) continue;
    if (from_value<TrialResult>(read_checkpoint(file)).error.empty()) fs::remove(file);
  }
}

bool SweepFolder::has_older_defaults() const {
  return fs::exists(path_ / state_folder / older_name);
}

fs::path SweepFolder::log_of(std::size_t trial) const {
  return path_ / "logs" / (SweepPlan::name_of(trial) + ".log");
}

std::optional<JobLock> SweepFolder::claim(std::size_t trial) const {
  return JobLock::try_take(path_ / state_folder / (SweepPlan::name_of(trial) + ".lock"));
}

fs::path SweepFolder::result_file(std::size_t trial, std::int64_t rung) const {
  return path_ / state_folder / concat(SweepPlan::name_of(trial), '-', rung, ".result");
}

std::optional<TrialResult> SweepFolder::result(std::size_t trial, std::int64_t rung) const {
  const fs::path file = result_file(trial, rung);
  if (!fs::exists(file)) return std::nullopt;
  try {
    return from_value<TrialResult>(read_checkpoint(file));
  } catch (const Error&) {  // Another task may have forgotten a failure just now.
    if (fs::exists(file)) throw;
    return std::nullopt;
  }
}

void SweepFolder::record(std::size_t trial, std::int64_t rung, const TrialResult& result) const {
  write_checkpoint(to_value(result), result_file(trial, rung));
}

void SweepFolder::forget_identity() const {
  fs::remove(path_ / state_folder / older_name);
  fs::remove(path_ / state_folder / identity_name);
  fs::remove(path_ / state_folder / inputs_name);
}

void SweepFolder::forget_failures() const {
  const JobLock lock = wait_for_lock(path_ / state_folder / "lock");
  for (const fs::path& file : visible_entries(path_ / state_folder)) {
    if (file.extension() == ".result" && !from_value<TrialResult>(read_checkpoint(file)).error.empty())
      fs::remove(file);
  }
}

}  // namespace fulmen::detail
