#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include <fulmen/core/value.h>

#include "compute/exported/archive.h"
#include "compute/exported/graph_reader.h"
#include "compute/exported/input_check.h"
#include "compute/exported/retarget.h"

namespace fulmen::detail {

/// All that a .pt2 file says.
struct ExportedProgram {
  struct Input {
    /// A `local` buffer is not persistent, and a `fixed` input is no tensor, so its value is in the graph.
    enum class Kind : std::uint8_t { parameter, buffer, local_buffer, constant, user, fixed };

    Kind kind;
    /// Its dotted name in the model, and its values. A user's input has neither.
    std::string name = {};
    at::Tensor tensor = {};

    bool is_unsaved() const { return kind == Kind::local_buffer || kind == Kind::constant; }
  };

  Graph graph;
  /// One for each input of the graph.
  std::vector<Input> inputs;
  /// The outputs of the graph that are the new values of inputs. All others are the model's own.
  std::map<std::size_t, std::size_t> mutations;
  /// The dotted names of all submodules, parents first.
  std::vector<std::string> modules;
  InputCheck check;
  Target exported;
  GraphNotes notes;
  /// For each of the model's own outputs, its key in the innermost dictionary around it, if there is one.
  std::vector<std::string> output_keys;
  /// Only from `fulmen_export`, which has checked both programs against the model.
  std::shared_ptr<ExportedProgram> evaluation;
  /// As in `Archive`.
  Value description;

  /// For each input, its name if it is a parameter or a buffer.
  std::vector<std::string> state_names() const;
  /// For each input, whether it is of that kind.
  std::vector<bool> inputs_of(Input::Kind kind) const;
};

/// That of the main graph. It may throw the errors of `nlohmann::json` too.
ExportedProgram program_of(const Archive& archive, const std::vector<std::string>& namespaces);
ExportedProgram read_program(const std::filesystem::path& path, const std::vector<std::string>& namespaces);

/// Throws unless all its operators can run.
void expect_usable(const ExportedProgram& program);

/// Its inputs, parameters, buffers and missing operators, for people.
Value describe_program(const ExportedProgram& program);

}  // namespace fulmen::detail
