#include "frontends/solver/solver_config.h"

#include "base/core/files.h"
#include "base/core/messages.h"
#include "frontends/config/config.h"

namespace fulmen::detail {
namespace {

Communicator communicator_of(const fulmen_communicator& given) {
  if (given.size < 1) {
    throw Error("the communicator has no ranks; call MPI_Init first, and do not pass MPI_COMM_NULL");
  }
  if (given.all_gather == nullptr) throw Error("the communicator's all_gather is null");
  const auto all_gather = [given](const void* own, void* all, std::size_t bytes) {
    const int status = given.all_gather(given.context, own, all, bytes);
    if (status != 0) throw JobError("the communicator's all_gather has failed with the code ", status);
  };
  return {.all_gather = all_gather, .rank = given.rank, .world_size = given.size};
}

/// A file may be missing on one machine only, and the others must not wait for that rank.
void fail_together(const Communicator& ranks, const std::exception_ptr& failure) {
  const char failed = failure ? 1 : 0;
  std::vector<char> all(static_cast<std::size_t>(ranks.world_size));
  ranks.all_gather(&failed, all.data(), 1);
  if (const auto first = std::ranges::find(all, 1); !failure && first != all.end()) {
    throw JobError("rank ", first - all.begin(), " cannot use its config; its own error says why");
  }
}

/// Processes that a launcher has started do not wait for each other, unless they have given a communicator.
void predict_with_file(Config& config, const char* file) {
  config.set(Value::Dict{{"model.file", file}, {"predict_only", "true"}});
  if (config.trainer.communicator) return;
  const auto all_gather = [](const void* own, void* all, std::size_t bytes) { std::memcpy(all, own, bytes); };
  config.trainer.communicator = {.all_gather = all_gather, .rank = 0, .world_size = 1};
}

void read_solver_config(Config& config, const char* file) {
  if (file == nullptr) throw Error("the config's path is null");
  if (extension_of(file) == ".pt2") {
    predict_with_file(config, file);
    return;
  }
  try {
    config.read(file);
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("\"data\" is not known") == std::string_view::npos) throw;
    throw Error("the config ", std::quoted(file),
                " has a data section, but the solver gives the data; leave that section out");
  }
  config.values();
}

/// A program that only predicts loads the weights as an evaluation does, and writes nothing.
void only_predict(Config& config, const SolverModel& model) {
  if (config.run.ckpt_path.empty() && !config.trainer.run_name.empty()) {
    throw Error(
        "predict_only has a run_name, and so needs a ckpt_path: last or best; for the weights in the model's "
        "file, leave run_name out");
  }
  if (config.run.ckpt_path.empty() && !model.has_own_weights())
    throw Error("predict_only needs a ckpt_path, or a model.file that has its weights");
  config.keep_from_writing();
}

/// A solver has no epochs, at whose end the default callback would save. With early stopping, the best
/// weights are kept too.
void save_at_the_end(Config& config) {
  const auto saves = [](const Component& callback) { return callback.key.starts_with("ModelCheckpoint"); };
  if (!config.trainer.enable_checkpointing || std::ranges::any_of(config.callbacks, saves)) return;
  const bool stops_early = std::ranges::any_of(
      config.callbacks, [](const Component& callback) { return callback.key.starts_with("EarlyStopping"); });
  config.set(Value::Dict{{"callbacks.ModelCheckpoint",
                          Value::Dict{{"save_last", "true"}, {"save_top_k", stops_early ? "1" : "0"}}}});
}

void build_together(SolverModel& model, Trainer& trainer) {
  std::exception_ptr failure;
  try {
    model.build();
  } catch (...) {
    failure = std::current_exception();
  }
  const std::vector<std::string> errors = trainer.all_gather(failure ? describe(failure) : "");
  if (failure) std::rethrow_exception(failure);
  if (const auto first = std::ranges::find_if_not(errors, &std::string::empty); first != errors.end()) {
    throw JobError("rank ", first - errors.begin(), " cannot build its model: ", *first);
  }
}

}  // namespace

SolverSetup set_up_solver(SolverModel& model, const char* config_file,
                          const fulmen_communicator* communicator, OwnGenerators& generators) {
  ReplaySection replay;
  std::vector<Binding> sections = model.sections();
  bool predict_only = false;
  sections.insert(sections.end(), {bind_option("predict_only", predict_only), bind_option("replay", replay)});
  Config config(sections);
  config.trainer.handle_signals = config.trainer.manage_threads = false;
  if (communicator != nullptr) config.trainer.communicator = communicator_of(*communicator);

  std::exception_ptr failure;
  try {
    read_solver_config(config, config_file);
    OptionCheck("replay").at_least(1, "batch_size", replay.batch_size);
    OptionCheck("replay").at_least(0, "capacity", replay.capacity);
    predict_only ? only_predict(config, model) : save_at_the_end(config);
    config.leave_run_of_file();
  } catch (const Error&) {
    failure = std::current_exception();
  }
  if (config.trainer.communicator) fail_together(*config.trainer.communicator, failure);
  if (failure) std::rethrow_exception(failure);

  Trainer trainer = config.make_trainer();
  generators.seed(config.settle_seed(trainer, {"model"}, /*draws_data_for=*/std::nullopt),
                  *trainer.options().accelerator.resolve());
  build_together(model, trainer);
  if (predict_only && !config.run.ckpt_path.empty())
    model.load_weights(trainer, std::exchange(config.run, {}));

  SolverSetup setup{
      .trainer = std::move(trainer), .run = config.run, .replay = {}, .predict_only = predict_only};
  if ((replay.batch_size || replay.capacity) && replay.capacity != 0) {
    setup.replay = {.batch_size = replay.batch_size.value_or(32),
                    .capacity = replay.capacity.value_or(10'000)};
  }
  return setup;
}

}  // namespace fulmen::detail
