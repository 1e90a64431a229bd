#include <algorithm>
#include <iomanip>

#include <fulmen/checkpoint/weights.h>

#include "checkpoint/module_state.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/torch_file.h"
#include "core/text.h"

namespace fulmen {
namespace {

void write_with(decltype(detail::write_torch_file) write, const Value& value,
                const std::filesystem::path& path) {
  detail::AtomicFile file = detail::AtomicFile::create(path);
  write(value, [&file](std::string_view bytes) { file.write(bytes); });
  file.commit();
}

}  // namespace

Value detail::read_any_format(const InputFile& file) {
  if (is_torch_file(file)) return read_torch_file(file);
  if (is_safetensors(file)) return read_safetensors(file);
  if (file.size() == 0) throw Error("it is empty");
  if (file.read(0, std::min<std::uint64_t>(file.size(), 32)).starts_with("version https://git-lfs")) {
    throw Error("it is a Git LFS pointer; run `git lfs pull`");
  }
  throw Error("it is damaged, or was written by neither torch.save nor safetensors");
}

StateDict state_dict(const torch::nn::Module& module) {
  return detail::flatten_tensors(detail::module_state(module));
}

Value read_checkpoint(const std::filesystem::path& path) {
  try {
    return detail::read_any_format(detail::InputFile(path));
  } catch (const Error& error) {
    throw Error("cannot read ", path, ": ", error.what());
  }
}

void write_checkpoint(const Value& value, const std::filesystem::path& path) {
  write_with(detail::write_torch_file, value, path);
}

StateDict read_state_dict(const std::filesystem::path& path, const std::string& key) {
  const Value contents = read_checkpoint(path);
  const Value* weights = &contents;
  if (key.empty()) {
    // The outer keys come first, so that {"model": {"state_dict": ...}} is followed all the way.
    for (const char* usual :
         {"model", "state_dict", "model_state_dict", "model_state", "module", "net", "weights"}) {
      const Value* inner = weights->find(usual);
      const bool done = weights != &contents && std::string_view(usual) != "state_dict";
      if (!done && inner != nullptr && inner->is<Value::Dict>() &&
          !detail::flatten_tensors(*inner).is_empty()) {
        weights = inner;
      }
    }
  } else {
    try {
      weights = &contents.at(key);
    } catch (const Error& error) {
      throw Error("cannot read ", path, ": ", error.what());
    }
  }
  StateDict tensors = detail::flatten_tensors(*weights);
  if (tensors.is_empty() && !weights->is<Value::Dict>()) {
    throw Error("cannot read ", path,
                ": it holds no state dict; in Python, save model.state_dict() and not the model");
  }
  return tensors;
}

LoadReport load_weights(torch::nn::Module& module, const std::filesystem::path& path,
                        const LoadOptions& options) {
  StateDict weights;
  for (const auto& item : read_state_dict(path, options.key)) {
    const std::string name = options.rename ? options.rename(item.key()) : item.key();
    if (options.rename && name.empty()) continue;
    if (weights.contains(name)) {
      throw Error("load_weights: rename gives two tensors the name ", std::quoted(name));
    }
    weights.insert(name, item.value());
  }
  try {
    return detail::load_module_state(module, weights,
                                     options.strict ? detail::Fit::strict : detail::Fit::loose);
  } catch (const Error& error) {
    throw Error("cannot load ", path, ": ", error.what(), "; use rename, or set strict to false");
  }
}

void save_weights(const torch::nn::Module& module, const std::filesystem::path& path) {
  const std::string extension = detail::lower_case(path.extension().string());
  write_with(extension == ".safetensors" ? detail::write_safetensors : detail::write_torch_file,
             detail::module_state(module), path);
}

}  // namespace fulmen
