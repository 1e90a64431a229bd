#include <fulmen/callbacks/early_stopping.h>
#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/model_checkpoint.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Retention = Sandbox;

struct RetentionCase {
  /// Who watches the score: the checkpoint to "min" or "max", "early stopping", or nobody.
  std::string watcher;
  std::int64_t top_k;
  std::vector<double> scores;
  /// The epochs that have a file after each epoch.
  std::string kept;
  std::int64_t best;
};

TEST_F(Retention, FollowsItsTable) {
  const std::vector<RetentionCase> table = {{"", 1, {3, 1, 2}, "0|1|2|", 2},
                                            {"", -1, {3, 1, 2}, "0|01|012|", 2},
                                            {"min", 1, {3, 1, 2, 1}, "0|1|1|1|", 1},
                                            {"max", 1, {3, 1, 4, 2}, "0|0|2|2|", 2},
                                            {"min", 2, {3, 1, 2, 5, 0}, "0|01|12|12|14|", 4},
                                            {"min", 2, {2, 2, 1}, "0|01|12|", 2},
                                            {"min", 1, {NAN, 9, NAN}, "0|1|1|", 1},
                                            {"min", -1, {3, 1, 2}, "0|01|012|", 1},
                                            {"early stopping", 1, {3, 1, 2, 1, 0}, "0|1|12|13|4|", 4},
                                            {"early stopping", 1, {NAN, 2, NAN}, "0|1|12|", 1},
                                            {"early stopping", -1, {3, 1, 2}, "0|01|012|", 1}};
  for (const RetentionCase& row : table) {
    SCOPED_TRACE(row.watcher + ' ' + row.kept);
    Adder model;
    model.score = [&](Context& ctx) { return row.scores.at(ctx.current_epoch()); };
    Trainer trainer(quiet({.max_epochs = std::ssize(row.scores)}));
    ModelCheckpointOptions options{.auto_insert_metric_name = false,
                                   .background = false,
                                   .filename = "{epoch}",
                                   .save_top_k = row.top_k};
    if (row.watcher.size() == 3)
      options.monitor = row.watcher == "min" ? minimize("score") : maximize("score");
    if (row.watcher.size() > 3)
      trainer.add<EarlyStopping>({.check_finite = false, .monitor = minimize("score"), .patience = 9});
    trainer.add<ModelCheckpoint>(options);
    std::string kept;
    trainer.add<LambdaCallback>({.on_scores_recorded = [&](Context& ctx) {
      for (const std::string& name : files_in(ctx.log_dir() / "checkpoints")) kept += name.front();
      kept += '|';
    }});
    EXPECT_EQ(trainer.fit(model, ones(), ones()).best.value_or(CheckpointInfo()).epoch, row.best);
    EXPECT_EQ(kept, row.kept);
  }
}

}  // namespace
}  // namespace fulmen::testing
