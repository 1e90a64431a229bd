#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/checkpoint/weights.h>

#include "support/support.h"

// A run deletes only what is its own, here and in its copy.
namespace fulmen::testing {
namespace {

using Files = Sandbox;
using FileNames = std::set<std::string>;

double fit_copied(int epochs, const ModelCheckpointOptions& saving, const fs::path& ckpt_path = "last") {
  Adder model;
  Trainer trainer(logged(
      {.max_epochs = epochs, .remote_dir = "file://" + fs::absolute("remote").string(), .run_name = "run"}));
  trainer.add<ModelCheckpoint>(saving);
  trainer.fit(model, ones(), ones(), {.ckpt_path = ckpt_path});
  return model.value();
}

TEST_F(Files, WhatWasPutIntoTheCopyByHandStays) {
  fit_copied(1, {});
  const fs::path copy = "remote/run/checkpoints";
  fs::copy(copy / "epoch=0-step=4.ckpt", "first.ckpt");
  fit_copied(2, {});
  fs::copy("first.ckpt", copy / "mine.ckpt");
  fs::copy("first.ckpt", copy / "epoch=0-step=4.ckpt");  // Under a name that the run has had.
  write_text("remote/run/notes.txt", "mine");
  fit_copied(3, {});
  fs::remove_all("runs");
  fit_copied(4, {});
  EXPECT_EQ(files_in(copy), (FileNames{"epoch=0-step=4.ckpt", "epoch=3-step=16.ckpt", "mine.ckpt"}));
  EXPECT_EQ(read_text("remote/run/notes.txt"), "mine");
}

TEST_F(Files, SoDoesAFileWhoseNameTheRunComesToNeed) {
  fit_copied(1, {});
  write_text("remote/run/checkpoints/epoch=1-step=8.ckpt", "mine");
  fit_copied(2, {});
  EXPECT_EQ(
      read_text(fs::directory_iterator("remote/run/earlier")->path() / "checkpoints/epoch=1-step=8.ckpt"),
      "mine");
}

TEST_F(Files, AFetchReplacesNoCheckpointOfThisDisk) {
  fit_copied(1, {.save_last = true});
  Adder model;
  Trainer offline(logged({.max_epochs = 5, .run_name = "run"}));
  offline.add<ModelCheckpoint>({.save_last = true});
  offline.fit(model, ones(), ones(), {.ckpt_path = "last"});
  fs::remove("runs/run/checkpoints.index");
  EXPECT_ERROR("which may be newer", fit_copied(6, {.save_last = true}));
  EXPECT_EQ(read_checkpoint("runs/run/checkpoints/last.ckpt").at("global_step"), 20);
}

TEST_F(Files, ThoseInADirpathAreCopiedFetchedAndReplaced) {
  const ModelCheckpointOptions saving{.dirpath = "saved", .monitor = minimize("score"), .save_last = true};
  for (const int epochs : {2, 3, 4}) {
    fs::remove_all("runs");
    fs::remove_all("saved");
    EXPECT_EQ(fit_copied(epochs, saving), 4 * epochs);
  }
  EXPECT_EQ(said("at step 8") + said("at step 12"), 2);
  EXPECT_EQ(files_in(fs::directory_iterator("remote/run/outside")->path()),
            (FileNames{"epoch=0-step=4.ckpt", "last.ckpt"}));
  fs::remove_all("saved");
  EXPECT_EQ(fit_copied(5, saving), 20);
  EXPECT_EQ(said("at step 16"), 1);
}

TEST_F(Files, AFitFailsIfItsLastCheckpointHasNotArrived) {
  fs::create_directory("remote");
  write_text("remote/run", "a file, where the copy's folder would be");
  EXPECT_ERROR("epoch=0-step=4.ckpt", fit_copied(1, {}, ""));
  EXPECT_TRUE(contains(read_text("runs/run/run.json"), "\"failed\""));
  fs::remove("remote/run");
  EXPECT_EQ(fit_copied(1, {}), 4);
  EXPECT_EQ(files_in("remote/run/checkpoints"), FileNames{"epoch=0-step=4.ckpt"});
}

TEST_F(Files, OneThatWasGivenAsCkptPathOutlivesLaterResumes) {
  fit_copied(1, {});
  fit_copied(2, {}, "runs/run/checkpoints/epoch=0-step=4.ckpt");
  fit_copied(3, {});
  EXPECT_EQ(files_in("runs/run/checkpoints"), (FileNames{"epoch=0-step=4.ckpt", "epoch=2-step=12.ckpt"}));
}

TEST_F(Files, ACopyOfARunLeavesTheOriginalsFilesInASharedFolder) {
  const auto fit = [](const std::string& run, int epochs) {
    Adder model;
    Trainer trainer(logged({.max_epochs = epochs, .run_name = run}));
    trainer.add<ModelCheckpoint>({.dirpath = "saved", .save_last = true});
    trainer.fit(model, ones(), {.ckpt_path = "last"});
  };
  fit("original", 1);
  fs::copy("runs/original", "runs/copy", fs::copy_options::recursive);
  for (const int epochs : {2, 3}) fit("copy", epochs);
  EXPECT_EQ(files_in("saved"),
            (FileNames{"epoch=0-step=4.ckpt", "epoch=2-step=12.ckpt", "last-v1.ckpt", "last.ckpt"}));
  EXPECT_EQ(read_checkpoint("saved/last.ckpt").at("global_step"), 4);
}

}  // namespace
}  // namespace fulmen::testing
