#include <fulmen/checkpoint/weights.h>
#include <fulmen/loggers/csv_logger.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using namespace std::string_literals;
using Entries = Value::Dict;
using Keys = std::vector<std::string>;

class Reading : public Sandbox {
 protected:
  /// A module with these tensors as its buffers.
  static torch::nn::Module holding(const Entries& tensors) {
    torch::nn::Module module;
    for (const auto& [name, tensor] : tensors) module.register_buffer(name.as_string(), tensor.as_tensor());
    return module;
  }

  static torch::Tensor filled(double number) { return torch::full({2}, number); }
  static Value layer(double number) { return Entries{{"weight", filled(number)}}; }

  static Keys weights_in(const Entries& contents) {
    write_checkpoint(contents, "w.pt");
    return read_state_dict("w.pt").keys();
  }

  /// Reads a file of the older format around a pickle. Its one storage, "k", has the bytes 5, 6 and 7.
  static Value read_pickle(const std::string& opcodes, bool with_storage = false) {
    write_legacy("old.pt", opcodes, with_storage ? "\x80\2]U\1ka.\3\0\0\0\0\0\0\0\5\6\7"s : "\x80\2].");
    return read_checkpoint("old.pt");
  }
};

TEST_F(Reading, AUsualKeyHidesNoOtherWeights) {
  EXPECT_ERROR("each of net, head could be the model", weights_in({{"net", layer(1)}, {"head", layer(10)}}));
  EXPECT_EQ(read_state_dict("w.pt", ".")["head.weight"][0].item<double>(), 10);
  EXPECT_EQ(read_state_dict("w.pt", "net").keys(), Keys{"weight"});
  EXPECT_EQ(weights_in({{"model", layer(1)}, {"bias", filled(2)}}), (Keys{"model.weight", "bias"}));
  EXPECT_ERROR("could be the model", weights_in({{"model", layer(1)}, {"model_ema", layer(2)}}));
  EXPECT_ERROR("could be the model",
               weights_in({{"model_state_dict", layer(1)}, {"head_state_dict", layer(2)}}));
  EXPECT_EQ(weights_in({{"heads", Value::List{filled(1), layer(2)}}}), (Keys{"heads.0", "heads.1.weight"}));
  EXPECT_ERROR("two tensors have the name \"a.weight\"",
               weights_in({{"a", layer(1)}, {"a.weight", filled(2)}}));
}

TEST_F(Reading, WhatCannotBeTheModelIsLeftOut) {
  const Value adam = Entries{{"state", Entries{{0, layer(2)}}}, {"param_groups", Value::List()}};
  EXPECT_EQ(weights_in({{"model", Entries{{"state_dict", layer(1)}}}, {"adam", adam}, {"epoch", 3}}),
            Keys{"weight"});
  EXPECT_EQ(said("leave out"), 0);
  EXPECT_EQ(weights_in({{"model", layer(1)},
                        {"scores", Entries{{"top1", torch::ones({})}}},
                        {"rng", torch::ones({9}, torch::kByte)}}),
            Keys{"weight"});
  EXPECT_EQ(said("leave out scores, rng"), 1);
  EXPECT_EQ(weights_in({{"state_dict", layer(1)}, {"mean", filled(2)}}), Keys{"weight"});
  EXPECT_EQ(weights_in({{"state_dict", layer(1)}, {"data_scaler", Entries{{"means", filled(2)}}}}),
            Keys{"weight"});
}

TEST_F(Reading, AModuleShowsWhichEntryIsItsOwn) {
  torch::nn::Module module;
  const torch::Tensor weight = module.register_parameter("weight", filled(0));
  write_checkpoint(Entries{{"scaler", Entries{{"means", filled(2)}}}, {"trained", layer(7)}}, "w.pt");
  load_weights(module, "w.pt");
  EXPECT_TRUE(weight.equal(filled(7)));
  write_checkpoint(Entries{{"model", layer(1)}, {"ema", layer(2)}}, "w.pt");
  EXPECT_ERROR("each of model, ema could be the model", load_weights(module, "w.pt"));

  torch::nn::Module both;
  both.register_module("model", std::make_shared<torch::nn::Module>())
      ->register_parameter("weight", filled(0));
  both.register_module("ema", std::make_shared<torch::nn::Module>())->register_parameter("weight", filled(0));
  load_weights(both, "w.pt");
  EXPECT_TRUE(state_dict(both)["ema.weight"].equal(filled(2)));
}

