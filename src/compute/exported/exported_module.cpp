#include <algorithm>
#include <fnmatch.h>
#include <iomanip>

#include <fulmen/core/messages.h>
#include <fulmen/exported/exported_module.h>

#include "base/core/files.h"
#include "base/core/text.h"
#include "base/formats/limits.h"
#include "compute/exported/program_runner.h"

namespace fulmen {
namespace detail {
namespace {

/// The submodules that `patterns` name. One of them must compute something.
std::set<std::string> modules_matching(const std::vector<std::string>& patterns, const Graph& graph) {
  const auto as_path = [](std::string name) {
    std::ranges::replace(name, '.', '/');
    return name;
  };
  std::set<std::string> all;
  for (const Node& node : graph.nodes) {
    for (std::size_t end = node.module.size(); end != std::string::npos && end > 0;
         end = node.module.rfind('.', end - 1)) {
      all.insert(node.module.substr(0, end));
    }
  }
  std::set<std::string> chosen;
  for (const std::string& pattern : patterns) {
    std::vector<std::string> found;
    std::ranges::copy_if(all, std::back_inserter(found), [&](const std::string& name) {
      return fnmatch(as_path(pattern).c_str(), as_path(name).c_str(), FNM_PATHNAME) == 0;
    });
    if (found.empty()) {
      std::vector<std::string> outermost(all.begin(), all.end());
      std::ranges::stable_sort(outermost, {},
                               [](const std::string& name) { return std::ranges::count(name, '.'); });
      throw Error("recompute names ", std::quoted(pattern),
                  ", which is no submodule that computes anything; those are ",
                  printable(join(outermost, 12)));
    }
    chosen.insert(found.begin(), found.end());
  }
  return chosen;
}

/// The model of a .pt2 file. Its submodules hold names, tensors and modes, and compute nothing.
class ProgramModule final : public ExportedModule {
 public:
  ProgramModule(ExportedProgram program, const std::filesystem::path& path, const ExportedOptions& options)
      : file_(concat(path)) {
    using enum ExportedProgram::Input::Kind;
    for_each_node(program.graph,
                  [&](const Node& node) { classes_.try_emplace(node.module, node.module_class); });
    for (const std::string& name : program.modules) submodule(name);
    for (const ExportedProgram::Input& input : program.inputs) {
      if (input.kind == local_buffer) state_[input.name] = input.tensor;
      if (input.kind != parameter && input.kind != buffer) continue;
      state_[input.name] = input.tensor;
      const auto [owner, name] = owner_and_name(input.name);
      input.kind == parameter ? owner.register_parameter(name, input.tensor, input.tensor.requires_grad())
                              : owner.register_buffer(name, input.tensor);
    }
    const auto find_module = [this](const std::string& name) -> const Module& {
      const auto known = submodules_.find(name);
      return known == submodules_.end() ? *this : *known->second;
    };
    std::set<std::string> recomputed = modules_matching(options.recompute, program.graph);
    runner_.emplace(std::move(program), file_, leading_tensor(*this), find_module, std::move(recomputed));
    if (runner_->modes().exported_in_evaluation()) eval();
  }

  void add_evaluation(ExportedProgram program, const std::filesystem::path& path) {
    using enum ExportedProgram::Input::Kind;
    for (ExportedProgram::Input& input : program.inputs) {
      if (input.kind != parameter && input.kind != buffer && input.kind != local_buffer) continue;
      const auto own = state_.find(input.name);
      if (own == state_.end() || tensor_text(own->second) != tensor_text(input.tensor)) {
        throw Error("its ", std::quoted(printable(input.name)), " (", tensor_text(input.tensor),
                    ") is not in ", file_, "; export both from the same model");
      }
      input.tensor = own->second;
    }
    if (const std::set<std::string> layers = layers_in_training(program.graph); !layers.empty()) {
      rank_zero_warn(concat("the evaluation_file ", path, " has layers in training mode: ", join(layers),
                            "; in Python, call model.eval() before you export it"));
    }
    evaluation_.emplace(std::move(program), concat(path), leading_tensor(*this),
                        [this](const std::string&) -> const Module& { return always_training_; });
  }

  std::vector<at::Tensor> run(const std::vector<at::Tensor>& given) override {
    if (evaluation_ && !is_training()) return evaluation_->run(given);
    runner_->modes().expect(is_training(), file_);
    return runner_->run(given);
  }

  std::vector<Input> inputs() const override { return runner_->inputs(); }

 private:
  std::pair<Module&, std::string> owner_and_name(const std::string& path) {
    const std::size_t dot = path.rfind('.');
    return {submodule(dot == std::string::npos ? "" : path.substr(0, dot)), path.substr(dot + 1)};
  }

  /// Makes it, and its parents, if need be.
  Module& submodule(const std::string& path) {
    if (path.empty()) return *this;
    if (const auto known = submodules_.find(path); known != submodules_.end()) return *known->second;
    if (std::ranges::count(path, '.') > limits::nesting) limits::too_deep();
    const auto [owner, name] = owner_and_name(path);
    const std::string& kind = classes_[path];
    auto made = std::make_shared<Module>(kind.empty() ? "Module" : printable(kind));
    return *(submodules_[path] = owner.register_module(name, std::move(made)).get());
  }

  std::string file_;
  std::map<std::string, std::string> classes_;
  std::map<std::string, Module*> submodules_;
  std::map<std::string, at::Tensor> state_;
  /// It stands for every submodule of the evaluation file, as in training mode a graph is left as it is.
  Module always_training_;
  std::optional<ProgramRunner> runner_;
  std::optional<ProgramRunner> evaluation_;
};

/// Gives `use` the file's program, and names the file in every error.
void with_program(const std::filesystem::path& path, const ExportedOptions& options,
                  const std::function<void(ExportedProgram)>& use) {
  reading(path, [&] {
    ExportedProgram program = read_program(path, options.operator_namespaces);
    expect_usable(program);
    try {
      use(std::move(program));
    } catch (const c10::Error& error) {
      throw Error("it is damaged: ", printable(error.msg().substr(0, 160)));
    }
  });
}

}  // namespace
}  // namespace detail

at::Tensor ExportedModule::forward(const at::Tensor& input) {
  const std::vector<at::Tensor> outputs = run({input});
  if (outputs.empty()) throw Error("ExportedModule: the model has no output");
  return outputs.front();
}

std::shared_ptr<ExportedModule> load_exported(const std::filesystem::path& path,
                                              const ExportedOptions& options) {
  std::shared_ptr<detail::ProgramModule> module;
  detail::with_program(path, options, [&](detail::ExportedProgram program) {
    module = std::make_shared<detail::ProgramModule>(std::move(program), path, options);
  });
  if (const std::filesystem::path& file = options.evaluation_file; !file.empty()) {
    detail::with_program(file, options, [&](detail::ExportedProgram program) {
      module->add_evaluation(std::move(program), file);
    });
  }
  return module;
}

}  // namespace fulmen
