#pragma once

#include "base/core/buffer_rules.h"
#include "compute/exported/program_runner.h"
#include "compute/exported/recurrent_weights.h"

namespace fulmen::detail {

/// The model of a .pt2 file. Its submodules hold names, tensors and modes, and compute nothing.
class ProgramModule final : public ExportedModule, public BufferRules {
 public:
  /// Unlike `load_exported`, it leaves the `pitfalls` to its caller.
  ProgramModule(const std::filesystem::path& path, const ExportedOptions& options, bool counts_losses);

  std::vector<at::Tensor> run(const std::vector<at::Tensor>& given) override {
    return results(given).outputs;
  }
  ProgramRunner::Results results(const std::vector<at::Tensor>& given) { return runner().run(given); }
  /// That of the modes which the modules are in. Throws if the file cannot give those.
  ProgramRunner& runner();
  /// That of a model which evaluates as a whole.
  const ProgramRunner& evaluation_runner() const { return evaluation_ ? *evaluation_ : *runner_; }
  std::vector<Input> inputs() const override { return runner_->inputs(/*exact=*/false); }
  std::vector<Input> exact_inputs() const { return runner_->inputs(/*exact=*/true); }

  using ExportedModule::to;
  void to(torch::Device device, bool non_blocking = false) override;

  std::string graph_summary() const override { return graph_summary_; }
  Value description() const override { return description_; }
  const std::vector<double>& dropouts() const { return dropouts_; }
  const Pitfalls& pitfalls() const { return pitfalls_; }

  /// `ExportedOptions::derive_evaluation`.
  bool derives_evaluation;

 private:
  void add_training(ExportedProgram program, const ExportedOptions& options, bool counts_losses);
  void add_evaluation(ExportedProgram program, const std::filesystem::path& path, bool counts_losses);
  /// Makes a buffer of each tensor that the program changes and Python does not save, so that checkpoints do.
  void register_local_state(const ExportedProgram& program);
  /// Throws if the graph of training cannot be trusted to give the modes that the modules are in.
  void expect_derivable() const;

  std::pair<Module&, std::string> owner_and_name(const std::string& path);
  /// Makes it, and its parents, if need be.
  Module& submodule(const std::string& path);
  const Module& known_module(const std::string& path) const;

  std::string file_;
  std::string graph_summary_;
  Value description_;
  std::vector<double> dropouts_;
  /// Whether `fulmen_export` wrote the file.
  bool is_checked_ = false;
  Pitfalls pitfalls_;
  std::vector<RecurrentWeights> recurrent_weights_;
  /// The types of device for which the export may have lost an autocast region.
  std::set<std::string> lost_autocast_;
  std::map<std::string, std::string> classes_;
  std::map<std::string, std::string> foreign_classes_;
  std::map<std::string, Module*> submodules_;
  std::map<std::string, at::Tensor> state_;
  /// It stands for every submodule of the graph of evaluation, as in training mode a graph is left as it is.
  Module always_training_;
  std::unique_ptr<ProgramRunner> runner_;
  std::unique_ptr<ProgramRunner> evaluation_;
};

}  // namespace fulmen::detail
