#include <cstring>
#include <regex>

#include <fulmen/callbacks/lambda.h>
#include <fulmen/loggers/csv_logger.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Loggers = Sandbox;

TrainerOptions named_run(int epochs = 3) {
  return logged({.log_every_n_steps = 1, .max_epochs = epochs, .run_name = "run"});
}

fs::path event_file_in(const fs::path& folder) {
  std::vector<fs::path> found;
  for (const std::string& name : files_in(folder)) {
    if (name.starts_with("events.out")) found.push_back(folder / name);
  }
  require(found.size() == 1, "one event file");
  return found.front();
}

/// How many events hold `part`. The file must consist of whole records.
int events_with(const fs::path& folder, const std::string& part) {
  const std::string bytes = read_text(event_file_in(folder));
  int count = 0;
  for (std::uint64_t at = 0, length = 0; at < bytes.size(); at += 16 + length) {
    require(bytes.size() - at >= 16, "a whole frame");
    std::memcpy(&length, &bytes[at], sizeof length);
    require(length <= bytes.size() - at - 16, "a whole record");
    count += contains(bytes.substr(at + 12, length), part) ? 1 : 0;
  }
  return count;
}

std::string as_a_spreadsheet_saves(const std::string& text) {
  return "\xef\xbb\xbf" + std::regex_replace(text.substr(0, text.size() - 1), std::regex("\n"), "\r\n");
}

std::string rows_of_a_plain_fit() {
  Net model;
  const fs::path folder = Trainer(named_run()).fit(model, loader_of(8), loader_of(4)).log_dir;
  std::string rows = read_text(folder / "metrics.csv");
  fs::remove_all(folder);
  return rows;
}

TEST_F(Loggers, NoRowIsLostWhenAnotherProgramChangesTheFiles) {
  const std::string rows = rows_of_a_plain_fit();
  const auto replace = [](const fs::path& file, const std::string& text) {
    write_text("saved", text);
    fs::rename("saved", file);
  };
  using Edit = std::function<void(const fs::path&)>;
  const std::map<std::string, Edit> edits = {
      {"replaced", [&](const fs::path& file) { replace(file, as_a_spreadsheet_saves(read_text(file))); }},
      {"replaced by an old copy",
       [&](const fs::path& file) { replace(file, read_text(file).substr(0, 40)); }},
      {"rewritten", [](const fs::path& file) { write_text(file, as_a_spreadsheet_saves(read_text(file))); }},
      {"rewritten at its size",
       [](const fs::path& file) { write_text(file, '#' + read_text(file).substr(1)); }},
      {"emptied", [](const fs::path& file) { write_text(file, ""); }},
      {"deleted", [](const fs::path& file) { fs::remove(file); }}};
  for (const auto& [name, edit] : edits) {
    SCOPED_TRACE(name);
    const int warnings = said("has been written again");
    Net model;
    Trainer trainer(named_run());
    trainer.add<LambdaCallback>({.on_train_epoch_start = [&, &change = edit](Context& ctx) {
      if (ctx.current_epoch() != 2) return;
      ctx.save_checkpoint("flushed.ckpt", {.timing = SaveTiming::now});  // So the loggers are at rest.
      change(ctx.log_dir() / "metrics.csv");
      change(event_file_in(ctx.log_dir()));
      write_text(ctx.log_dir() / "metrics.svg", "a sketch");
    }});
    const fs::path folder = trainer.fit(model, loader_of(8), loader_of(4)).log_dir;
    EXPECT_EQ(read_text(folder / "metrics.csv"), rows);
    EXPECT_EQ(events_with(folder, "train_loss_step"), 6);
    EXPECT_TRUE(contains(read_text(folder / "metrics.svg"), "val_loss"));
    EXPECT_EQ(said("has been written again") - warnings, 2);
    EXPECT_EQ(files_in(folder / "earlier/1").size(), name == "deleted" ? 0 : 2);
    fs::remove_all(folder);
  }
}

TEST_F(Loggers, NoRowIsLostWithTheRunsFolder) {
  const std::string rows = rows_of_a_plain_fit();
  Net model;
  Trainer trainer(named_run());
  trainer.add<LambdaCallback>({.on_train_epoch_start = [](Context& ctx) {
    if (ctx.current_epoch() != 1) return;
    ctx.save_checkpoint("flushed.ckpt", {.timing = SaveTiming::now});
    fs::remove_all("runs");
  }});
  const fs::path folder = trainer.fit(model, loader_of(8), loader_of(4)).log_dir;
  EXPECT_EQ(read_text(folder / "metrics.csv"), rows);
  EXPECT_EQ(events_with(folder, "train_loss_step"), 6);
  EXPECT_TRUE(contains(read_text(folder / "metrics.svg"), "val_loss"));
  EXPECT_EQ(said("metrics.csv\" was deleted"), 1);
}

