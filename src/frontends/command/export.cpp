#include "frontends/command/export.h"

#include <iostream>

#include "base/core/files.h"
#include "base/core/text.h"
#include "compute/capture/archive_writer.h"
#include "frontends/cli/arguments.h"
#include "frontends/command/preprocessing.h"
#include "frontends/recipe/data/description.h"
#include "frontends/recipe/data/file_data.h"
#include "frontends/solver/solver_config.h"

namespace fulmen::detail {
namespace {

constexpr std::string_view export_usage =
    "Usage: fulmen export --config runs/NAME/config.yaml --output=FILE [--ckpt_path=FILE] [--only_trained]\n"
    "Writes the run's best weights, as they were validated.\n"
    "  FILE.pt2          the model with its preprocessing, for torch.export.load and for Fulmen\n"
    "  FILE.safetensors  the weights alone, or with --only_trained those that the fit has changed\n";

struct ExportRequest {
  FileModel::Options model;
  DataOptions data;
  OptimizerConfig optimization;
  std::filesystem::path output;
  bool only_trained = false;
  /// A solver's config has these two.
  bool predict_only = false;
  ReplaySection replay;

  std::vector<Binding> sections() {
    return {bind_option("model", model),
            bind_option("data", data),
            optimization.bind_optimizer(),
            optimization.bind_scheduler(),
            bind_option("output", output),
            bind_option("only_trained", only_trained),
            bind_option("predict_only", predict_only),
            bind_option("replay", replay)};
  }

  bool wants_program() const { return extension_of(output) == ".pt2"; }

  void check() const {
    if (!wants_program() && extension_of(output) != ".safetensors")
      throw Error("export needs an --output that ends in .pt2 or .safetensors, and not ", output);
    if (only_trained && wants_program()) throw Error("a .pt2 file needs all weights; leave only_trained out");
    for (const std::filesystem::path& input : {model.file, model.evaluation_file, model.weights}) {
      if (std::error_code missing; std::filesystem::equivalent(output, input, missing))
        throw Error("the export would overwrite ", input, ", which the run needs; choose another --output");
    }
    if (std::filesystem::exists(output) && !is_written_by_fulmen(output))
      throw Error("the export would overwrite ", output, "; remove that file, or choose another --output");
  }
};

/// Any machine can export a run, whatever trained it.
void use_one_process(Config& config) {
  config.keep_from_writing();
  TrainerOptions& options = config.trainer;
  options.accelerator = "cpu";
  options.devices = 1;
  options.num_nodes = 1;
  options.shard = Shard::none;
  options.strategy = Strategy::ddp;
  options.channels_last = options.compile = options.sync_batchnorm = false;
  if (options.precision != Precision::fp64) options.precision = Precision::fp32;
  if (config.run.ckpt_path.empty()) config.run.ckpt_path = "best";
}

/// The weights that the fit began with.
StateDict starting_weights(const FileModel& model) {
  StateDict start;
  for (const auto& item : state_dict(model)) start.insert(item.key(), item->detach().clone());
  if (model.options().weights.empty()) return start;
  for (const auto& item : read_state_dict(model.options().weights)) {
    if (at::Tensor* own = start.find(item.key())) *own = *item;
  }
  return start;
}

void write_weights(const FileModel& model, const std::optional<StateDict>& start,
                   const std::filesystem::path& output) {
  const auto is_trained = [&](const std::string& name, const at::Tensor& weight) {
    const at::Tensor* before = start ? start->find(name) : nullptr;
    if (before == nullptr || weight.requires_grad()) return true;
    // Under bf16_true, a frozen weight has only been rounded.
    const auto is = [&](const at::Tensor& other) { return weight.equal(other.to(weight.scalar_type())); };
    return !is(*before) && !is(before->to(at::kBFloat16));
  };
  save_weights(model, output, {.filter = is_trained});
  rank_zero_info(concat("the weights are in ", output));
}

void write_program(FileModel& model, const DataSchema& data, const std::filesystem::path& output) {
  Archive archive = model.evaluation_program(
      data.format == DataFormat::arrays ? std::max<std::size_t>(data.columns.size(), 1) : 1);
  const bool preprocesses = add_preprocessing(archive.main, data, model.scales());
  archive.description = description_of(data);
  archive.description["preprocesses"] = preprocesses || model.file_preprocesses();
  if (model.options().loss != Loss::output) archive.description["loss"] = show(model.options().loss);

  const ExportedProgram program = program_of(archive, {});
  write_archive(archive, output);
  const Value inputs = describe_program(program).at("inputs");
  std::vector<std::string> taken;
  for (const auto& [name, form] : inputs.as_dict())
    taken.push_back(concat(name.as_string(), ": ", form.as_string()));
  rank_zero_info(concat("the model is in ", output, ", and takes ", join(taken)));
}

}  // namespace

int export_run(int argc, const char* const* argv) {
  int status = 2;
  try {
    ExportRequest request;
    Config config(request.sections());
    Arguments arguments = parse_arguments(argc, argv, "", "");
    if (arguments.help || argc == 1 || !arguments.command.empty()) {
      (arguments.help ? std::cout : std::cerr) << export_usage;
      return arguments.help ? 0 : status;
    }
    arguments.command = "export";
    apply_arguments(config, arguments);
    request.check();
    use_one_process(config);
    Trainer trainer = config.make_trainer();

    status = 1;
    FileModel model(request.model, request.optimization, FileModel::Use::evaluation);
    const auto start = request.only_trained ? std::optional(starting_weights(model)) : std::nullopt;
    FileData data(request.data, model, FileData::Use::schema);
    trainer.predict(model, data, config.run);
    request.wants_program() ? write_program(model, data.schema(), request.output)
                            : write_weights(model, start, request.output);
    return 0;
  } catch (...) {
    report_once(std::current_exception());
    return status;
  }
}

}  // namespace fulmen::detail
