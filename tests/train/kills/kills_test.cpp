// This program stands before the C library's calls that change files, and so can die at each of them in turn.
#include <atomic>
#include <csignal>
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/checkpoint/weights.h>

#include "support/support.h"

namespace {

/// Below 1, no call is fatal.
std::atomic<int> calls_to_live = 0;

bool is_fatal_call() {
  if (calls_to_live <= 0) return false;
  return --calls_to_live == 0;
}

template <class Function>
Function* next_definition(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

// NOLINTBEGIN(*-inconsistent-declaration-parameter-name): those of the C library are reserved.
extern "C" {

ssize_t write(int file, const void* bytes, size_t count) {
  static auto* const real = next_definition<decltype(write)>("write");
  if (!is_fatal_call()) return real(file, bytes, count);
  real(file, bytes, count / 2);
  return kill(getpid(), SIGKILL);
}

int rename(const char* from, const char* to) noexcept {
  return is_fatal_call() ? kill(getpid(), SIGKILL) : next_definition<decltype(rename)>("rename")(from, to);
}

int remove(const char* path) noexcept {
  return is_fatal_call() ? kill(getpid(), SIGKILL) : next_definition<decltype(remove)>("remove")(path);
}

int unlink(const char* path) noexcept {
  return is_fatal_call() ? kill(getpid(), SIGKILL) : next_definition<decltype(unlink)>("unlink")(path);
}
}
// NOLINTEND(*-inconsistent-declaration-parameter-name)

namespace fulmen::testing {
namespace {

using Kills = Sandbox;

/// Trains three epochs in `folder`, in a process that dies at that call, if it is not 0. Returns whether it
/// got to the end. It leaves a mark for each step from which it began an epoch.
bool fit_in(const fs::path& folder, const ModelCheckpointOptions& saving, bool has_copy, int fatal_call) {
  fs::create_directories(folder / "marks");
  const pid_t child = fork();
  if (child == 0) {
    const std::string error = error_of([&] {
      fs::current_path(folder);
      Adder model;
      model.score = [&](Context&) { return std::abs(model.value() - 7); };
      Trainer trainer(logged({.logger = false,
                              .max_epochs = 3,
                              .remote_dir = has_copy ? "file://" + fs::absolute("remote").string() : "",
                              .run_name = "run"}));
      trainer.add<ModelCheckpoint>(saving);
      trainer.add<LambdaCallback>({.on_train_epoch_start = [](Context& ctx) {
        fs::create_directory(detail::concat("marks/", ctx.global_step()));
      }});
      calls_to_live = fatal_call;
      trainer.fit(model, ones(), ones(), {.ckpt_path = "last"});
      _exit(model.value() == 12 ? 0 : 1);
    });
    std::fprintf(stderr, "%s\n", error.c_str());
    _exit(2);
  }
  int status = 0;
  waitpid(child, &status, 0);
  EXPECT_TRUE(status == 0 || (fatal_call > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL))
      << status;
  return status == 0;
}

/// The weight in each checkpoint under `folder`. It throws if one is not whole.
std::map<std::string, double> weights_under(const fs::path& folder) {
  std::map<std::string, double> weights;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.path().extension() == ".ckpt")
      weights[entry.path().lexically_relative(folder)] = read_state_dict(entry.path())["w"].item<double>();
  }
  return weights;
}

void kill_at_each_call(const ModelCheckpointOptions& saving, bool has_copy) {
  ASSERT_TRUE(fit_in("whole", saving, has_copy, 0));
  const auto wanted = weights_under("whole");
  int call = 1;
  for (; !fit_in("cut", saving, has_copy, call); ++call, fs::remove_all("cut")) {
    SCOPED_TRACE(detail::concat("after a kill at call ", call));
    double newest = 0;
    for (const auto& [name, weight] : weights_under("cut")) newest = std::max(newest, weight);
    for (const std::string& mark : files_in("cut/marks")) EXPECT_GE(newest, std::stod(mark));
    if (fs::exists("cut/remote")) {
      fs::remove_all("new");
      fs::create_directory("new");
      fs::copy("cut/remote", "new/remote", fs::copy_options::recursive);
      EXPECT_TRUE(fit_in("new", saving, has_copy, 0)) << "on an empty disk";
    }
    fs::remove_all("cut/marks");
    EXPECT_TRUE(fit_in("cut", saving, has_copy, 0));
    for (const std::string& mark : files_in("cut/marks"))
      EXPECT_GE(std::stod(mark), newest) << "it has trained that again";
    EXPECT_EQ(weights_under("cut"), wanted);
  }
  EXPECT_GT(call, 3 * 5) << "each save writes and renames a file, lists it, deletes one and says so";
  std::printf("%d kills\n", call - 1);
}

TEST_F(Kills, AtEachWriteAndDeleteLeaveAWholeCheckpoint) {
  kill_at_each_call({.background = false}, /*has_copy=*/false);
}

TEST_F(Kills, SoDoThoseInARankedSaveToAnotherFolder) {
  kill_at_each_call({.background = false,
                     .dirpath = "saved",
                     .filename = "best",
                     .monitor = minimize("score"),
                     .save_last = true},
                    /*has_copy=*/false);
}

TEST_F(Kills, SoDoThoseInAnUpload) {
  kill_at_each_call({.background = false, .dirpath = "saved", .monitor = minimize("score")},
                    /*has_copy=*/true);
}

}  // namespace
}  // namespace fulmen::testing
