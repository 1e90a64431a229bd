#include <csignal>
#include <random>
#include <sys/resource.h>

#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/loggers/csv_logger.h>
#include <fulmen/loggers/svg_logger.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Files = Sandbox;
using namespace std::chrono_literals;
using namespace std::string_literals;

Value random_value(std::mt19937& random, int depth) {
  const std::array types = {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf,
                            at::kLong,  at::kBool,   at::kByte};
  Value::List items(depth > 0 ? random() % 4 : 0);
  for (Value& item : items) item = random_value(random, depth - 1);
  switch (random() % 9) {
    case 0: return static_cast<std::int64_t>(random()) * (random() % 2 == 0 ? -1'000'000'007 : 1);
    case 1: return std::array<double, 3>{0.1, -HUGE_VAL, std::nan("")}.at(random() % 3);
    case 2: return std::string(random() % 5, static_cast<char>(random())) + "é";
    case 3:
      return torch::randn({static_cast<std::int64_t>(random() % 4), 3})
          .to(types.at(random() % types.size()))
          .t();
    case 4: return torch::randn({4, 5}).slice(1, 1, 5, 2);
    case 5: return Value::Tuple{items};
    case 6: return items;
    case 7: return Value::Dict{{3, items}, {"k", true}};
    default: return {};
  }
}

TEST_F(Files, AnyValueComesBack) {
  std::mt19937 random(3);  // NOLINT(*-random-generator-seed): the cases must repeat.
  for (int round = 0; round < 300; ++round) {
    const Value value = random_value(random, 4);
    write_checkpoint(value, "value.pt");
    ASSERT_EQ(read_checkpoint("value.pt"), value);
  }
}

TEST_F(Files, EveryFlippedByteAndEveryCutIsDetected) {
  save_weights(Net(), "good.pt");
  const std::string good = read_text("good.pt");
  for (std::size_t at = 0; at < good.size(); ++at) {
    std::string bad = good;
    bad[at] = static_cast<char>(bad[at] ^ (1U << (at % 8)));
    for (const std::string& contents : {bad, good.substr(0, at)}) {
      write_text("bad.pt", contents);
      ASSERT_TRUE(contains(error_of([] { read_checkpoint("bad.pt"); }), "cannot read \"bad.pt\"")) << at;
    }
  }
}

TEST_F(Files, UnknownObjectsAreNeverRunAndBombsAreRefused) {
  const std::string tensor =
      "ctorch._utils\n_rebuild_tensor_v2\n((U\7storagectorch\nByteStorage\nU\1kU\3cpuK\2NtQK\0"s;
  const std::string storage = "\x80\2]U\1ka.\2\0\0\0\0\0\0\0\5\6"s;
  write_legacy("a.pt", "}(U\1xcos\nsystem\nU\x09touch ran\x85RU\1w" + tensor + "K\2\x85K\1\x85tRu", storage);
  EXPECT_EQ(read_checkpoint("a.pt"),
            Value(Value::Dict{{"x", {}}, {"w", torch::tensor({5, 6}, torch::kByte)}}));
  EXPECT_FALSE(fs::exists("ran"));

  const auto refusal = [&](const std::string& opcodes) {
    write_legacy("b.pt", opcodes, opcodes.starts_with('c') ? storage : "\x80\2].");
    return error_of([] { read_checkpoint("b.pt"); });
  };
  std::string laughs = "Nq\0"s;
  for (int i = 0; i < 60; ++i) laughs += "0h\0h\0\x86q\0"s;
  EXPECT_TRUE(contains(refusal(laughs), "unfolds past the limit"));
  EXPECT_TRUE(contains(refusal("N" + std::string(1'000'000, '\x85')), "nested past the limit"));
  EXPECT_TRUE(contains(refusal("]q\0h\0a"s), "nested past the limit"));
  EXPECT_TRUE(contains(refusal("X\xff\xff\xff\x7f"), "cut short"));
  EXPECT_TRUE(contains(refusal(tensor + "K\3\x85K\1\x85tR"), "outside its storage"));
  EXPECT_TRUE(contains(refusal(tensor + "J\0\0\0\x7f\x85K\0\x85tR"s), "past the limit of 4096 times"));
  write_text("c.safetensors", "\0\0\0\0\1\0\0\0{}"s);
  EXPECT_ERROR("past the limit", read_checkpoint("c.safetensors"));
  EXPECT_ERROR("it is a folder", read_checkpoint("."));
}

TEST_F(Files, SafetensorsHeadersAreReadAsJson) {
  const auto read = [](const std::string& header) {
    write_safetensors("w", header, "\5\6");
    return read_checkpoint("w");
  };
  const std::string entry =
      R"( : {"shape":[ 2 ],"new":[-1.5e3,null,{}],	"data_offsets":[0,2],"dtype":"U8"})";
  EXPECT_EQ(read(R"({"__metadata__":{"a":"}"}, "\"\n\u00e9\u20ac\ud83d\ude00")" + entry + "}\r\n"),
            Value(Value::Dict{{"\"\né€😀", torch::tensor({5, 6}, torch::kByte)}}));
  EXPECT_ERROR("twice", read("{\"a\"" + entry + ",\"a\"" + entry + "}"));
  EXPECT_ERROR("must be followed by U+DC00", read(R"({"\ud83d")" + entry + "}"));
  EXPECT_ERROR("not a whole number", read(R"({"a":{"shape":[2.5]}})"));
  EXPECT_ERROR("not a whole number", read(R"({"a":{"shape":[-2]}})"));
  EXPECT_ERROR("not a whole number", read(R"({"a":{"shape":[99999999999999999999]}})"));
  EXPECT_ERROR("lacks a type", read(R"({"a":{}})"));
  EXPECT_ERROR("nested past the limit", read(R"({"__metadata__":)" + std::string(1'000'000, '[')));
  EXPECT_ERROR("not a whole number", read(R"({"a":{"shape":[9223372036854775808]}})"));
  EXPECT_ERROR("not a whole number", read(R"({"a":{"shape":[[2]]}})"));
  EXPECT_ERROR("not a whole number", read(R"({"a":{"shape":{"":2}}})"));
  EXPECT_ERROR("not text", read(R"({"a":{"dtype":["U8"]}})"));
  EXPECT_ERROR("lacks a type", read(R"({"a":[{"dtype":"U8","shape":[2],"data_offsets":[0,2]}]})"));
  EXPECT_ERROR("UTF-8", read("{\"\xff\"" + entry + "}"));
  EXPECT_ERROR("zero byte", read("{\"a\"" + entry + "}\0x"s));
  EXPECT_ERROR("expected end of input", read("{\"a\"" + entry + "}{}"));
  EXPECT_LT(error_of([&] { read("{" + std::string(1'000'000, '\n') + "x"); }).size(), 300);
  const std::string whole = "{\"a\"" + entry + "}";
  for (std::size_t length = 1; length < whole.size(); ++length) {
    EXPECT_ERROR("damaged", read(whole.substr(0, length)));
  }

  torch::nn::Module module;
  const std::string name = "\"\\\1損";
  module.register_buffer(name, torch::ones({}));
  save_weights(module, "w.safetensors");
  EXPECT_EQ(read_state_dict("w.safetensors").keys(), std::vector{name});
}

