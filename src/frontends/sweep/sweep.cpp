#include "frontends/sweep/sweep.h"

#include <iostream>
#include <numeric>

#include <fulmen/core/messages.h>

#include "base/core/dicts.h"
#include "base/core/environment.h"
#include "base/core/table.h"
#include "base/core/text.h"
#include "frontends/sweep/sweep_processes.h"

namespace fulmen::detail {
namespace {

/// The latest of each trial.
using Standings = std::vector<TrialResult>;

/// Best first, and without those that have failed. Of equal ones, the earlier is the better.
std::vector<std::size_t> ranked(std::vector<std::size_t> trials, const Standings& results,
                                const Monitor& monitor) {
  std::erase_if(trials, [&](std::size_t trial) { return !results[trial].error.empty(); });
  std::ranges::sort(trials);
  std::ranges::stable_sort(
      trials, [&](auto a, auto b) { return monitor.better(results[a].score, results[b].score); });
  return trials;
}

std::vector<std::size_t> all_trials(const SweepPlan& plan) {
  std::vector<std::size_t> trials(plan.trials().size());
  std::iota(trials.begin(), trials.end(), 0);
  return trials;
}

/// Successive halving. Without it, there is one rung. Empty if other processes are finishing the sweep.
std::optional<Standings> run_rungs(const SweepPlan& plan, const SweepFolder& folder,
                                   TrialProcesses& processes) {
  Standings results(plan.trials().size(), {.paused = true});
  std::vector<std::size_t> entrants = all_trials(plan);
  const HalvingOptions halving = plan.halving.value_or(HalvingOptions());
  for (std::int64_t length = halving.min_epochs.value_or(halving.min_steps.value_or(0));;
       length *= halving.factor) {
    const std::int64_t rung = entrants.size() > 1 ? length : 0;
    std::vector<std::size_t> unfinished = entrants;
    std::erase_if(unfinished, [&](std::size_t trial) { return !results[trial].paused; });
    while (!unfinished.empty()) {
      // A task of an array that has nothing left to start gives its node back.
      if (!processes.run(unfinished, rung, rung == 0 && variable("SLURM_ARRAY_TASK_ID"))) return std::nullopt;
      // One that has started since then may have taken a failure back, to try again.
      std::erase_if(unfinished, [&](std::size_t trial) {
        const std::optional<TrialResult> result = folder.result(trial, rung);
        if (result) results[trial] = *result;
        return result.has_value();
      });
    }
    if (rung == 0) return results;
    const std::size_t places =
        std::max<std::size_t>(entrants.size() / static_cast<std::size_t>(halving.factor), 1);
    entrants = ranked(entrants, results, *plan.monitor);
    entrants.resize(std::min(places, entrants.size()));
  }
}

std::string sweep_table(const SweepPlan& plan, const Standings& results) {
  TableRows rows = {{"trial", "status", "step", plan.monitor->name()}};
  for (const auto& setting : plan.trials().front()) rows.front().push_back(setting.first.as_string());
  std::string errors;
  for (const std::size_t trial : all_trials(plan)) {
    const TrialResult& result = results[trial];
    const std::string name = SweepPlan::name_of(trial);
    if (result.error.empty()) {
      rows.push_back(
          {name, result.paused ? "pruned" : "finished", concat(result.step), concat(result.score)});
    } else {
      rows.push_back({name, "failed", "", ""});
      errors += concat(name, " has failed: ", printable(result.error), '\n');
    }
    for (const auto& setting : plan.trials()[trial]) rows.back().push_back(setting_text(setting.second));
  }
  return table_text(rows) + (errors.empty() ? "" : '\n' + errors);
}

/// Whether all trials, or all that differ in that setting alone, end with the very same metrics.
bool changes_nothing(const std::string& setting, const SweepPlan& plan, const Standings& results) {
  std::map<std::string, std::size_t> first_with_others;
  bool is_compared = false;
  const auto scored = ranked(all_trials(plan), results, *plan.monitor);
  const bool all_alike = std::ranges::all_of(scored, [&](std::size_t trial) {
    return to_value(results[trial].metrics) == to_value(results[scored.front()].metrics);
  });
  for (const std::size_t trial : scored) {
    const Value own = plan.trials()[trial];
    const std::size_t first =
        first_with_others.try_emplace(all_alike ? "" : setting_text(without(own, {setting})), trial)
            .first->second;
    if (lookup(own, setting) == lookup(plan.trials()[first], setting) ||
        results[trial].step != results[first].step)
      continue;
    if (results[trial].metrics.empty() ||
        to_value(results[trial].metrics) != to_value(results[first].metrics))
      return false;
    is_compared = true;
  }
  return is_compared;
}

/// Throws if the scores could not show which value of a setting is best.
void expect_comparable(const SweepPlan& plan, const Value& config) {
  std::map<std::string, std::set<std::string>> values;
  for (const Value::Dict& settings : plan.trials()) {
    for (const auto& [name, value] : flatten(settings))
      values[lower_case(name)].insert(lower_case(setting_text(value)));
  }
  const auto varies = [&](const char* name) { return values.contains(name) && values.at(name).size() > 1; };
  if (config.find("optimizer") == nullptr) return;  // The program gives its settings their meaning.
  if (varies("model.loss") && plan.monitor->name().ends_with("_loss")) {
    throw Error("the sweep varies model.loss, so each trial means something else by ", plan.monitor->name(),
                "; monitor a metric that they share, or make a sweep for each loss");
  }
  for (const char* name : {"data.target", "data.val", "data.val_fraction"}) {
    if (!varies(name)) continue;
    throw Error("the sweep varies ", name, ", so each trial means something else by ", plan.monitor->name(),
                "; make a sweep for each value");
  }
  const Value& scheduler = config.at("scheduler");
  if (scheduler.at("name") != "OneCycleLR" || varies("scheduler.name")) return;
  if (varies("optimizer.lr"))
    throw Error("the sweep varies optimizer.lr, which OneCycleLR replaces; vary scheduler.max_lr");
  if (varies("optimizer.momentum") && scheduler.at("cycle_momentum") == Value(true) &&
      !varies("scheduler.cycle_momentum")) {
    throw Error(
        "the sweep varies optimizer.momentum, which OneCycleLR replaces; vary scheduler.base_momentum and "
        "scheduler.max_momentum");
  }
}

/// Throws unless the config takes each setting of each trial.
void check_trials(const SweepPlan& plan, const Config& config) {
  std::set<std::string> seen;
  for (std::size_t trial = 0; const Value::Dict& settings : plan.trials()) {
    try {
      for (const auto& setting : settings) {
        if (seen.insert(setting_text(Value::Dict{setting})).second) config.set(Value::Dict{setting});
      }
      if (trial == 0) expect_comparable(plan, config.values());
    } catch (const Error& error) {
      throw Error("in the sweep's ", SweepPlan::name_of(trial), ": ", error.what());
    }
    ++trial;
  }
}

}  // namespace

SweepFolder open_sweep(const SweepPlan& plan, Config& config) {
  if (!config.run.ckpt_path.empty() && config.run.ckpt_path != "last") {
    throw Error("each trial of a sweep resumes from its own checkpoint, so leave ckpt_path out");
  }
  if (!config.seed) config.seed = plan.seed;
  const Value base = config.values();
  const std::filesystem::path root = config.trainer.default_root_dir;
  if (!plan.as_trial) check_trials(plan, config);
  return {plan, root, base};
}

void run_sweep(const SweepPlan& plan, const SweepFolder& folder, int ranks_per_trial) {
  if (plan.retry_failed) folder.forget_failures();
  TrialProcesses processes(plan, folder, ranks_per_trial);
  const std::optional<Standings> results = run_rungs(plan, folder, processes);
  if (!results) {
    rank_zero_info("other tasks are running the last trials, and the last to finish prints the table");
    return;
  }
  std::cout << sweep_table(plan, *results);
  const std::vector<std::size_t> order = ranked(all_trials(plan), *results, *plan.monitor);
  if (order.empty()) {
    folder.forget_identity();
    throw Error("every trial has failed; once the cause is gone, add --sweep.retry_failed");
  }

  const TrialResult& best = (*results)[order.front()];
  std::cout << "\nThe best is " << SweepPlan::name_of(order.front()) << ", with "
            << printable(plan.monitor->name()) << ' ' << number_text(best.score) << '\n';
  for (const auto& [name, value] : plan.trials()[order.front()]) {
    std::cout << "  "
              << printable(name.as_string() + ": " +
                           (changes_nothing(name.as_string(), plan, *results)
                                ? "any, as it has changed nothing"
                                : setting_text(value)))
              << '\n';
  }
  std::cout << "  checkpoint: " << printable((folder.path() / best.checkpoint).lexically_normal().native())
            << '\n';
}

}  // namespace fulmen::detail
