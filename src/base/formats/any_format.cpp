#include "base/formats/any_format.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <set>

#include <fulmen/core/messages.h>

#include "base/core/text.h"
#include "base/formats/json.h"
#include "base/formats/limits.h"
#include "base/formats/safetensors.h"

namespace fulmen::detail {
namespace {

Value read_one_file(const InputFile& file, const OnUnread& on_unread, ChooseTensors mapped = nullptr) {
  if (is_torch_file(file)) return read_torch_file(file, on_unread, mapped);
  if (is_safetensors(file)) return read_safetensors(file, on_unread);
  if (file.size() == 0) throw Error("it is empty");
  if (file.start().starts_with("version https://git-lfs")) {
    throw Error("it is a Git LFS pointer; run `git lfs pull`");
  }
  throw Error("it is damaged, or was written by neither torch.save nor safetensors");
}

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
  std::map<std::string, std::string> shard_of;
  visit_json(index.read(0, index.size()), [&](const JsonPath& path, const nlohmann::json& value) {
    if (path.empty() || path[0] != "weight_map" || (path.size() == 1 && value.is_object())) return;
    if (path.size() == 1 || !value.is_string()) {
      throw Error("it is damaged: its \"weight_map\" must map names to files");
    }
    if (!shard_of.try_emplace(path[1], within_folder(value.get<std::string>())).second) {
      throw Error("it is damaged: it has ", std::quoted(path[1]), " twice");
    }
  });
  if (shard_of.empty()) {
    throw Error("it is JSON with no \"weight_map\" of shards; give the weights' file, or their index");
  }
  return shard_of;
}

bool is_shard_index(const InputFile& file) {
  // A safetensors file may start with a brace too, but the high bytes of its header's length are zeros.
  const std::string start = file.start().substr(0, 8);
  const std::size_t first = start.find_first_not_of(" \t\r\n");
  return first != std::string::npos && start[first] == '{' && start.find('\0') == std::string::npos;
}

}  // namespace

Value read_any_format(const std::filesystem::path& path, const OnUnread& on_unread, ChooseTensors mapped) {
  const InputFile file(path);
  if (!is_shard_index(file)) return read_one_file(file, on_unread, mapped);
  const std::map<std::string, std::string> shard_of = read_weight_map(file);
  std::map<std::string, std::set<std::string>> names_in;
  for (const auto& [name, shard] : shard_of) names_in[shard].insert(name);

  Value::Dict tensors;
  for (auto& [shard, names] : names_in) {
    try {
      const Value contents = read_one_file(InputFile(path.parent_path() / shard), on_unread);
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

std::string unread_text(const std::string& name, const std::string& kind) {
  return printable(concat(name.empty() ? "the contents" : name, " (", kind, ")"));
}

Value read_with_warning(const std::filesystem::path& path, ChooseTensors mapped) {
  constexpr std::size_t most_named = 8;
  std::vector<std::string> named;
  std::size_t count = 0;
  const auto note = [&](const Unread& part) {
    if (++count <= most_named) named.push_back(unread_text(part.name, part.kind));
    return Value();
  };
  Value contents = reading(path, [&] { return read_any_format(path, note, mapped); });
  if (count > 0) {
    rank_zero_warn(concat(path, " holds objects that are read as nothing: ", join(named),
                          count > most_named ? concat(" and ", count - most_named, " more") : "",
                          "; if they are needed, save them as dense tensors, numbers or text"));
  }
  return contents;
}

}  // namespace fulmen::detail