TEST_F(Reading, Python2Pickles) {
  const std::string ordered = "ccollections\nOrderedDict\n";
  EXPECT_EQ(read_pickle(ordered + "](](U\1aK\1eU\1bK\2\x86" + "e\x85R}b"),
            Value(Entries{{"a", 1}, {"b", 2}}));
  EXPECT_EQ(read_pickle(ordered + "]\x85R"), Value(Entries()));
  EXPECT_ERROR("damaged", read_pickle(ordered + "]]K\1aa\x85R"));
  EXPECT_EQ(read_pickle("I-12345678901\n"), Value(-12345678901));
  for (const std::string type : {"collections\ndeque", "__builtin__\nfrozenset", "__builtin__\nset"}) {
    EXPECT_EQ(read_pickle("c" + type + "\n]K\1a\x85R"), Value(Value::List{1}));
  }
  EXPECT_EQ(read_pickle("c__builtin__\nbytearray\nX\2\0\0\0\xc3\xbfU\7latin-1\x86R"s), Value("\xff"));
  EXPECT_EQ(read_pickle("cnumpy.core.multiarray\nscalar\ncnumpy\ndtype\nU\2f4K\0K\1\x87R(K\3U\1<tb"
                        "U\4\0\0\xc0?\x86R"s),
            Value(1.5));
  EXPECT_EQ(read_pickle("}U\1x(c__main__\nOld\no}bs"), Value(Entries{{"x", {}}}));
  EXPECT_EQ(said("x (__main__.Old)"), 1);

  // A Parameter of PyTorch 0.4, on a storage that is a view from the second element of another.
  EXPECT_EQ(
      read_pickle("ctorch.nn.parameter\nParameter\nctorch._utils\n_rebuild_tensor\n("
                  "(U\7storagectorch\nByteStorage\nU\1kU\3cpuK\3U\1vK\1K\2\x87tQK\0K\2\x85K\1\x85tR\x85R"s,
                  true),
      Value(torch::tensor({6, 7}, torch::kByte)));
}

TEST_F(Reading, NumpyAndOtherPlainData) {
  const torch::Tensor grid = torch::arange(24).view({2, 3, 4});
  Value::List grids;
  for (const auto type :
       {at::kHalf, at::kFloat, at::kDouble, at::kChar, at::kShort, at::kInt, at::kLong, at::kByte,
        at::kUInt16, at::kUInt32, at::kUInt64, at::kShort, at::kDouble, at::kComplexFloat, at::kLong}) {
    grids.emplace_back(grid.to(type));
  }
  const Value complex = torch::scalar_tensor(c10::complex<double>(1, 2), at::kComplexDouble);
  for (const char* name : {"reading/protocol-2.pt", "reading/protocol-5.pt"}) {
    const Value read = read_checkpoint(data_file(name));
    EXPECT_EQ(read.at("scalars"), Value(Value::List{3.0, 3.0, 3.0, 3, 3, 3, 3, 3, 3, 3, 3}));
    EXPECT_EQ(read.at("grids"), Value(grids));
    EXPECT_EQ(read.at("turned"), Value(grid.permute({1, 2, 0})));
    EXPECT_EQ(read.at("empty"), Value(torch::empty({0, 2}, at::kDouble)));
    EXPECT_EQ(read.at("others"),
              Value(Value::List{true, "é損", "a\xff", Value::List{"a", "bcd"}, Value::List{1, {}}, complex,
                                complex, Entries{{30, 1}}, Entries(), Value::List(), Entries{{"a", 1}}, "",
                                "a\xff", "/data/x"}));
  }
  EXPECT_EQ(said("read as nothing"), 0);
}

TEST_F(Reading, AnArrayCannotClaimMoreThanItHolds) {
  const auto array = [](const std::string& type, const std::string& size) {
    return read_pickle("cnumpy.core.numeric\n_frombuffer\n(U\4abcdcnumpy\ndtype\nU\2" + type +
                       "\x85R(K\3U\1<tb" + size + "\x85U\1CtR");
  };
  EXPECT_EQ(array("u1", "K\4").as_tensor().numel(), 4);
  EXPECT_ERROR("damaged", array("u1", "I9000000000000\n"));
  EXPECT_ERROR("damaged", array("S1", "I-1\n"));
  EXPECT_TRUE(array("S0", "I9000000000000\n").is_none());
}

