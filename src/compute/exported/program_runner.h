#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>

#include <fulmen/exported/exported_module.h>

#include "compute/exported/loss_terms.h"
#include "compute/exported/modes.h"
#include "compute/exported/pitfalls.h"

namespace fulmen::detail {

/// Runs a program for the modes, the device and the type that its module has at each call.
class ProgramRunner {
 public:
  using FindModule = std::function<const torch::nn::Module&(const std::string&)>;

  struct Options {
    /// Whether `run` gives the terms of its outputs.
    bool counts_losses = false;
    /// The submodules whose activations are not kept.
    std::set<std::string> recomputed = {};
  };

  struct Results {
    std::vector<at::Tensor> outputs;
    /// `ExportedProgram::output_keys`.
    std::span<const std::string> keys = {};
    std::vector<LossTerm> terms = {};
  };

  /// Runs the program without gradients, on inputs of the types and shapes that it was made for.
  using Inference = std::function<Results(const std::vector<at::Tensor>&)>;

  /// The program's tensors must be those of the module, and `leader` its `leading_tensor`. `find_module`
  /// gives the module whose mode applies to the calls of a submodule.
  ProgramRunner(ExportedProgram program, std::string file, at::Tensor leader, const FindModule& find_module,
                Options options);

  const FileModes& modes() const { return modes_; }
  /// With `exact`, no input has a narrower type than in the export. `run` takes either.
  std::vector<ExportedModule::Input> inputs(bool exact) const;
  Results run(const std::vector<at::Tensor>& inputs);
  /// For one thread, until the module changes. It shares no count of references with another thread's, as
  /// those would make the threads wait for each other. It is empty if the program draws random numbers or has
  /// state.
  Inference inference_for(const std::vector<at::Tensor>& inputs);

  const InputCheck& input_check() const { return program_.check; }
  /// For each of the model's outputs, whether it depends on the value of an input after the first `count`.
  std::vector<bool> outputs_needing_more_than(std::size_t count) const;
  /// For each, whether it has no dimensions.
  std::vector<bool> scalar_outputs() const;

 private:
  /// The graph for one such state.
  struct Variant {
    Target target;
    std::vector<bool> training;
    bool rearranges_images;
    Graph graph;
    /// Whether a run changes nothing outside it.
    bool is_pure;
  };

  /// `target`, but in no narrower type than the export's.
  Target exactly(const Target& target) const;
  std::vector<at::ScalarType> input_types(const Target& target) const;
  /// Whether Fulmen's convolutions are in force, and would miss the weights' layout.
  bool should_rearrange_images(const Target& target) const;
  std::shared_ptr<const Variant> variant_for(const Target& target);
  /// Throws if the program does not take them.
  std::shared_ptr<const Variant> variant_for(const std::vector<at::Tensor>& inputs);
  /// Of one flag for each output of the graph, those of the model's own.
  std::vector<bool> of_own_outputs(const std::vector<bool>& flags) const;

  ExportedProgram program_;
  std::string file_;
  std::vector<std::string> state_names_;
  FileModes modes_{concat("export it with ", checked_export)};
  /// The modules on whose modes the graph depends.
  std::map<std::string, const torch::nn::Module*> mode_owners_;
  at::Tensor leader_;
  std::set<std::string> recomputed_;
  std::vector<LossTerm> terms_;

  std::mutex mutex_;
  std::vector<std::shared_ptr<const Variant>> variants_;
  /// Where the tensors are that the module does not own.
  Target constants_;
};

}  // namespace fulmen::detail
