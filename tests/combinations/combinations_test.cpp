#include <csignal>
#include <cstdlib>

#include <fulmen/checkpoint/weights.h>

#include "combinations/compare.h"
#include "combinations/leg.h"
#include "support/support.h"

namespace fulmen::testing {
namespace {

using Combinations = Sandbox;

std::int64_t setting(const char* name, std::int64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoll(text) : otherwise;
}

/// Checks each seed's combination in an empty folder, and returns how many there were.
std::int64_t for_each_seed(const std::function<Choices(std::int64_t)>& choose,
                           const std::function<void(const Choices&)>& check) {
  const std::int64_t first = setting("FULMEN_FIRST_SEED", 0);
  const std::int64_t count = setting("FULMEN_SEEDS", 36);
  EXPECT_GT(count, 0);
  for (std::int64_t seed = first; seed < first + count; ++seed) {
    const Choices choices = choose(seed);
    SCOPED_TRACE(::testing::Message()
                 << "FULMEN_FIRST_SEED=" << seed << " FULMEN_SEEDS=1 draws " << to_value(choices));
    fs::remove_all("run");
    EXPECT_NO_THROW(check(choices));
  }
  return count;
}

void expect_trained(const Value& outcome) {
  EXPECT_GT(outcome.at("result").at("global_step").as_int(), 0);
  EXPECT_FALSE(outcome.at("history").as_list().empty());
  EXPECT_TRUE(outcome.at("weights").at("head.bias").as_tensor().any().item<bool>()) << "nothing was trained";
  for (const auto& [name, weight] : outcome.at("weights").as_dict()) {
    EXPECT_TRUE(weight.is_none() || weight.as_tensor().isfinite().all().item<bool>()) << name << " diverged";
  }
}

/// With nothing to resume from, the next leg is a new run, to which files of weights alone are another's.
bool clear_for_new_run() {
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator("run")) {
    // The next leg would finish a save that the kill has cut off.
    if (entry.path().native().ends_with(".ckpt.tmp")) files.push_back(entry.path());
    if (entry.path().extension() != ".ckpt") continue;
    if (read_checkpoint(entry.path()).find("optimizer_states") != nullptr) return false;
    files.push_back(entry.path());
  }
  for (const fs::path& file : files) fs::remove(file);
  return true;
}

void expect_whole_copy() {
  const Value run = files_under("run/runs");
  Value own = Value::Dict();
  for (const auto& [name, contents] : run.as_dict()) {
    if (name.as_string().find("/.") == std::string::npos) own[name.as_string()] = contents;
  }
  if (fs::exists("run/remote/drawn/outside")) {
    const fs::path copy =
        fs::directory_iterator("run/remote/drawn/outside")->path().lexically_relative("run/remote");
    for (const Value saved = files_under("run/saved"); const auto& [name, contents] : saved.as_dict()) {
      own[(copy / name.as_string()).native()] = contents;
    }
  } else {
    EXPECT_TRUE(!fs::exists("run/saved") || fs::is_empty("run/saved")) << "the copy lacks what is in dirpath";
  }
  EXPECT_EQ(differences(files_under("run/remote"), own, 0), "") << "the copy differs from the run's folder";
}

struct Breaks {
  int kills = 0;
  int resumes = 0;
};

/// Returns an error if the run cannot begin so.
std::string begin_run(const Choices& choices) {
  fs::remove_all("run");  // All runs use one folder, so that the paths in their results compare.
  return choices.earlier_steps > 0 ? run_leg(earlier_leg(choices), "run").error : "";
}

void expect_stop_at_nan(const Leg& leg) {
  EXPECT_TRUE(contains(leg.error, leg.error.find("SpikeDetection") == std::string::npos
                                      ? "is not finite after step"
                                      : "the loss is"));
  EXPECT_TRUE(contains(read_text("run/runs/drawn/run.json"), "\"failed\""));
  for (const auto& entry : fs::recursive_directory_iterator("run")) {
    if (entry.path().extension() != ".ckpt") continue;
    read_checkpoint(entry.path())["state_dict"].for_each_tensor(
        [&](const at::Tensor& weight) { EXPECT_TRUE(weight.isfinite().all().item<bool>()) << entry.path(); });
  }
}

/// Fetched files lie elsewhere than the unbroken run's, so only what was trained and logged compares.
Value apart_from_files(Value outcome) {
  outcome["files"] = outcome.at("files").at("runs/drawn/metrics.csv");
  if (Value& best = outcome["result"]["best"]; !best.is_none()) best["path"] = Value();
  return outcome;
}

std::string differences_of_resume(const Choices& choices, const Value& resumed, const Value& whole) {
  // XLA may fuse the first step after a resume in another way, which shows in the last bits.
  if (choices.accelerator == "tpu") {
    return differences(resumed.at("weights"), whole.at("weights"), 1e-6) +
           differences(resumed.at("history"), whole.at("history"), 1e-6);
  }
  return choices.loses_disk ? differences(apart_from_files(resumed), apart_from_files(whole), 0)
                            : differences(resumed, whole, 0);
}

void check_resume(const Choices& choices, Breaks& breaks) {
  const std::string error = begin_run(choices);
  Leg whole = error.empty() ? run_leg(choices, "run") : Leg{.counts = {}, .error = error, .outcome = {}};
  if (is_fair_refusal(choices, whole.error)) return;
  ASSERT_EQ(whole.error, "") << "in the unbroken run";
  expect_trained(whole.outcome);
  whole.outcome["files"] = files_under("run");
  ASSERT_EQ(begin_run(choices), "");

  Leg leg;
  auto calls_left = whole.counts.hook_calls;
  bool started_again = false;
  for (std::size_t i = 0; leg.outcome.is_none(); ++i) {
    Kill kill;
    if (i < choices.kills.size()) {
      const KillChoices& chosen = choices.kills[i];
      const std::int64_t calls = std::max<std::int64_t>(calls_left.at(chosen.rank), 20);
      kill = {.call = 1 + ((calls - 1) * chosen.percent / 100),
              .rank = chosen.rank,
              .signal = chosen.signal == "SIGTERM" ? SIGTERM : SIGKILL};
    } else if (i == choices.kills.size()) {
      kill.nan_at_step = choices.nan_at_step;
    }
    if (i > 0 && choices.loses_disk) {
      fs::remove_all("run/runs");
      fs::remove_all("run/saved");
    }
    const bool afresh = i == 0 || choices.loses_disk || clear_for_new_run();
    started_again = started_again || (afresh && i > 0);
    leg = run_leg(choices, "run", kill);
    if (leg.counts.spoilt) {
      expect_stop_at_nan(leg);
      continue;
    }
    ASSERT_EQ(leg.error, "") << "in leg " << i;
    // A later leg may be over before its kill is due, and the earlier steps may have been the whole run.
    const bool has_nothing_left =
        choices.earlier_steps > 0 && kill.call > whole.counts.hook_calls.at(kill.rank);
    ASSERT_TRUE(i > 0 || has_nothing_left || leg.counts.signalled) << "the first leg was not killed";
    EXPECT_TRUE(afresh || leg.counts.resumed || leg.counts.signalled) << "leg " << i << " did not resume";
    breaks.kills += leg.counts.signalled ? 1 : 0;
    breaks.resumes += leg.counts.resumed ? 1 : 0;
    for (std::size_t rank = 0; rank < calls_left.size(); ++rank) {
      calls_left[rank] -= leg.counts.hook_calls[rank];
    }
  }
  if (choices.remote && !choices.loses_disk) expect_whole_copy();
  if (started_again) {
    fs::remove_all("run/remote/drawn/earlier");
    fs::remove_all("run/runs/drawn/earlier");  // Where a new run puts the logs that it finds.
  }
  leg.outcome["files"] = files_under("run");
  const std::string found = differences_of_resume(choices, leg.outcome, whole.outcome);
  EXPECT_TRUE(found.empty()) << "the resumed run differs from the unbroken one:\n" << found;
}

/// A step's metrics are left out, as they are those of one batch.
Value apart_from_steps(Value outcome) {
  outcome["result"]["metrics"] = Value();
  outcome["result"]["stop_message"] = Value();
  return outcome;
}

void check_split(const Choices& choices, std::int64_t& compared) {
  const Leg split = run_leg(choices, "run");
  if (is_fair_refusal(choices, split.error)) return;
  ASSERT_EQ(split.error, "") << "in the split run";
  fs::remove_all("run");
  const Leg large = run_leg(merged(choices), "run");
  ASSERT_EQ(large.error, "") << "in the run with one large batch";
  expect_trained(large.outcome);
  const std::string found = differences(apart_from_steps(split.outcome), apart_from_steps(large.outcome),
                                        choices.precision == "fp64" ? 1e-8 : 1e-5);
  EXPECT_TRUE(found.empty()) << "the split run differs from that with one large batch:\n" << found;
  ++compared;
}

TEST_F(Combinations, AKilledAndResumedRunEqualsAnUnbrokenOne) {
  Breaks breaks;
  const std::int64_t seeds =
      for_each_seed(draw, [&](const Choices& choices) { check_resume(choices, breaks); });
  // Rounded down, so that any one seed can be run alone.
  EXPECT_GE(breaks.kills, seeds * 3 / 4);
  EXPECT_GE(breaks.resumes, seeds / 3);
}

TEST_F(Combinations, RanksAndAccumulationEqualOneLargeBatch) {
  std::int64_t compared = 0;
  const std::int64_t seeds = for_each_seed([](std::int64_t seed) { return splittable(draw(seed)); },
                                           [&](const Choices& choices) { check_split(choices, compared); });
  EXPECT_GE(compared, seeds * 3 / 4);
}

}  // namespace
}  // namespace fulmen::testing
