#pragma once

#include <atomic>
#include <functional>
#include <set>
#include <string>

#include "compute/exported/graph.h"

// An export fixes the mode that the model was in. This turns training into evaluation, as Python's modules
// do.
namespace fulmen::detail {

/// The argument by which an operator knows the mode, such as dropout's `train`.
struct ModeArgument {
  std::size_t index;
  /// Empty if its value does not show the mode of the export.
  std::optional<bool> training;
  /// False if both modes give the same, as with a probability of 0.
  bool matters;
  c10::IValue in_evaluation;
};

/// `constant` gives the value of a call's argument, if that is fixed.
std::optional<ModeArgument> find_mode_argument(
    const c10::FunctionSchema& schema,
    const std::function<std::optional<c10::IValue>(std::size_t)>& constant);

/// Which modes a file can give.
class FileModes {
 public:
  /// `remedy` says how to get a file that leaves no doubt about evaluation.
  explicit FileModes(std::string remedy) : remedy_(std::move(remedy)) {}

  void note(const ModeArgument& argument);
  /// Something that is left in evaluation, and that Python's code may leave out there.
  void note_doubt(std::string what) { doubts_.insert(std::move(what)); }
  /// A parameter or a buffer that would change in evaluation too.
  void note_change(const std::string& name);
  const std::set<std::string>& changed_in_evaluation() const { return changed_; }

  /// The file says so itself, whatever its operators show.
  void note_export_of_evaluation() { is_of_evaluation_ = true; }
  bool exported_in_evaluation() const { return is_of_evaluation_ || (evaluates_ && !trains_); }
  /// Throws if the file cannot give that mode, and warns once if it may not.
  void expect(bool training, const std::string& file) const;

 private:
  std::string remedy_;
  bool is_of_evaluation_ = false;
  bool trains_ = false;
  bool evaluates_ = false;
  bool matters_ = false;
  std::set<std::string> doubts_;
  std::set<std::string> changed_;
  mutable std::atomic<bool> warned_ = false;
};

/// The modules whose mode the graph depends on. `state` names each input that is a parameter or a buffer.
std::set<std::string> survey_modes(const Graph& graph, const std::vector<std::string>& state,
                                   FileModes& modes);

/// Whether it neither draws random numbers nor updates a norm's statistics.
bool is_repeatable(const Graph& graph);

/// The dropout layers and norms that were in training mode during the export.
std::set<std::string> layers_in_training(const Graph& graph);

/// Makes the calls of the modules for which `evaluates` holds those of evaluation. Returns the names of the
/// outputs that are state.
std::vector<std::string> switch_to_evaluation(Graph& graph, const std::vector<std::string>& state,
                                              const std::function<bool(const std::string&)>& evaluates);

}  // namespace fulmen::detail