TEST_F(Reading, ViewsKeepTheirSigns) {
  const torch::Tensor wave = torch::complex(torch::tensor({1.F, 3.F}), torch::tensor({2.F, -4.F}));
  const Value views = read_checkpoint(data_file("reading/protocol-2.pt")).at("views");
  EXPECT_EQ(views.at("conj"), Value(wave.conj_physical()));
  EXPECT_EQ(views.at("neg"), Value(torch::tensor({-2.F, 4.F})));
  EXPECT_TRUE(views.at("half").as_tensor().to(at::kComplexFloat).equal(wave.conj_physical()));

  const torch::Tensor ones = filled(1);
  for (const char* name : {"w.pt", "w.safetensors"}) {
    save_weights(holding({{"wave", wave},
                          {"conj", wave.conj()},
                          {"ones", ones},
                          {"neg", at::_neg_view(ones)},
                          {"sparse", ones.to_sparse()}}),
                 name);
    const StateDict read = read_state_dict(name);
    EXPECT_TRUE(read["conj"].equal(wave.conj_physical()) && read["wave"].equal(wave));
    EXPECT_TRUE(read["neg"].equal(filled(-1)) && read["sparse"].equal(ones));
  }
  torch::nn::Module real = holding({{"wave", filled(0)}});
  EXPECT_EQ(load_weights(real, "w.pt", {.strict = false}).misshapen, Keys{"wave"});
}

TEST_F(Reading, NarrowTypes) {
  const torch::Tensor codes = torch::tensor({{127, 128}}, torch::kByte);
  for (const char* name : {"reading/narrow.pt", "reading/narrow.safetensors"}) {
    const StateDict read = read_state_dict(data_file(name));
    EXPECT_TRUE(read["scale"].to(at::kFloat).equal(torch::tensor({{1.F, 2.F}})));
    EXPECT_EQ(Value(read["packed"]), Value(codes.view(at::kFloat4_e2m1fn_x2)));
  }
  for (const auto type :
       {at::kFloat8_e8m0fnu, at::kFloat8_e4m3fnuz, at::kFloat8_e5m2fnuz, at::kFloat4_e2m1fn_x2}) {
    for (const char* name : {"w.pt", "w.safetensors"}) {
      save_weights(holding({{"w", codes.view(type)}}), name);
      const torch::Tensor loaded = torch::zeros_like(codes);
      torch::nn::Module module = holding({{"w", loaded.view(type)}});
      load_weights(module, name);
      EXPECT_TRUE(loaded.equal(codes)) << type;
    }
  }
}

TEST_F(Reading, AnUnknownTypeSpoilsOnlyItsTensor) {
  const std::string header = R"({"odd":{"dtype":"F6_E2M3","shape":[4],"data_offsets":[0,3]},)"
                             R"("w":{"dtype":"U8","shape":[2],"data_offsets":[3,5]}})";
  write_safetensors("w.safetensors", header, "abc\5\5");
  EXPECT_EQ(read_checkpoint("w.safetensors"), Value(Entries{{"odd", {}}, {"w", filled(5).to(at::kByte)}}));
  EXPECT_EQ(said("odd (F6_E2M3)"), 1);
  EXPECT_ERROR("odd (F6_E2M3)", read_state_dict("w.safetensors"));
  torch::nn::Module module = holding({{"w", filled(0)}});
  EXPECT_ERROR("odd (F6_E2M3)", load_weights(module, "w.safetensors"));
  EXPECT_EQ(load_weights(module, "w.safetensors", {.strict = false}).unexpected, Keys{"odd"});
  load_weights(module, "w.safetensors",
               {.rename = [](const std::string& name) { return name == "w" ? name : ""; }});
  EXPECT_TRUE(module.buffers()[0].equal(filled(5)));
  write_safetensors("w.safetensors", header, "abc\5\5more");
  EXPECT_ERROR("4 bytes belong to no tensor", read_checkpoint("w.safetensors"));
}

TEST_F(Reading, WhatIsNotReadIsNamed) {
  const fs::path file = data_file("reading/unknown.pt");
  EXPECT_EQ(read_checkpoint(file).at("seeds"), Value(Value::List{1, {}, {}}));
  EXPECT_EQ(
      said("day (datetime.date), seeds.1 (an integer past 64 bits), seeds.2 (NumPy's u8), when (NumPy's "
           "M8), state_dict.sparse ("),
      1);
  for (const char* name : {" sparse (", " quantized (", " meta (", " masked (", " layer (torch.nn."}) {
    EXPECT_ERROR(name, read_state_dict(file));
  }
  torch::nn::Module module = holding({{"weight", filled(0)}});
  EXPECT_EQ(load_weights(module, file, {.strict = false}).unexpected.size(), 5);
  EXPECT_TRUE(module.buffers()[0].equal(filled(1)));
}