TEST_F(Files, WeightsLoadStrictlyOrWithAReport) {
  for (const char* name : {"w.pt", "w.SafeTensors"}) {
    Net saved;
    saved.fc2->bias.data().fill_(3);
    save_weights(saved, name);
    Net same;
    EXPECT_TRUE(load_weights(same, name).missing.empty());
    EXPECT_EQ(distance(same, saved), 0);

    torch::nn::Sequential other(torch::nn::Linear(4, 8), torch::nn::Linear(5, 3), torch::nn::PReLU());
    const torch::Tensor before = flat_weights(*other);
    LoadOptions options{
        .rename = [](std::string key) { return key.replace(0, 3, key.starts_with("fc1") ? "0" : "1"); }};
    EXPECT_ERROR("missing: 2.weight; misshapen: 1.weight ([3, 8] for [3, 5])",
                 load_weights(*other, name, options));
    EXPECT_TRUE(flat_weights(*other).equal(before));
    options.strict = false;
    EXPECT_EQ(load_weights(*other, name, options).misshapen, std::vector<std::string>{"1.weight"});
    EXPECT_TRUE(other->parameters()[3].equal(saved.fc2->bias));
    EXPECT_EQ(load_weights(*other, name, {.strict = false}).unexpected.size(), 4);
  }
  write_checkpoint(
      Value::Dict{{"epoch", 3}, {"model", Value::Dict{{"a", Value::Dict{{"b", torch::ones({})}}}}}},
      "keyed.pt");
  EXPECT_EQ(read_state_dict("keyed.pt").keys(), std::vector<std::string>{"a.b"});
}

