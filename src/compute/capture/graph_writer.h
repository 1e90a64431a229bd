#pragma once

#include "compute/capture/recording.h"
#include "compute/exported/archive.h"

// Writes graphs in the form that `read_graph` reads.
namespace fulmen::detail {

/// The entry of `tensor_values` for a tensor on the CPU, and the way back.
nlohmann::json meta_of(const Form& form);
Form form_in(const nlohmann::json& meta);
at::Tensor zeros_of(const Form& form);

/// A tensor as an argument or a result.
nlohmann::json tensor_argument(const std::string& name);
/// A constant as an argument of that type.
nlohmann::json constant_argument(const c10::IValue& constant, const c10::Type& type);

/// Adds a recording's nodes to a program, before its node at `place`, and its constants to the inputs.
/// `recording.graph.names` has the names that its values get there.
void insert_recording(const Recording& recording, ArchivedGraph& into, std::size_t place);

/// A whole program, whose weights are the recording's own tensors.
Archive archive_of(Recording recording, bool gives_tuple);

/// The tree of inputs or outputs for one tensor, or for a tuple of so many.
nlohmann::json tree_of(std::optional<std::size_t> tuple_size);

}  // namespace fulmen::detail
