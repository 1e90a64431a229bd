#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include <fulmen/exported/exported_module.h>

#include "compute/exported/modes.h"
#include "compute/exported/program.h"

namespace fulmen::detail {

/// Runs a program for the modes, the device and the type that its module has at each call.
class ProgramRunner {
 public:
  using FindModule = std::function<const torch::nn::Module&(const std::string&)>;

  /// The program's tensors must be those of the module, and `leader` its `leading_tensor`. `find_module`
  /// gives the module whose mode applies to the calls of a submodule.
  ProgramRunner(ExportedProgram program, std::string file, at::Tensor leader, const FindModule& find_module,
                std::set<std::string> recomputed = {});

  const FileModes& modes() const { return modes_; }
  std::vector<ExportedModule::Input> inputs() const;
  std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs);

 private:
  /// The graph for one such state.
  struct Variant {
    Target target;
    std::vector<bool> training;
    Graph graph;
  };

  std::vector<at::ScalarType> input_types(const Target& target) const;
  std::shared_ptr<const Variant> variant_for(const Target& target);

  ExportedProgram program_;
  std::string file_;
  /// For each input of the graph, its name if it is a parameter or a buffer.
  std::vector<std::string> state_names_;
  FileModes modes_{"export it once more after model.eval(), and give that as the evaluation_file"};
  /// The modules on whose modes the graph depends.
  std::map<std::string, const torch::nn::Module*> mode_owners_;
  at::Tensor leader_;
  /// The submodules whose activations are not kept.
  std::set<std::string> recomputed_;

  std::mutex mutex_;
  std::vector<std::shared_ptr<const Variant>> variants_;
  /// Where the tensors are that the module does not own.
  Target constants_;
};

}  // namespace fulmen::detail