struct Shape {
  std::int64_t depth = 0;
  std::optional<std::string> label;
  FULMEN_FIELDS(depth, label)
};

TEST_F(Files, BestAndLastAndHyperparameters) {
  Net model;
  model.save_hyperparameters(Shape{.depth = 3, .label = "no"});
  model.in_evaluation = [](Context& ctx) {
    ctx.log("score", std::abs(static_cast<double>(ctx.current_epoch()) - 1));
  };
  Trainer trainer(logged({.devices = 2, .max_epochs = 3}));
  trainer.add<ModelCheckpoint>({.monitor = minimize("score"), .save_last = true});
  const FitResult fit = trainer.fit(model, loader_of(16), loader_of(8));
  const CheckpointInfo best = fit.best.value_or(CheckpointInfo());
  EXPECT_EQ(std::tuple(best.epoch, best.step, best.score), std::tuple(1, 4, 0));
  EXPECT_EQ(trainer.validate(model, loader_of(8), {.ckpt_path = "best"}).metrics.at("val_loss"),
            best.metrics.at("val_loss"));
  EXPECT_NEAR(Trainer(logged({})).test(model, loader_of(8), {.ckpt_path = "best"}).metrics.at("test_loss"),
              best.metrics.at("val_loss"), 1e-6);
  EXPECT_NEAR(Trainer(quiet({})).test(model, loader_of(8), {.ckpt_path = "last"}).metrics.at("test_loss"),
              fit.metrics.at("val_loss"), 1e-6);
  EXPECT_EQ(read_hyperparameters<Shape>(best.path).depth, 3);
  EXPECT_EQ(read_text(fit.log_dir / "hparams.yaml"), "depth: 3\nlabel: \"no\"\n");
}

TEST_F(Files, LastFallsBackFromDamageAndAnOlderFileStartsABranch) {
  const auto fit = [](const fs::path& from) {
    Net model;
    Trainer trainer(logged({.log_every_n_steps = 1, .max_epochs = 3}));
    trainer.add<ModelCheckpoint>({.filename = "{epoch}", .save_top_k = -1});
    return trainer.fit(model, loader_of(8), {.ckpt_path = from});
  };
  const FitResult whole = fit("last");
  EXPECT_EQ(said("starts afresh"), 1);
  const std::string rows = read_text(whole.log_dir / "metrics.csv");
  fs::resize_file(whole.log_dir / "checkpoints/epoch=2.ckpt", 500);
  EXPECT_EQ(fit("last").metrics, whole.metrics);
  EXPECT_EQ(said("falling back"), 1);
  const FitResult branch = fit(whole.log_dir / "checkpoints/epoch=0.ckpt");
  EXPECT_EQ(branch.log_dir.filename(), "version_1");
  EXPECT_EQ(read_text(branch.log_dir / "metrics.csv"), rows);
  EXPECT_EQ(read_text(whole.log_dir / "metrics.csv"), rows);
}

TEST_F(Files, CallbacksAndRunsShareAFolder) {
  for (int run = 0; run < 2; ++run) {
    Net model;
    Trainer trainer(logged({.max_epochs = 3}));
    trainer.add<ModelCheckpoint>({.dirpath = "shared", .filename = "x"});
    trainer.add<ModelCheckpoint>(
        {.background = false, .dirpath = "shared", .filename = "x", .save_weights_only = true});
    trainer.fit(model, loader_of(8));
  }
  EXPECT_EQ(files_in("shared"), (std::set<std::string>{"x.ckpt", "x-v1.ckpt", "x-v2.ckpt", "x-v3.ckpt"}));
  Net model;
  EXPECT_ERROR("holds weights only",
               Trainer(quiet({})).fit(model, loader_of(8), {.ckpt_path = "shared/x-v1.ckpt"}));
}