TEST_F(Loggers, ARunWhoseFolderAnotherHasTakenLeavesItAlone) {
  CSVLogger first;
  first.open({.log_dir = "run"});
  fs::remove_all("run");
  CSVLogger second;
  second.open({.log_dir = "run"});
  second.log_metrics({{"epoch", 0}, {"loss", 2}}, 0);
  EXPECT_ERROR("another logger is writing", first.close(RunStatus::finished));
  second.close(RunStatus::finished);
  EXPECT_EQ(read_text("run/metrics.csv"), "epoch,step,loss\n0,0,2.0\n");
}

TEST_F(Loggers, AFileThatWasSavedBetweenTwoCallsKeepsItsRows) {
  const std::string rows = rows_of_a_plain_fit();
  Net model;
  const fs::path folder = Trainer(named_run(2)).fit(model, loader_of(8), loader_of(4)).log_dir;
  const fs::path csv = folder / "metrics.csv";
  const auto save = [&] {
    write_text(
        csv, as_a_spreadsheet_saves(std::regex_replace(read_text(csv), std::regex("[a-z_]{4,}"), "\"$&\"")));
  };
  save();
  Trainer trainer(named_run());
  trainer.fit(model, loader_of(8), loader_of(4), {.ckpt_path = "last"});
  EXPECT_EQ(read_text(csv), rows);

  save();
  write_text(event_file_in(folder), read_text(event_file_in(folder)) + "torn");
  trainer.validate(model, loader_of(4));
  EXPECT_TRUE(read_text(csv).starts_with(rows));
  EXPECT_EQ(events_with(folder, "val_loss"), 4);

  write_text(csv, "epoch;step;loss\n0;0;1,5\n");
  trainer.validate(model, loader_of(4));
  EXPECT_EQ(read_text(folder / "earlier/1/metrics.csv"), "epoch;step;loss\n0;0;1,5\n");
  EXPECT_EQ(said("its rows are left out"), 1);
}

TEST_F(Loggers, AnEvaluationBeforeTheFirstFitKeepsItsRow) {
  for (const bool from_checkpoint : {false, true}) {
    Net model;
    RunOptions start;
    if (from_checkpoint) {
      const FitResult other =
          Trainer(logged({.log_every_n_steps = 1, .max_epochs = 1})).fit(model, loader_of(8));
      start.ckpt_path = other.best.value_or(CheckpointInfo()).path;
    }
    Trainer trainer(named_run());
    trainer.test(model, loader_of(4));
    const fs::path folder = trainer.fit(model, loader_of(8), start).log_dir;
    Trainer(named_run(4)).fit(model, loader_of(8), {.ckpt_path = "last"});
    const std::string rows = read_text(folder / "metrics.csv");
    EXPECT_TRUE(rows.starts_with("epoch,step,test_loss,"));
    EXPECT_EQ(std::ranges::count(rows, '\n'), 1 + 1 + (4 * 3));
    EXPECT_EQ(events_with(folder, "test_loss"), 1);
    EXPECT_EQ(events_with(folder, "train_loss_step"), 8);
    EXPECT_FALSE(fs::exists(folder / "earlier"));

    Trainer(named_run()).fit(model, loader_of(8));
    EXPECT_EQ(read_text(folder / "earlier/1/metrics.csv"), rows);
    EXPECT_EQ(events_with(folder, "test_loss"), 0);
    fs::remove_all("runs");
  }
}

TEST_F(Loggers, NoMetricTakesAnothersColumn) {
  Net model;
  model.step = [&](const Example& batch, Context& ctx) {
    ctx.log_dict({{"step", 100}, {"step_", 101}, {"epoch", 102}, {"=a", 103}, {"'=a", 104}, {"_", 105}});
    return model.loss(batch);
  };
  const FitResult fit = Trainer(logged({.log_every_n_steps = 2, .max_epochs = 1})).fit(model, loader_of(8));
  EXPECT_EQ(read_text(fit.log_dir / "metrics.csv"),
            "epoch,step,''=a,'=a,_,epoch_,step_,step__\n0,1,104.0,103.0,105.0,102.0,100.0,101.0\n");
  EXPECT_EQ(events_with(fit.log_dir, "epoch_"), 1);
  EXPECT_EQ(fit.metrics.at("step"), 100);

  CSVLogger csv;
  csv.open({.log_dir = "direct"});
  csv.log_metrics({{"epoch", 0}, {"step", 7}}, 1);
  csv.close(RunStatus::finished);
  EXPECT_EQ(read_text("direct/metrics.csv"), "epoch,step,'step\n0,1,7.0\n");
}

TEST_F(Loggers, ANewNameOnEachRowGetsItsColumn) {
  constexpr int count = 300;
  std::string header = "epoch,step";
  std::string rows;
  CSVLogger csv;
  csv.open({.log_dir = "run"});
  for (int i = 0; i < count; ++i) {
    csv.log_metrics({{"epoch", 0}, {detail::concat('m', 999 - i), 0.5}}, i);
    header += detail::concat(",m", 1000 - count + i);
    rows += detail::concat("0,", i, std::string(count - i, ','), 0.5, std::string(i, ','), '\n');
  }
  csv.flush();
  EXPECT_EQ(read_text("run/metrics.csv"), header + '\n' + rows);
  csv.close(RunStatus::finished);
}

}  // namespace
}  // namespace fulmen::testing
