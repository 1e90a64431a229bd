#include <random>

#include <nlohmann/json.hpp>

#include <fulmen/checkpoint/weights.h>
#include <fulmen/data/arrays.h>
#include <fulmen/exported/exported_module.h>

#include "base/formats/zip.h"
#include "support/support.h"

namespace fulmen::testing {
namespace {

using Exported = Sandbox;
using Json = nlohmann::json;

std::shared_ptr<ExportedModule> load_fixture(const std::string& name) {
  return load_exported(data_file("exported/" + name + ".pt2"), {.derive_evaluation = true});
}

StateDict results_of(const std::string& name) {
  return read_npz(data_file("exported/" + name + ".npz"));
}

/// Writes a copy of a fixture in which `edit` has changed one JSON record.
fs::path edited(const std::function<void(Json&)>& edit, const std::string& record = "models/model.json",
                const std::string& fixture = "block") {
  const detail::InputFile original(data_file("exported/" + fixture + ".pt2"));
  detail::ZipReader reader(original);
  std::string bytes;
  detail::ZipWriter writer([&](std::string_view more) { bytes += more; });
  for (const std::string& name : reader.names()) {
    std::string contents(detail::bytes_of(reader.read(name)));
    if (name == record) {
      Json json = Json::parse(contents);
      edit(json);
      contents = json.dump();
    }
    writer.add("net/" + name, {contents});
  }
  writer.finish();
  write_text("net.pt2", bytes);
  return "net.pt2";
}

Json& nodes_in(Json& program) {
  return program["graph_module"]["graph"]["nodes"];
}

TEST_F(Exported, BothModesGivePyTorchsOutputsAndGradients) {
  for (const std::string name : {"block", "kinds", "recurrent"}) {
    const auto net = load_fixture(name);
    const StateDict expected = results_of(name);
    std::vector<at::Tensor> inputs = {expected["x"]};
    if (name == "kinds") inputs.push_back(expected["ids"]);
    torch::manual_seed(1);
    const at::Tensor trained = net->run(inputs).front();
    trained.sin().sum().backward();
    EXPECT_TRUE(trained.allclose(expected["train"], 1e-5, 1e-6)) << name;
    EXPECT_TRUE(net->parameters().front().grad().allclose(expected["gradient"], 1e-4, 1e-5)) << name;
    net->eval();
    EXPECT_TRUE(net->run(inputs).front().allclose(expected["eval"], 1e-5, 1e-6)) << name;
  }
  EXPECT_EQ(said("pt2"), 0);
}

TEST_F(Exported, ABufferThatIsNotSavedFollowsTheModuleInBothGraphs) {
  const fs::path file = data_file("exported/kinds.pt2");
  const auto net = load_exported(file, {.evaluation_file = file});
  const StateDict expected = results_of("kinds");
  net->to(at::kDouble);
  net->train();
  net->run({expected["x"].to(at::kDouble), expected["ids"]});
  net->to(at::kFloat);
  net->eval();
  const std::vector<at::Tensor> outputs = net->run({expected["x"], expected["ids"]});
  EXPECT_EQ(outputs.at(1).scalar_type(), at::kFloat);
  EXPECT_TRUE(outputs.at(0).allclose(expected["eval"], 1e-5, 1e-6));
}

TEST_F(Exported, ItHasPythonsNamesTiesAndOutputs) {
  const auto net = load_fixture("kinds");
  const StateDict state = state_dict(*net);
  EXPECT_EQ(state.keys(), (std::vector<std::string>{"table.weight", "head.weight", "head.bias"}));
  EXPECT_TRUE(state["table.weight"].is_same(state["head.weight"]));
  EXPECT_TRUE(state["head.weight"].requires_grad());
  EXPECT_FALSE(state["head.bias"].requires_grad());
  EXPECT_EQ(net->named_children()["head"]->name(), "Linear");

  const auto outputs = net->run({torch::ones({1, 4}), torch::ones({1, 10}, at::kLong)});
  ASSERT_EQ(outputs.size(), 4);
  EXPECT_FALSE(outputs[1].requires_grad());
  EXPECT_FALSE(outputs[2].defined());
  EXPECT_EQ(outputs[3].item<int>(), 5);
}

TEST_F(Exported, EachSubmoduleHasAModeOfItsOwn) {
  const auto net = load_fixture("block");
  const at::Tensor x = torch::randn({50, 4});
  const at::Tensor count = net->named_buffers()["norm.num_batches_tracked"];
  net->named_children()["norm"]->eval();
  EXPECT_TRUE(net->forward(x).eq(0).any().item<bool>());
  EXPECT_EQ(count.item<int>(), 0);
  net->train();
  net->named_children()["drop"]->eval();
  EXPECT_FALSE(net->forward(x).eq(0).any().item<bool>());
  EXPECT_EQ(count.item<int>(), 1);
}

TEST_F(Exported, EvaluationIsDerivedForClassesOfTheUsersOwnOnlyIfAskedFor) {
  const auto net = load_exported(data_file("exported/block.pt2"));
  const at::Tensor x = torch::randn({50, 4});
  net->named_children()["drop"]->eval();
  EXPECT_FALSE(net->forward(x).eq(0).any().item<bool>());
  net->eval();
  EXPECT_ERROR(
      "cannot know what the class Block would be in evaluation; export both modes with fulmen_export.export(",
      net->forward(x));
  EXPECT_ERROR("set derive_evaluation", net->forward(x));
}

TEST_F(Exported, AMaskOfTheLowestFloatWorksUnderAutocast) {
  const auto net = load_fixture("kinds");
  const StateDict expected = results_of("kinds");
  Adder model;
  model.register_module("net", net);
  model.step = [&](const at::Tensor& x, Context&) {
    EXPECT_TRUE(net->run({expected["x"], expected["ids"]})
                    .front()
                    .to(at::kFloat)
                    .allclose(expected["train"], 0, 0.02));
    return model.loss(x);
  };
  EXPECT_EQ(
      Trainer(quiet({.max_steps = 1, .precision = Precision::bf16_mixed})).fit(model, ones()).global_step, 1);
}

TEST_F(Exported, TypesAndDevicesFollowTheModule) {
  const auto net = load_fixture("kinds");
  const StateDict expected = results_of("kinds");
  for (const at::ScalarType type : {at::kDouble, at::kFloat, at::kHalf, at::kBFloat16}) {
    net->to(type);
    EXPECT_EQ(net->inputs().front().type, type);
    const at::Tensor output = net->run({expected["x"].to(type), expected["ids"]}).front();
    EXPECT_EQ(output.scalar_type(), type);
    EXPECT_TRUE(output.to(at::kFloat).allclose(expected["eval"], 0, 0.02)) << type;
  }
  const auto block = load_fixture("block");
  block->to(at::kDouble);
  EXPECT_EQ(block->named_buffers()["norm.num_batches_tracked"].scalar_type(), at::kLong);
}

TEST_F(Exported, AWrongInputIsNamedWithItsRemedy) {
  const auto net = load_fixture("kinds");
  const at::Tensor x = torch::ones({3, 4});
  const auto ids = [](std::int64_t rows, std::int64_t length) {
    return torch::ones({rows, length}, at::kLong);
  };
  EXPECT_ERROR("it takes (x, ids), and the number of inputs given is 1", net->forward(x));
  EXPECT_ERROR("the input \"x\" is float64[3, 4], and must be float32",
               net->run({x.to(at::kDouble), ids(3, 4)}));
  EXPECT_ERROR("\"x\" is float32[4], and must have the shape [?, 4]", net->run({x[0], ids(3, 4)}));
  EXPECT_ERROR("dimension 1 must be 4; to let that size vary, export with dynamic_shapes={\"x\": {1: ",
               net->run({x.slice(1, 1), ids(3, 4)}));
  EXPECT_ERROR("\"ids\" is int64[2, 4], and its dimension 0 must be 3, to fit", net->run({x, ids(2, 4)}));
  EXPECT_ERROR("must be a multiple of 2", net->run({x, ids(3, 5)}));
  EXPECT_ERROR("must be at most 16", net->run({x, ids(3, 18)}));
  EXPECT_ERROR("\"ids\" is an undefined tensor", net->run({x, {}}));
  EXPECT_ERROR("in aten::embedding of the exported module table", net->run({x, 9 * ids(3, 4)}));
}

TEST_F(Exported, GuardsAreCheckedAsPythonWouldComputeThem) {
  const std::vector<std::pair<std::string, std::function<bool(int)>>> guards = {
      {"(N % 3) == 0", [](int n) { return n % 3 == 0; }},
      {"1 + (N // 2) <= 2*N - 6", [](int n) { return 1 + (n / 2) <= (2 * n) - 6; }},
      {"(-N) // 4 == -2 or not N > 2", [](int n) { return (n > 4 && n < 9) || n <= 2; }},
      {"max(1, math.ceil(N / 4)) != 2 and N**2 < 100", [](int n) { return (n < 5 || n > 8) && n < 10; }}};
  for (const auto& [formula, holds] : guards) {
    std::string text;
    for (const char c : formula) text += c == 'N' ? "L['x'].size()[0]" : std::string(1, c);
    const auto net = load_exported(edited([&](Json& program) { program["guards_code"] = {text}; }));
    for (int rows = 1; rows < 12; ++rows) {
      const auto run = [&] { net->forward(torch::ones({rows, 4})); };
      holds(rows) ? run() : [&] { EXPECT_ERROR("the export holds only where " + text, run()); }();
    }
  }
  load_exported(edited([](Json& program) { program["guards_code"] = {"open('file')"}; }));
  EXPECT_EQ(said("conditions that Fulmen cannot check: open('file')"), 1);
}

TEST_F(Exported, LoadingListsEveryOperatorThatCannotRun) {
  const fs::path file = edited([](Json& program) {
    Json& nodes = nodes_in(program);
    nodes[0]["target"] = "torch.ops.mine.first.default";
    nodes[1]["target"] = "os.system";
    nodes[2]["target"] = "torch.ops.aten.from_file.default";
    nodes[3]["target"] = "torch.ops.c10d.barrier.default";
  });
  EXPECT_ERROR("missing here: mine.first.default, os.system", load_exported(file));
  EXPECT_ERROR("beyond their tensors: aten.from_file.default, c10d.barrier.default", load_exported(file));
}

TEST_F(Exported, ACustomOperatorRunsOnlyIfItsNamespaceIsNamed) {
  torch::Library library(torch::Library::DEF, "custom", std::nullopt, __FILE__, __LINE__);
  library.def("squash(Tensor self) -> Tensor", [](const at::Tensor& self) { return self.tanh(); });
  const fs::path file = edited([](Json& program) {
    for (Json& node : nodes_in(program)) {
      if (node["target"] == "torch.ops.aten.tanh.default") node["target"] = "torch.ops.custom.squash.default";
    }
  });
  EXPECT_ERROR("custom.squash.default", load_exported(file));
  torch::manual_seed(1);
  const at::Tensor output =
      load_exported(file, {.operator_namespaces = {"custom"}})->forward(results_of("block")["x"]);
  EXPECT_TRUE(output.allclose(results_of("block")["train"], 1e-5, 1e-6));
}

TEST_F(Exported, OtherFilesAreRefusedByTheirCause) {
  const std::string weights = "data/weights/model_weights_config.json";
  const auto change_weight = [&](const char* place, const Json& value) {
    return edited([&](Json& list) { list["config"]["linear.weight"][Json::json_pointer(place)] = value; },
                  weights);
  };
  EXPECT_ERROR("schema 9.20, and this Fulmen reads those of version 8",
               load_exported(edited([](Json& program) { program["schema_version"]["major"] = 9; })));
  EXPECT_ERROR("\"linear.weight\" is a pickled Python object",
               load_exported(change_weight("/use_pickle", true)));
  EXPECT_ERROR("lacks the record", load_exported(change_weight("/path_name", "../../../net.pt2")));
  EXPECT_ERROR("lies outside its storage", load_exported(change_weight("/tensor_meta/strides/0/as_int", 99)));
  EXPECT_ERROR("it holds no graph", load_exported(data_file("reference/state-dict.pt")));
  EXPECT_ERROR("use load_exported", load_torchscript(data_file("exported/block.pt2")));
  EXPECT_ERROR(
      "\"table.weight\" (float32[5, 4]) is not in",
      load_exported(data_file("exported/block.pt2"), {.evaluation_file = data_file("exported/kinds.pt2")}));
  write_text("cut.pt2", read_text(data_file("exported/block.pt2")).substr(0, 3000));
  EXPECT_ERROR("cannot read \"cut.pt2\": it is cut short", load_exported("cut.pt2"));
}

TEST_F(Exported, ANewerMinorSchemaIsReadAsFarAsItIsUnderstood) {
  const auto newer = [](const char* place, const Json& value) {
    return load_exported(edited([&](Json& program) {
      program["schema_version"]["minor"] = 99;
      program[Json::json_pointer(place)] = value;
    }));
  };
  for (const auto& net :
       {newer("/written_on", "Tuesday"), newer("/graph_module/graph/nodes/1/stream", nullptr)}) {
    torch::manual_seed(1);
    EXPECT_TRUE(net->forward(results_of("block")["x"]).allclose(results_of("block")["train"], 1e-5, 1e-6));
  }
  EXPECT_ERROR("a node has the field \"stream\" that this Fulmen does not know; upgrade Fulmen",
               newer("/graph_module/graph/nodes/1/stream", 2));
  EXPECT_ERROR("a tensor has the field \"scale\"", newer("/graph_module/graph/tensor_values/x/scale", 0.5));
  EXPECT_ERROR("an input or an output has the field \"is_tied\"",
               newer("/graph_module/signature/input_specs/0/parameter/is_tied", true));
  EXPECT_ERROR("an argument of the kind \"as_stream\", which this Fulmen cannot read",
               newer("/graph_module/graph/nodes/1/inputs/0/arg", {{"as_stream", 2}}));
  EXPECT_ERROR("an input of the kind \"generator\"",
               newer("/graph_module/signature/input_specs/0", {{"generator", Json::object()}}));
  EXPECT_ERROR("an output of the kind \"event\"",
               newer("/graph_module/signature/output_specs/0", {{"event", Json::object()}}));
}

TEST_F(Exported, AnExportThatMixesDevicesRunsOnOne) {
  int moved = 0;
  const auto mix = [&](Json& program) {
    for (Json& node : nodes_in(program)) {
      for (Json& input : node["inputs"]) {
        if (input["arg"].contains("as_device"))
          input["arg"]["as_device"] = {{"type", "cuda"}, {"index", moved++}};
      }
    }
  };
  const auto net = load_exported(edited(mix, "models/model.json", "kinds"));
  const StateDict expected = results_of("kinds");
  EXPECT_GE(moved, 2);
  EXPECT_TRUE(net->run({expected["x"], expected["ids"]}).front().allclose(expected["train"], 1e-5, 1e-6));
}

TEST_F(Exported, AnAutocastRegionThatTheExportMayHaveLostIsNamed) {
  load_fixture("recurrent")->to(at::kCPU);
  EXPECT_EQ(said("autocast"), 0);
  // The two devices change places, so that the region is for this one.
  const auto swap_devices = [](Json& program) {
    for (Json& meta : program["graph_module"]["graph"]["tensor_values"]) meta["device"]["type"] = "cuda";
    nodes_in(program).back()["inputs"][0]["arg"]["as_string"] = "cpu";
  };
  load_exported(edited(swap_devices, "models/model.json", "recurrent"))->to(at::kCPU);
  EXPECT_EQ(said("a region in which autocast(\"cpu\") is off"), 1);
}

TEST_F(Exported, AnyChangeToTheGraphLoadsOrIsRefused) {
  std::vector<std::string> places;
  edited([&](Json& program) {
    const Json leaves = program.flatten();
    for (const auto& leaf : leaves.items()) places.push_back(leaf.key());
  });
  const std::vector<Json> values = {nullptr, -1,   1LL << 62U,    0.5,           "x",
                                    "",      true, Json::array(), Json::object()};
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  int refused = 0;
  for (int round = 0; round < 400; ++round) {
    Json::json_pointer place(places[random() % places.size()]);
    if (random() % 3 == 0) place = place.parent_pointer();
    try {
      load_exported(edited([&](Json& program) { program[place] = values[random() % values.size()]; }));
    } catch (const Error& error) {
      EXPECT_TRUE(contains(error.what(), "cannot read \"net.pt2\""));
      ++refused;
    }
  }
  EXPECT_GT(refused, 100);
}

TEST_F(Exported, ArraysComeBackAsTheyWereWritten) {
  StateDict arrays;
  for (const at::ScalarType type :
       {at::kBool, at::kByte, at::kShort, at::kHalf, at::kDouble, at::kComplexFloat}) {
    arrays.insert(detail::concat("é/", type), (torch::rand({3, 2}) * 4).to(type).t());
  }
  arrays.insert("scalar", torch::tensor(2.5));
  arrays.insert("empty", torch::zeros({0, 3}));
  write_npz(arrays, "all.npz");
  const StateDict read = read_npz("all.npz");
  ASSERT_EQ(read.keys(), arrays.keys());
  for (const auto& array : arrays) EXPECT_EQ(Value(read[array.key()]), Value(array.value())) << array.key();
  EXPECT_ERROR("use read_npz", read_npy("all.npz"));
}

TEST_F(Exported, ALargeArrayIsMappedAndItsFileNeverChanges) {
  std::string header = "{'descr': '<f4', 'fortran_order': False, 'shape': (2147483648, 8), }";
  header.resize(117, ' ');
  write_text("large.npy", detail::concat("\x93NUMPY\1", '\0', '\x76', '\0', header, '\n'));
  fs::resize_file("large.npy", fs::file_size("large.npy") + (64ULL << 30U));  // It takes no room on the disk.
  const at::Tensor array = read_npy("large.npy");
  EXPECT_EQ(array.sizes(), (at::IntArrayRef{2147483648, 8}));
  array[-1].fill_(3);
  EXPECT_EQ(array[-1].sum().item<int>(), 24);
  EXPECT_EQ(read_npy("large.npy")[-1].sum().item<int>(), 0);
  fs::resize_file("large.npy", 1000);
  EXPECT_ERROR("it is cut short", read_npy("large.npy"));
}

}  // namespace
}  // namespace fulmen::testing
