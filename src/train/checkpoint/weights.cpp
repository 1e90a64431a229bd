#include <algorithm>
#include <array>
#include <iomanip>
#include <map>
#include <sstream>

#include <torch/types.h>

#include <fulmen/checkpoint/weights.h>
#include <fulmen/core/messages.h>

#include "base/core/text.h"
#include "base/formats/any_format.h"
#include "base/formats/safetensors.h"
#include "base/formats/torch_file.h"
#include "train/checkpoint/base_weights.h"
#include "train/checkpoint/module_state.h"

namespace fulmen {
namespace {

void write_whole(const std::filesystem::path& path,
                 const std::function<void(const detail::ByteSink&)>& write) {
  detail::AtomicFile file = detail::AtomicFile::create(path);
  write([&file](std::string_view bytes) { file.write(bytes); });
  file.commit();
}

using detail::reading;
using detail::unread_text;

/// Empty tensors in place of those that could not be read, which so get named and renamed like the rest.
class Placeholders {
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

  /// Names the placeholders among `weights`, and says what to do. Empty if there are none.
  std::string error_text(const StateDict& weights) const {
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

/// Whether there are tensors within, apart from those in an optimizer's state.
bool may_hold_weights(const Value& value) {
  if (value.is<Value::Dict>()) {
    return value.find("param_groups") == nullptr &&
           std::ranges::any_of(value.as_dict(), may_hold_weights, &Value::Dict::value_type::second);
  }
  const bool listed = value.is<Value::List>() || value.is<Value::Tuple>();
  return listed ? std::ranges::any_of(value.as_list(), may_hold_weights) : value.is<at::Tensor>();
}

/// Goes by whole words, as in "model_ema" and "best_acc1".
bool names_training_state(const std::string& name) {
  constexpr auto words = std::to_array<std::string_view>(
      {"acc",        "accuracy", "args", "best",      "config",     "ema", "epoch", "history",
       "loss",       "losses",   "lr",   "metric",    "metrics",    "opt", "optim", "optimizer",
       "optimizers", "random",   "rng",  "scheduler", "schedulers", "step"});
  std::string spaced = detail::lower_case(name);
  std::ranges::replace_if(spaced, [](char c) { return c < 'a' || c > 'z'; }, ' ');
  std::istringstream parts(spaced);
  for (std::string part; parts >> part;) {
    if (std::ranges::count(words, part) > 0) return true;
  }
  return false;
}

struct FoundWeights {
  /// Points into the file's contents.
  const Value* weights;
  /// The entries with tensors whose names mark them as training state.
  std::vector<std::string> skipped = {};
};

/// Moves on to the entry `key`, unless that would leave a part of the model behind.
bool descend(FoundWeights& found, std::string_view key) {
  const Value* inner = found.weights->find(key);
  if (inner == nullptr || !inner->is<Value::Dict>() || !may_hold_weights(*inner)) return false;
  // No submodule is called "state_dict", so a lone tensor beside that key is no parameter.
  const bool whole_model = key.find("state") != std::string_view::npos;
  std::vector<std::string> others;
  for (const auto& [name, other] : found.weights->as_dict()) {
    if (&other == inner || !may_hold_weights(other)) continue;
    others.push_back(detail::plain_text(name));
    if (!names_training_state(others.back()) && (other.is<Value::Dict>() || !whole_model)) return false;
  }
  found.weights = inner;
  found.skipped.insert(found.skipped.end(), others.begin(), others.end());
  return true;
}

/// What lies under a usual key such as "model", if the rest is training state; or else all the contents.
FoundWeights find_weights(const Value& contents) {
  const Value* state = contents.find("state_dict");
  if (state != nullptr && contents.find("pytorch-lightning_version") != nullptr) return {state};
  FoundWeights found{&contents};
  for (const char* usual :
       {"model", "state_dict", "model_state_dict", "model_state", "module", "net", "weights"}) {
    if (!descend(found, usual)) continue;
    descend(found, "state_dict");  // As in {"model": {"state_dict": ...}}.
    break;
  }
  return found;
}

struct FileWeights {
  StateDict stored;
  /// The checksums of those that the file leaves out, by name.
  Value::Dict left_out;
};

FileWeights read_weights(const std::filesystem::path& path, const std::string& key,
                         Placeholders& placeholders) {
  const Value contents = detail::read_any_format(path, std::ref(placeholders));
  const auto [weights, skipped] = key.empty() ? find_weights(contents) : FoundWeights{&contents.at(key)};
  if (!skipped.empty()) {
    rank_zero_info(detail::concat("the weights read from ", path, " leave out ",
                                  detail::printable(detail::join(skipped)), "; give a key to choose"));
  }
  StateDict tensors = detail::flatten_tensors(*weights);
  if (tensors.is_empty() && !weights->is<Value::Dict>()) {
    throw Error("it holds no state dict; in Python, save model.state_dict() and not the model");
  }
  const Value* left_out =
      detail::lookup(detail::lookup(contents, "fulmen"), "left_out").find(key.empty() ? "state_dict" : key);
  return {std::move(tensors), left_out != nullptr ? left_out->as_dict() : Value::Dict()};
}

/// Adds to `weights` those of the module's own that the file has left out.
void add_base(const torch::nn::Module& module, const std::filesystem::path& path, const LoadOptions& options,
              const Value::Dict& left_out, StateDict& weights) {
  Value::Dict renamed;
  for (const auto& [key, checksum] : left_out) {
    const std::string name = options.rename ? options.rename(key.as_string()) : key.as_string();
    if (!name.empty() && !weights.contains(name)) renamed.emplace_back(name, checksum);
  }
  Value base = Value::Dict();
  const std::string faults = detail::put_back(base, renamed, state_dict(module));
  weights.update(detail::flatten_tensors(base));
  if (faults.empty()) return;
  if (options.strict)
    throw Error("cannot load ", path, ": ", faults, "; load the weights that its fit started from first");
  rank_zero_warn(detail::concat(path, " is from another base: ", faults));
}

}  // namespace

StateDict state_dict(const torch::nn::Module& module) {
  return detail::flatten_tensors(detail::module_state(module));
}

Value read_checkpoint(const std::filesystem::path& path) {
  return detail::read_with_warning(path, nullptr);
}

void write_checkpoint(const Value& value, const std::filesystem::path& path) {
  write_whole(path, [&](const detail::ByteSink& sink) { detail::write_torch_file(value, sink); });
}

StateDict read_state_dict(const std::filesystem::path& path, const std::string& key) {
  return reading(path, [&] {
    Placeholders placeholders;
    auto [weights, left_out] = read_weights(path, key, placeholders);
    if (!left_out.empty()) {
      rank_zero_warn(
          detail::concat(path, " leaves out ", left_out.size(),
                         " frozen weights; load_weights checks them against a model that has them"));
    }
    if (const std::string error_text = placeholders.error_text(weights); !error_text.empty()) {
      throw Error(error_text, ", or use read_checkpoint to get the rest");
    }
    return std::move(weights);
  });
}

LoadReport load_weights(torch::nn::Module& module, const std::filesystem::path& path,
                        const LoadOptions& options) {
  Placeholders placeholders;
  StateDict weights;
  StateDict unread;
  const FileWeights file = reading(path, [&] { return read_weights(path, options.key, placeholders); });
  for (const auto& item : file.stored) {
    const std::string name = options.rename ? options.rename(item.key()) : item.key();
    if (options.rename && name.empty()) continue;
    if (weights.contains(name) || unread.contains(name)) {
      throw Error("load_weights: rename gives two tensors the name ", std::quoted(name));
    }
    (placeholders.kind_of(item.value()) == nullptr ? weights : unread).insert(name, item.value());
  }
  if (const std::string error_text = placeholders.error_text(unread); !error_text.empty()) {
    if (options.strict || weights.is_empty()) throw Error("cannot read ", path, ": ", error_text);
    rank_zero_warn(detail::concat("only part of ", path, " is loaded: ", error_text));
  }
  if (!file.left_out.empty()) add_base(module, path, options, file.left_out, weights);
  try {
    LoadReport report = detail::load_module_state(
        module, weights, options.strict ? detail::LoadMode::strict : detail::LoadMode::loose);
    for (const auto& item : unread) report.unexpected.push_back(item.key());
    return report;
  } catch (const Error& error) {
    throw Error("cannot load ", path, ": ", error.what(), "; use key or rename, or set strict to false");
  }
}

void save_weights(const torch::nn::Module& module, const std::filesystem::path& path,
                  const SaveWeightsOptions& options) {
  Value::Dict weights = detail::module_state(module).as_dict();
  if (options.filter) {
    std::erase_if(weights, [&](const auto& entry) {
      return entry.second.is_none() || !options.filter(entry.first.as_string(), entry.second.as_tensor());
    });
    if (weights.empty())
      throw Error("save_weights: the filter keeps nothing for ", path, "; let it pass a weight");
  }
  if (detail::extension_of(path) != ".safetensors") {
    write_checkpoint(weights, path);
    return;
  }
  write_whole(path, [&](const detail::ByteSink& sink) {
    detail::write_safetensors(detail::flatten_tensors(weights), sink);
  });
}

}  // namespace fulmen
