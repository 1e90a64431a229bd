#include <algorithm>
#include <iomanip>
#include <map>

#include <torch/types.h>

#include <fulmen/checkpoint/weights.h>
#include <fulmen/core/messages.h>

#include "base/core/binary.h"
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

/// Whether there is more within than single numbers, counts and the bytes of a generator.
bool has_arrays(Value value) {
  bool found = false;
  value.for_each_tensor([&](const at::Tensor& tensor) {
    found = found || (tensor.dim() > 0 && detail::is_fractional(tensor));
  });
  return found;
}

/// Whether a module has a place for each tensor within a value. It is empty if there is no module.
using Fits = std::function<bool(const Value&)>;

/// The weights within `contents`. It notes the entries with tensors that it has `skipped`.
Value find_weights(const Value& contents, const Fits& fits, std::vector<std::string>& skipped) {
  if (!contents.is<Value::Dict>()) return contents;
  if (const Value* state = contents.find("state_dict"); state != nullptr && state->is<Value::Dict>())
    return *state;
  std::vector<std::string> with_tensors;
  for (const auto& [name, entry] : contents.as_dict()) {
    if (name.is<std::string>() && may_hold_weights(entry)) with_tensors.push_back(name.as_string());
  }
  std::vector<std::string> models = with_tensors;
  std::erase_if(models, [&](const std::string& name) { return !contents.at(name).is<Value::Dict>(); });
  if (models.empty() || (fits && fits(contents))) return contents;

  const auto inner = [&](const std::string& name) -> const Value& {
    const Value& entry = contents.at(name);
    return entry.find("state_dict") != nullptr ? entry.at("state_dict") : entry;
  };
  const auto prefer = [&](const Fits& holds) {
    const auto fails = [&](const std::string& name) { return !holds || !holds(inner(name)); };
    if (std::ranges::all_of(models, fails)) return false;
    std::erase_if(models, fails);
    return true;
  };
  const bool is_known = prefer(fits);
  prefer(has_arrays);
  Value::Dict beside = contents.as_dict();
  std::erase_if(beside, [](const auto& entry) { return !entry.second.template is<at::Tensor>(); });
  if (is_known && !beside.empty() && fits(beside)) models.emplace_back("the tensors beside it");
  if (models.size() > 1) {
    throw Error("each of ", detail::printable(detail::join(models)),
                " could be the model; give one as the key, or \".\" for all its tensors");
  }
  // Otherwise the entry may be a submodule, and so it is if a weight lies beside it.
  const std::string& name = models.front();
  std::erase(with_tensors, name);
  const bool has_weight_beside = std::ranges::any_of(
      with_tensors, [&](const std::string& other) { return has_arrays(contents.at(other)); });
  const bool is_whole =
      name == "model_state_dict" || name == "model_state" ||
      (!has_weight_beside && (name == "model" || name == "module" || name == "net" || name == "weights"));
  if (!is_known && !is_whole) return contents;
  skipped = with_tensors;
  return inner(name);
}

struct FileWeights {
  StateDict stored;
  /// The checksums of those that the file leaves out, by name.
  Value::Dict left_out;
};

FileWeights read_weights(const std::filesystem::path& path, const std::string& key,
                         Placeholders& placeholders, const Fits& fits) {
  const Value contents = detail::read_any_format(path, std::ref(placeholders));
  std::vector<std::string> skipped;
  Value weights = key.empty() ? find_weights(contents, fits, skipped) : contents;
  if (!key.empty() && key != ".") weights = contents.at(key);
  if (!skipped.empty()) {
    rank_zero_info(detail::concat("the weights read from ", path, " leave out ",
                                  detail::printable(detail::join(skipped)), "; give a key to choose"));
  }
  StateDict tensors = detail::flatten_tensors(weights);
  if (tensors.is_empty() && !weights.is<Value::Dict>()) {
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
    auto [weights, left_out] = read_weights(path, key, placeholders, nullptr);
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
  const auto fits = [&, own = state_dict(module)](const Value& contents) {
    return std::ranges::all_of(detail::flatten_tensors(contents).keys(), [&](const std::string& key) {
      const std::string name = options.rename ? options.rename(key) : key;
      return name.empty() || own.contains(name);
    });
  };
  const FileWeights file = reading(path, [&] { return read_weights(path, options.key, placeholders, fits); });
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
    LoadReport report = detail::load_tensors(module, weights, {.strict = options.strict});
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
