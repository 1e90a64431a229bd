#include <fulmen/callbacks/guards.h>
#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/callbacks/prediction_writer.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/loggers/csv_logger.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Urls = Sandbox;

TEST_F(Urls, AreRefusedWhereverAPathIsTaken) {
  for (const fs::path url : {"s3://bucket/x", "s3://bucket", "S3:/bucket/x", "gs://b/x.safetensors",
                             "hdfs:///x", "file:///x", "simplecache::s3://b/x"}) {
    SCOPED_TRACE(url);
    Net model;
    const auto fit_with = [&]<class Kind>(const Kind::Options& options) {
      Trainer trainer(quiet({.max_epochs = 1}));
      trainer.add<Kind>(options);
      trainer.fit(model, loader_of(4));
    };
    EXPECT_ERROR("is a URL", Trainer({.default_root_dir = url}));
    EXPECT_ERROR("is a URL", Trainer(quiet({.max_epochs = 1})).fit(model, loader_of(4), {.ckpt_path = url}));
    EXPECT_ERROR("is a URL", Trainer(quiet({})).test(model, loader_of(4), {.ckpt_path = url}));
    EXPECT_ERROR("is a URL", fit_with.operator()<ModelCheckpoint>({.dirpath = url}));
    EXPECT_ERROR("is a URL", fit_with.operator()<OnExceptionCheckpoint>({.dirpath = url}));
    EXPECT_ERROR("is a URL", fit_with.operator()<LambdaCallback>(
                                 {.on_train_end = [&](Context& ctx) { ctx.save_checkpoint(url); }}));
    EXPECT_ERROR("is a URL", {
      Trainer trainer(quiet({}));
      trainer.add<PredictionWriter>({.dirpath = url});
      trainer.predict(model, loader_of(4));
    });
    EXPECT_ERROR("is a URL", save_weights(model, url));
    EXPECT_ERROR("is a URL", load_weights(model, url));
    EXPECT_ERROR("is a URL", write_checkpoint(1, url));
    EXPECT_ERROR("is a URL", CSVLogger().open({.log_dir = url}));
    fs::remove_all("runs");
    EXPECT_TRUE(fs::is_empty("."));
  }
}

TEST_F(Urls, OtherPathsWithColonsAreLocal) {
  for (const char* path : {"./s3://bucket/x", "12:30/x", "a:b/x", "runs/s3://x", "last:"}) {
    write_checkpoint(Value::Dict{{"a", 1}}, path);
    EXPECT_EQ(read_checkpoint(path).at("a"), Value(1));
  }
}

}  // namespace
}  // namespace fulmen::testing
