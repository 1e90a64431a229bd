#include <algorithm>
#include <iomanip>
#include <map>

#include <torch/types.h>

#include <fulmen/checkpoint/weights.h>
#include <fulmen/core/messages.h>

#include "checkpoint/module_state.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/shards.h"
#include "checkpoint/torch_file.h"
#include "checkpoint/weights_key.h"
#include "core/text.h"

namespace fulmen {
namespace {

template <class Contents>
void write_with(void (*write)(const Contents&, const detail::ByteSink&), const Contents& contents,
                const std::filesystem::path& path) {
  detail::AtomicFile file = detail::AtomicFile::create(path);
  write(contents, [&file](std::string_view bytes) { file.write(bytes); });
  file.commit();
}

Value read_one_file(const detail::InputFile& file, const detail::OnUnread& on_unread) {
  if (is_torch_file(file)) return read_torch_file(file, on_unread);
  if (is_safetensors(file)) return read_safetensors(file, on_unread);
  if (file.size() == 0) throw Error("it is empty");
  if (file.read(0, std::min<std::uint64_t>(file.size(), 32)).starts_with("version https://git-lfs")) {
    throw Error("it is a Git LFS pointer; run `git lfs pull`");
  }
  throw Error("it is damaged, or was written by neither torch.save nor safetensors");
}

Value read_contents(const std::filesystem::path& path, const detail::OnUnread& on_unread) {
  const auto read = [&](const detail::InputFile& file) { return read_one_file(file, on_unread); };
  const detail::InputFile file(path);
  return is_shard_index(file) ? read_shards(file, path.parent_path(), read) : read(file);
}

/// Adds the file's name to an error.
template <class Work>
auto reading(const std::filesystem::path& path, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error("cannot read ", path, ": ", error.what());
  }
}

std::string unread_text(const std::string& name, const std::string& kind) {
  return detail::printable(detail::concat(name.empty() ? "the contents" : name, " (", kind, ")"));
}

/// Empty tensors in place of those that could not be read, which so get named and renamed like the rest.
class StandIns {
 public:
  Value operator()(const detail::Unread& part) {
    if (!part.holds_tensors) return {};
    const auto [place, is_new] = tensors_.try_emplace(part.kind);
    if (is_new) {
      place->second = torch::empty({0});
      kinds_[place->second.unsafeGetTensorImpl()] = part.kind;
    }
    return place->second;
  }

  /// Null for a real tensor.
  const std::string* kind_of(const at::Tensor& tensor) const {
    const auto found = kinds_.find(tensor.unsafeGetTensorImpl());
    return found == kinds_.end() ? nullptr : &found->second;
  }

  /// Names the stand-ins among `weights`, and says what to do. Empty if there are none.
  std::string complaint(const StateDict& weights) const {
    std::vector<std::string> unread;
    for (const auto& item : weights) {
      if (const std::string* kind = kind_of(item.value())) unread.push_back(unread_text(item.key(), *kind));
    }
    if (unread.empty()) return {};
    return detail::concat("it holds no state dict that can be read whole, because of ", detail::join(unread),
                          "; in Python, save model.state_dict() and not the model, with dense tensors of "
                          "LibTorch's types");
  }

 private:
  std::map<std::string, at::Tensor> tensors_;
  std::map<const void*, std::string> kinds_;
};

StateDict read_weights(const std::filesystem::path& path, const std::string& key, StandIns& stand_ins) {
  const Value contents = read_contents(path, std::ref(stand_ins));
  const auto [weights, passed_over] =
      key.empty() ? detail::find_weights(contents) : detail::FoundWeights{&contents.at(key)};
  if (!passed_over.empty()) {
    rank_zero_info(detail::concat("the weights read from ", path, " leave out ",
                                  detail::printable(detail::join(passed_over)), "; give a key to choose"));
  }
  StateDict tensors = detail::flatten_tensors(*weights);
  if (tensors.is_empty() && !weights->is<Value::Dict>()) {
    throw Error("it holds no state dict; in Python, save model.state_dict() and not the model");
  }
  return tensors;
}

}  // namespace

Value detail::read_any_format(const InputFile& file) {
  return read_one_file(file, refuse_unread);
}

StateDict state_dict(const torch::nn::Module& module) {
  return detail::flatten_tensors(detail::module_state(module));
}

Value read_checkpoint(const std::filesystem::path& path) {
  constexpr std::size_t most_named = 8;
  std::vector<std::string> named;
  std::size_t count = 0;
  const auto note = [&](const detail::Unread& part) {
    if (++count <= most_named) named.push_back(unread_text(part.name, part.kind));
    return Value();
  };
  Value contents = reading(path, [&] { return read_contents(path, note); });
  if (count > 0) {
    rank_zero_warn(
        detail::concat(path, " holds objects that are read as nothing: ", detail::join(named),
                       count > most_named ? detail::concat(" and ", count - most_named, " more") : "",
                       "; if they are needed, save them as dense tensors, numbers or text"));
  }
  return contents;
}

void write_checkpoint(const Value& value, const std::filesystem::path& path) {
  write_with(detail::write_torch_file, value, path);
}

StateDict read_state_dict(const std::filesystem::path& path, const std::string& key) {
  return reading(path, [&] {
    StandIns stand_ins;
    StateDict weights = read_weights(path, key, stand_ins);
    if (const std::string complaint = stand_ins.complaint(weights); !complaint.empty()) {
      throw Error(complaint, ", or use read_checkpoint to get the rest");
    }
    return weights;
  });
}

LoadReport load_weights(torch::nn::Module& module, const std::filesystem::path& path,
                        const LoadOptions& options) {
  StandIns stand_ins;
  StateDict weights;
  StateDict unread;
  for (const auto& item : reading(path, [&] { return read_weights(path, options.key, stand_ins); })) {
    const std::string name = options.rename ? options.rename(item.key()) : item.key();
    if (options.rename && name.empty()) continue;
    if (weights.contains(name) || unread.contains(name)) {
      throw Error("load_weights: rename gives two tensors the name ", std::quoted(name));
    }
    (stand_ins.kind_of(item.value()) == nullptr ? weights : unread).insert(name, item.value());
  }
  if (const std::string complaint = stand_ins.complaint(unread); !complaint.empty()) {
    if (options.strict || weights.is_empty()) throw Error("cannot read ", path, ": ", complaint);
    rank_zero_warn(detail::concat("only part of ", path, " is loaded: ", complaint));
  }
  try {
    LoadReport report =
        detail::load_module_state(module, weights, options.strict ? detail::Fit::strict : detail::Fit::loose);
    for (const auto& item : unread) report.unexpected.push_back(item.key());
    return report;
  } catch (const Error& error) {
    throw Error("cannot load ", path, ": ", error.what(), "; use key or rename, or set strict to false");
  }
}

void save_weights(const torch::nn::Module& module, const std::filesystem::path& path) {
  if (detail::lower_case(path.extension().string()) == ".safetensors") {
    write_with(detail::write_safetensors, state_dict(module), path);
  } else {
    write_checkpoint(detail::module_state(module), path);
  }
}

}  // namespace fulmen
