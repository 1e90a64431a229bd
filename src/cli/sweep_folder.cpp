#include "cli/sweep_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <fulmen/checkpoint/weights.h>

#include "core/environment.h"
#include "core/text.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* state_folder = ".sweep";

Descriptor open_lock(const fs::path& path) {
  Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!file) throw_errno(concat("write ", path));
  return file;
}

/// What the results depend on, by name.
std::map<std::string, std::string> identity_of(const SweepPlan& plan, const Value& config) {
  std::map<std::string, std::string> identity = {
      {"monitor", plain_text(show(plan.monitor))},
      {"halving", !plan.halving ? "off" : (plan.halving->min_epochs ? "by epochs" : "by steps")}};
  for (const auto& [name, value] : flatten(config)) identity[name] = plain_text(value);
  for (const char* harmless : {"default_root_dir", "enable_model_summary", "enable_progress_bar", "network_interface",
                               "remote_dir", "timeout"}) {
    identity.erase(concat("trainer.", harmless));
  }
  for (std::size_t trial = 0; const Value::Dict& settings : plan.trials()) {
    identity[SweepPlan::name_of(trial++)] = setting_text(settings);
  }
  return identity;
}

}  // namespace

SweepFolder::SweepFolder(const SweepPlan& plan, const fs::path& root, const Value& config)
    : path_(normal_path(root / plan.name)) {
  create_folder(path_ / state_folder);
  create_folder(path_ / "logs");
  const Descriptor lock = open_lock(path_ / state_folder / "lock");
  flock(lock.get(), LOCK_EX);
  const fs::path file = path_ / state_folder / "identity.pt";
  auto identity = identity_of(plan, config);
  const auto earlier = fs::exists(file) ? from_value<decltype(identity)>(read_checkpoint(file)) : decltype(identity)();
  const auto refuse = [&](const std::string& name, const std::string& then, const std::string& now) {
    throw Error("the sweep in ", path_, " began with ", name, " as ", printable(then), ", and now it is ",
                printable(now), "; go back to that, or give this sweep another name with --sweep.name");
  };
  for (const auto& [name, then] : earlier) {
    if (name.starts_with("trial_")) identity.try_emplace(name, then);  // There may be fewer trials now.
    if (identity[name] != then) refuse(name, then, identity[name].empty() ? "unset" : identity[name]);
  }
  for (const auto& [name, now] : identity) {
    const bool is_added = name.starts_with("callbacks.") && !earlier.contains(name);
    if (is_added && !earlier.empty()) refuse(name, "unset", now);
  }
  if (identity != earlier) write_checkpoint(to_value(identity), file);
}

fs::path SweepFolder::log_of(std::size_t trial) const {
  return path_ / "logs" / (SweepPlan::name_of(trial) + ".log");
}

Descriptor SweepFolder::claim(std::size_t trial) const {
  Descriptor lock = open_lock(path_ / state_folder / (SweepPlan::name_of(trial) + ".lock"));
  if (flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno == EWOULDBLOCK) return Descriptor();
  if (variable("SLURM_ARRAY_TASK_ID")) throw_errno(concat("share the trials of ", path_, " out among an array with locks"));
  return lock;
}

fs::path SweepFolder::result_file(std::size_t trial, std::int64_t rung) const {
  return path_ / state_folder / concat(SweepPlan::name_of(trial), '-', rung, ".result");
}

std::optional<TrialResult> SweepFolder::result(std::size_t trial, std::int64_t rung) const {
  const fs::path file = result_file(trial, rung);
  return fs::exists(file) ? std::optional(from_value<TrialResult>(read_checkpoint(file))) : std::nullopt;
}

void SweepFolder::record(std::size_t trial, std::int64_t rung, const TrialResult& result) const {
  write_checkpoint(to_value(result), result_file(trial, rung));
}

void SweepFolder::forget_failures() const {
  for (const fs::path& file : visible_entries(path_ / state_folder)) {
    if (file.extension() == ".result" && !from_value<TrialResult>(read_checkpoint(file)).error.empty()) fs::remove(file);
  }
}

}  // namespace fulmen::detail
