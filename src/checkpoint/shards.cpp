#include "checkpoint/shards.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <set>

#include <fulmen/core/error.h>

#include "checkpoint/json.h"
#include "checkpoint/limits.h"
#include "core/text.h"

namespace fulmen::detail {
namespace {

/// Only the name is checked: Hugging Face's cache makes each shard a link to a file elsewhere.
std::string within_folder(const std::string& name) {
  const std::filesystem::path path(name);
  if (name.empty() || printable(name) != name || path.is_absolute() ||
      std::ranges::any_of(path, [](const auto& part) { return part == ".."; })) {
    throw Error("its shard ", std::quoted(printable(name)),
                " is not within the index's folder; move the shard there, and correct the index");
  }
  return path.lexically_normal();
}

/// The shard of each tensor.
std::map<std::string, std::string> read_weight_map(const InputFile& index) {
  if (index.size() > limits::shard_index) {
    throw Error("as an index of shards, its ", index.size(), " bytes are past the limit of ",
                limits::shard_index);
  }
  const std::string text = index.read(0, index.size());
  std::map<std::string, std::string> shard_of;
  JsonReader json(text);
  json.object([&](const std::string& field) {
    if (field == "weight_map") {
      json.object([&](const std::string& name) {
        if (!shard_of.try_emplace(name, within_folder(json.text())).second) {
          throw Error("it is damaged: it has ", std::quoted(name), " twice");
        }
      });
    } else {
      json.skip();
    }
  });
  json.finish();
  if (shard_of.empty()) {
    throw Error("it is JSON with no \"weight_map\" of shards; give the weights' file, or their index");
  }
  return shard_of;
}

}  // namespace

bool is_shard_index(const InputFile& file) {
  // A safetensors file may start with a brace too, but the high bytes of its header's length are zeros.
  const std::string start = file.read(0, std::min<std::uint64_t>(file.size(), 8));
  const std::size_t first = start.find_first_not_of(" \t\r\n");
  return first != std::string::npos && start[first] == '{' && start.find('\0') == std::string::npos;
}

Value read_shards(const InputFile& index, const std::filesystem::path& folder,
                  const std::function<Value(const InputFile&)>& read_shard) {
  const std::map<std::string, std::string> shard_of = read_weight_map(index);
  std::map<std::string, std::set<std::string>> due;
  for (const auto& [name, shard] : shard_of) due[shard].insert(name);

  Value::Dict tensors;
  for (auto& [shard, names] : due) {
    try {
      const Value contents = read_shard(InputFile(folder / shard));
      for (const auto& [name, tensor] : contents.as_dict()) {
        // The index says which copy counts, and a tensor that it does not list is still part of the model.
        if (names.erase(name.as_string()) > 0 || !shard_of.contains(name.as_string())) {
          tensors.emplace_back(name, tensor);
        }
      }
      if (!names.empty()) throw Error("it lacks ", join(names));
    } catch (const Error& error) {
      throw Error("its shard ", std::quoted(shard), ": ", error.what(), "; fetch that shard again");
    }
  }
  return tensors;
}

}  // namespace fulmen::detail
