#include "support/support.h"

#include <cstdlib>
#include <fstream>

#include <ATen/CPUGeneratorImpl.h>

namespace fulmen::testing {

void Sandbox::SetUp() {
  std::string name = fs::temp_directory_path() / "fulmen-test-XXXXXX";
  ASSERT_NE(mkdtemp(name.data()), nullptr);
  folder_ = name;
  fs::create_directory(folder_ / "work");
  fs::current_path(folder_ / "work");
  at::set_num_threads(1);
  seed_everything(0);
  set_message_level(MessageLevel::debug);
  set_message_sink([file = folder_ / "messages"](MessageLevel, std::string_view text) {
    std::ofstream(file, std::ios::app) << text << '\0';
  });
}

void Sandbox::TearDown() {
  set_message_sink({});
  fs::current_path(folder_.parent_path());
  fs::remove_all(folder_);
}

int Sandbox::said(const std::string& part) const {
  int count = 0;
  std::ifstream file(folder_ / "messages");
  for (std::string message; std::getline(file, message, '\0');) count += contains(message, part) ? 1 : 0;
  return count;
}

std::string error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "nothing was thrown";
}

::testing::AssertionResult contains(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << '<' << text << "> lacks <" << part << '>';
}

TrainerOptions logged(TrainerOptions options) {
  options.enable_model_summary = options.enable_progress_bar = false;
  if (options.accelerator.name() == "auto") options.accelerator = "cpu";
  if (options.devices.count() > 1) options.strategy = Strategy::ddp_spawn;
  return options;
}

TrainerOptions quiet(TrainerOptions options) {
  options.enable_checkpointing = options.logger = false;
  return logged(std::move(options));
}

fs::path data_file(const std::string& name) {
  return fs::path(TEST_DATA) / name;
}

std::string read_text(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

void write_text(const fs::path& path, const std::string& text) {
  std::ofstream(path, std::ios::binary) << text;
}

std::set<std::string> files_in(const fs::path& folder) {
  std::set<std::string> names;
  if (!fs::exists(folder)) return names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

Example samples(std::int64_t count) {
  const at::Generator generator = at::detail::createCPUGenerator(count);
  const torch::Tensor x = torch::randn({count, 4}, generator);
  return {x, x.matmul(torch::linspace(-1, 1, 12).view({4, 3})).sin()};
}

Loader<Example> loader_of(std::int64_t count, const LoaderOptions& options) {
  return tensor_loader(samples(count), options);
}

torch::Tensor flat_weights(const torch::nn::Module& module) {
  std::vector<torch::Tensor> parts;
  for (const auto& item : state_dict(module)) {
    parts.push_back(item->detach().cpu().flatten().to(torch::kDouble));
  }
  return torch::cat(parts);
}

double distance(const torch::nn::Module& a, const torch::nn::Module& b) {
  return (flat_weights(a) - flat_weights(b)).abs().max().item<double>();
}

Net::Net() {
  const torch::NoGradGuard no_grad;
  const at::Generator generator = at::detail::createCPUGenerator(1);
  for (const torch::Tensor& parameter : parameters()) parameter.normal_(0, 0.5, generator);
}

torch::Tensor Net::forward(const torch::Tensor& x) {
  const torch::Tensor hidden = torch::dropout(fc1(x).tanh(), dropout, is_training());
  return fc2(between ? between(hidden) : hidden);
}

torch::Tensor Net::training_step(const Batch& batch, Context& ctx) {
  if (in_training) in_training(ctx);
  if (step) return step(batch, ctx);
  torch::Tensor value = loss(batch);
  ctx.log("train_loss", value, {.on_epoch = true, .on_step = true});
  return value;
}

void Net::validation_step(const Batch& batch, Context& ctx) {
  if (in_evaluation) in_evaluation(ctx);
  ctx.log("val_loss", loss(batch));
}

void Net::test_step(const Batch& batch, Context& ctx) {
  if (in_evaluation) in_evaluation(ctx);
  ctx.log("test_loss", loss(batch));
}

void Net::predict_step(const Batch& batch, Context& ctx) {
  ctx.collect("y", forward(batch.data));
}

Optimizers Net::configure_optimizers(Context& ctx) {
  if (optimizers) return optimizers(ctx);
  return torch::optim::SGD(parameters(), torch::optim::SGDOptions(0.05).momentum(0.9));
}

void require(bool holds, const std::string& what) {
  if (!holds) throw Error("untrue: ", what);
}

void require_agreement(Context& ctx, const Value& value) {
  const std::vector<Value> all = ctx.all_gather(value);
  for (const Value& theirs : all) {
    require(theirs == all.front(), detail::concat(theirs, " equals rank 0's ", all.front()));
  }
}

}  // namespace fulmen::testing