TEST_F(Reading, Shards) {
  save_weights(holding({{"a", filled(1)}, {"b", filled(-1)}, {"unlisted", filled(3)}}), "m/1.safetensors");
  save_weights(holding({{"b", filled(2)}}), "blob");
  fs::create_symlink("../blob", "m/2.bin");
  const char* index = "m/model.safetensors.index.json";
  const auto read = [&](const std::string& shard) {
    write_text(index,
               R"({"metadata":{"total_size":24},"weight_map":{"a":"1.safetensors","b":")" + shard + "\"}}");
    return read_checkpoint(index);
  };
  EXPECT_EQ(read("2.bin"), Value(Entries{{"a", filled(1)}, {"unlisted", filled(3)}, {"b", filled(2)}}));
  torch::nn::Module module = holding({{"a", filled(0)}, {"b", filled(0)}, {"unlisted", filled(0)}});
  load_weights(module, index);
  EXPECT_EQ(flat_weights(module).sum().item<double>(), 12);

  for (const std::string& outside :
       {"../blob"s, "x/../../blob"s, fs::absolute("blob").string(), ""s, "\\u0000"s}) {
    EXPECT_ERROR("not within the index's folder", read(outside));
  }
  EXPECT_ERROR("its shard \"3.bin\": No such file", read("3.bin"));
  save_weights(holding({{"c", filled(2)}}), "m/3.bin");
  EXPECT_ERROR("its shard \"3.bin\": it lacks b", read("3.bin"));
  EXPECT_ERROR("neither torch.save nor safetensors", read("model.safetensors.index.json"));
  write_text("config.json", "{\n  \"layers\": 2\n}");
  EXPECT_ERROR("no \"weight_map\"", read_checkpoint("config.json"));
  for (const std::string map : {R"(["1.bin"])", R"({"a":1})", R"({"a":{"b":"1.bin"}})"}) {
    write_text("config.json", R"({"weight_map":)" + map + "}");
    EXPECT_ERROR("must map names to files", read_checkpoint("config.json"));
  }
  fs::resize_file("config.json", 100U << 20U);
  EXPECT_ERROR("past the limit", read_checkpoint("config.json"));
}

TEST_F(Reading, ATiedWeightIsStoredAndLoadedOnce) {
  for (const bool one_tensor : {true, false}) {
    const auto tied = [&](double number) {
      const torch::Tensor weight = filled(number);
      return holding({{"embed", weight}, {"head", one_tensor ? weight : weight.detach()}});
    };
    save_weights(tied(3), "w.safetensors");
    EXPECT_EQ(read_state_dict("w.safetensors").keys(), Keys{"embed"});
    torch::nn::Module model = tied(0);
    EXPECT_TRUE(load_weights(model, "w.safetensors").missing.empty());
    EXPECT_TRUE(state_dict(model)["head"].equal(filled(3)));
    torch::nn::Module untied = holding({{"embed", filled(0)}, {"head", filled(0)}});
    EXPECT_ERROR("missing: head", load_weights(untied, "w.safetensors"));

    const auto load = [&](const Entries& contents, bool strict = true) {
      write_checkpoint(contents, "w.pt");
      return load_weights(model, "w.pt", {.strict = strict});
    };
    EXPECT_ERROR("missing: embed, head", load({}));
    load({{"embed", filled(NAN)}, {"head", filled(NAN)}});
    load({{"head", filled(4)}});
    const Entries torn = {{"embed", filled(5)}, {"head", filled(6)}};
    EXPECT_ERROR("given different values: embed and head", load(torn));
    EXPECT_TRUE(state_dict(model)["embed"].equal(filled(4)));
    EXPECT_EQ(load(torn, false).unexpected, Keys{"embed"});
  }
  EXPECT_EQ(said("the last is loaded: embed and head"), 2);

  const torch::Tensor both = torch::arange(4.0);
  save_weights(holding({{"a", both.slice(0, 0, 2)}, {"b", both.slice(0, 2, 4)}}), "w.safetensors");
  EXPECT_EQ(read_state_dict("w.safetensors").size(), 2);
}

TEST_F(Reading, HyperparametersAreSafeInYaml) {
  const auto written = [](const Entries& hyperparameters) {
    CSVLogger csv;
    csv.open({.log_dir = "."});
    csv.log_hyperparams(hyperparameters);
    csv.close(RunStatus::finished);
    return read_text("hparams.yaml");
  };
  EXPECT_EQ(written({{"k\u2028", "\u2029\xc2\x85\xc2\x9f\ufeff\ufffe\uffff\x7f é😀"}}),
            R"("k\u2028": "\u2029\u0085\u009f\ufeff\ufffe\uffff\x7f é😀")" + "\n"s);
  const std::string key(2000, 'k');
  EXPECT_EQ(written({{key, 1}, {Value::Tuple{{1, 2}}, 3}}), "? " + key + "\n: 1\n\"[1, 2]\": 3\n");
}

}  // namespace
}  // namespace fulmen::testing
