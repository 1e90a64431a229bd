#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <fulmen/core/value.h>

#include "checkpoint/bytes.h"
#include "checkpoint/unread.h"

namespace fulmen::detail {

/// The objects that a pickle describes. Calls are noted, never made.
struct PickleGraph {
  using Id = std::uint32_t;

  enum class Kind : std::uint8_t {
    none,
    boolean,
    integer,
    large_integer,  // Past 64 bits, so it has no number.
    real,
    text,
    global,
    tuple,
    list,
    dict,     // Items alternate between key and value.
    storage,  // The item is the tuple that identifies it.
    call,     // The items are the callable and its arguments, then any that were added to the result.
  };

  struct Node {
    Kind kind = Kind::none;
    /// For a call, what adding items has shown the result to be: a list or a dict.
    Kind container = Kind::none;
    std::uint8_t depth = 0;
    /// What `build` gave it, or the node of None.
    Id state = 0;
    std::int64_t number = 0;
    std::string text = {};
    std::vector<Id> items = {};
  };

  std::vector<Node> nodes;
  Id root = 0;
  std::uint64_t size = 0;
};

/// Reads one pickle, up to and including its end.
PickleGraph parse_pickle(Cursor& bytes);

/// The bytes in each storage that the pickle names, and the size of their elements.
struct StorageSize {
  std::uint64_t bytes;
  std::uint64_t element;
};
std::map<std::string, StorageSize> storages_of(const PickleGraph& graph);

/// Gives a storage's memory, in a tensor of any type. It is called once for each storage that is used.
using LoadStorage = std::function<at::Tensor(const std::string& key)>;

/// The plain data in the graph.
Value unpickle(const PickleGraph& graph, const LoadStorage& load, const OnUnread& on_unread = refuse_unread);

}  // namespace fulmen::detail
