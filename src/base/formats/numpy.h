#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "base/formats/pickle_graph.h"

// NumPy's scalars and arrays, as they are pickled.
namespace fulmen::detail {

struct NumpyArray {
  /// The one node with the elements: their bytes, or a list of objects.
  PickleGraph::Ids data;
  /// NumPy's name for their type, as in "f8" or "U12".
  std::string_view type = {};
  bool big_endian = false;
  bool is_scalar = false;
  /// The shape in memory, and the permutation that gives the array's own.
  std::vector<std::int64_t> sizes = {};
  std::vector<std::int64_t> axes = {};
};

/// Whether the Python function of this name makes an array, of any class.
bool makes_numpy_array(std::string_view name);

/// Empty unless the call makes a plain scalar or array.
std::optional<NumpyArray> describe_numpy(const PickleGraph& graph, const PickleGraph::Node& call);

/// A scalar as a number or text, numbers as a tensor, and a row of texts or objects as a list. Empty for
/// anything else, such as dates and records.
std::optional<Value> numpy_value(const NumpyArray& array, const Value& data);

}  // namespace fulmen::detail