TEST_F(Files, ATimeIntervalSavesOnAllRanksAlike) {
  Net model;
  Trainer trainer(quiet({.devices = 2, .max_steps = 3}));
  const auto& saver = trainer.add<ModelCheckpoint>({.save_top_k = -1, .train_time_interval = 1ns});
  trainer.add<LambdaCallback>(
      {.on_train_end = [&](Context& ctx) { require_agreement(ctx, saver.save_state()); }});
  EXPECT_EQ(files_in(trainer.fit(model, loader_of(40)).log_dir / "checkpoints").size(), 3);
}

TEST_F(Files, AFailedSaveIsAnErrorEverywhereAndLosesNothing) {
  const std::map<std::string, std::function<void()>> disasters = {{"File too large",
                                                                   [] {
                                                                     std::signal(SIGXFSZ, SIG_IGN);
                                                                     const rlimit limit{.rlim_cur = 2000,
                                                                                        .rlim_max = 2000};
                                                                     setrlimit(RLIMIT_FSIZE, &limit);
                                                                   }},
                                                                  {"cannot create the folder", [] {
                                                                     fs::rename("out", "moved");
                                                                     write_text("out", "");
                                                                   }}};
  for (const auto& [cause, strike] : disasters) {
    Net model;
    Trainer trainer(quiet({.devices = 2, .max_epochs = 4}));
    trainer.add<ModelCheckpoint>({.background = cause.starts_with('F'), .dirpath = "out"});
    trainer.add<LambdaCallback>(
        {.on_exception = [](Context& ctx) { write_text(detail::concat("told", ctx.rank()), ""); },
         .on_train_epoch_start =
             [&, &happen = strike](Context& ctx) {
               while (ctx.current_epoch() == 1 && !fs::exists("out/epoch=0-step=1.ckpt") &&
                      ctx.is_global_zero()) {
                 std::this_thread::yield();
               }
               if (ctx.current_epoch() == 1 && ctx.is_global_zero()) happen();
             }});
    EXPECT_ERROR(cause, trainer.fit(model, loader_of(8)));
    const fs::path folder = fs::exists("moved") ? "moved" : "out";
    EXPECT_EQ(files_in(folder), std::set<std::string>{"epoch=0-step=1.ckpt"});
    EXPECT_EQ(read_checkpoint(folder / "epoch=0-step=1.ckpt").at("epoch"), Value(0));
    EXPECT_TRUE(fs::remove("told0") && fs::remove("told1"));
    fs::remove_all("out");
  }
}

TEST_F(Files, TheCsvKeepsNamesAsTextAndTheChartStaysSmall) {
  fs::create_directory("run");
  CSVLogger csv;
  csv.open({.log_dir = "run"});
  csv.log_metrics({{"epoch", 0}, {"b,\"x\"\n", 0.5}}, 1);
  csv.log_metrics({{"epoch", 1}, {"=1+1", NAN}}, 2);
  csv.close(RunStatus::finished);
  const std::string header = "epoch,step,\"b,\"\"x\"\"\n\",'=1+1";
  EXPECT_EQ(read_text("run/metrics.csv"), header + "\n0,1,0.5,\n1,2,,nan\n");
  write_text("run/metrics.csv",
             "\xef\xbb\xbf" + header + "\r\n0,1,0.5,\r\n\r\n1,2,,0.");  // Saved again, and torn.
  csv.open({.log_dir = "run", .mode = LogMode::append});
  csv.close(RunStatus::finished);
  EXPECT_EQ(read_text("run/metrics.csv"), header + "\n0,1,0.5,\n");
  csv.open({.log_dir = "run"});
  csv.close(RunStatus::finished);
  EXPECT_EQ(read_text("run/earlier/1/metrics.csv"), header + "\n0,1,0.5,\n");

  SVGLogger chart;
  chart.open({.log_dir = "run"});
  for (int step = 0; step < 1'000'000; ++step) chart.log_metrics({{"loss", std::sin(step)}}, step);
  chart.close(RunStatus::finished);
  EXPECT_LT(fs::file_size("run/metrics.svg"), 10'000);
  EXPECT_TRUE(contains(read_text("run/metrics.svg"), ">800k<"));
}

}  // namespace
}  // namespace fulmen::testing
