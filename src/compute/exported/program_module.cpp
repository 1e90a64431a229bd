#include "compute/exported/program_module.h"

#include <algorithm>
#include <fnmatch.h>
#include <iomanip>
#include <ranges>

#include <fulmen/core/messages.h>

#include "base/core/files.h"
#include "base/core/text.h"
#include "base/formats/limits.h"
#include "compute/exported/graph_summary.h"
#include "compute/exported/writes.h"

namespace fulmen::detail {
namespace {

struct Submodule final : torch::nn::Module, BufferRules {
  explicit Submodule(const std::string& kind) : Module(kind) { keeps_buffers_as_they_are = true; }
};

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

/// Python switches an autocast region off if its device is not there. In the file, that looks like a region
/// which the model has switched off itself, so it has to stay off.
std::set<std::string> devices_without_autocast(const ExportedProgram& program) {
  std::set<std::string> devices;
  for_each_node(program.graph, [&](const Node& node) {
    if (node.kind == Node::Kind::autocast && node.inputs.size() > 2 && node.inputs[2].constant == false)
      devices.insert(node.inputs[0].constant.toStringRef());
  });
  devices.erase(c10::DeviceTypeName(program.exported.device.type(), /*lower_case=*/true));
  return devices;
}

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

ProgramModule::ProgramModule(const std::filesystem::path& path, const ExportedOptions& options,
                             bool counts_losses)
    : derives_evaluation(options.derive_evaluation), file_(concat(path)) {
  keeps_buffers_as_they_are = true;
  with_program(path, options, [&](ExportedProgram program) {
    const std::shared_ptr<ExportedProgram> evaluation = std::move(program.evaluation);
    graph_summary_ = summarize_graph(evaluation ? *evaluation : program);
    dropouts_ = dropout_rates(program);
    is_checked_ = evaluation != nullptr;
    description_ = program.description;
    if (!is_checked_ && description_.is_none()) {
      pitfalls_ = find_pitfalls(program, path);
      lost_autocast_ = devices_without_autocast(program);
    }
    recurrent_weights_ = recurrent_weights_of(program);
    add_training(std::move(program), options, counts_losses);
    if (is_checked_) add_evaluation(std::move(*evaluation), path, counts_losses);
  });
  const std::filesystem::path& second = options.evaluation_file;
  if (second.empty()) return;
  if (is_checked_) throw Error(file_, " holds both modes; leave evaluation_file out");
  with_program(second, options, [&](ExportedProgram program) {
    if (program.evaluation) throw Error("it holds both modes; give it as the only file");
    if (pitfalls_.lost_input.empty()) pitfalls_.lost_input = find_pitfalls(program, second).lost_input;
    if (const std::set<std::string> layers = layers_in_training(program.graph); !layers.empty()) {
      rank_zero_warn(concat("the evaluation_file ", second, " has layers in training mode: ", join(layers),
                            "; in Python, call model.eval() before you export it"));
    }
    add_evaluation(std::move(program), second, counts_losses);
  });
}

void ProgramModule::add_training(ExportedProgram program, const ExportedOptions& options,
                                 bool counts_losses) {
  using enum ExportedProgram::Input::Kind;
  for_each_node(program.graph,
                [&](const Node& node) { classes_.try_emplace(node.module, node.module_class); });
  foreign_classes_ = program.notes.foreign_modules;
  for (const std::string& name : program.modules) submodule(name);
  for (const ExportedProgram::Input& input : program.inputs) {
    if (input.kind == local_buffer) state_[input.name] = input.tensor;
    if (input.kind != parameter && input.kind != buffer) continue;
    state_[input.name] = input.tensor;
    const auto [owner, name] = owner_and_name(input.name);
    input.kind == parameter ? owner.register_parameter(name, input.tensor, input.tensor.requires_grad())
                            : owner.register_buffer(name, input.tensor);
  }
  register_local_state(program);
  ProgramRunner::Options running{.counts_losses = counts_losses,
                                 .recomputed = modules_matching(options.recompute, program.graph)};
  runner_ = std::make_unique<ProgramRunner>(
      std::move(program), file_, leading_tensor(*this),
      [this](const std::string& name) -> const Module& {
        return description_.is_none() ? known_module(name) : always_training_;
      },
      std::move(running));
  if (!is_checked_ && runner_->modes().exported_in_evaluation()) eval();
}

void ProgramModule::add_evaluation(ExportedProgram program, const std::filesystem::path& path,
                                   bool counts_losses) {
  using enum ExportedProgram::Input::Kind;
  for (ExportedProgram::Input& input : program.inputs) {
    const auto own = state_.find(input.name);
    if (!input.tensor.defined() || (input.kind == constant && own == state_.end())) continue;
    if (own == state_.end() || tensor_text(own->second) != tensor_text(input.tensor)) {
      throw Error("its ", std::quoted(printable(input.name)), " (", tensor_text(input.tensor), ") is not in ",
                  file_, "; export both from the same model");
    }
    input.tensor = own->second;
  }
  register_local_state(program);
  const auto registered = named_buffers();
  for (ExportedProgram::Input& input : program.inputs) {  // Each runner moves those that the module does not.
    if (input.is_unsaved() && !registered.contains(input.name)) input.tensor = input.tensor.detach();
  }
  evaluation_ = std::make_unique<ProgramRunner>(
      std::move(program), concat(path), leading_tensor(*this),
      [this](const std::string&) -> const Module& { return always_training_; },
      ProgramRunner::Options{.counts_losses = counts_losses});
}

void ProgramModule::register_local_state(const ExportedProgram& program) {
  std::set<std::size_t> changed = changed_inputs(program.graph);
  for (const auto& [output, input] : program.mutations) changed.insert(input);
  for (const std::size_t index : changed) {
    const ExportedProgram::Input& input = program.inputs[index];
    if (!input.is_unsaved()) continue;
    state_[input.name] = input.tensor;
    const auto [owner, name] = owner_and_name(input.name);
    if (dynamic_cast<BufferRules&>(owner).local_buffers.insert(name).second)
      owner.register_buffer(name, input.tensor);
  }
}

void ProgramModule::to(torch::Device device, bool non_blocking) {
  Module::to(device, non_blocking);
  for (const RecurrentWeights& weights : recurrent_weights_) weights.flatten();
  if (const auto lost = lost_autocast_.extract(c10::DeviceTypeName(device.type(), /*lower_case=*/true))) {
    rank_zero_warn(concat(file_, " has a region in which autocast(\"", lost.value(),
                          "\") is off, which may be only because the export had no such device. That region "
                          "runs in full precision, and is slower; export the model with ",
                          checked_export));
  }
}

ProgramRunner& ProgramModule::runner() {
  const auto trains = [](const Module* module) { return module->is_training(); };
  const bool is_mixed = is_checked_ && std::ranges::any_of(submodules_ | std::views::values, trains);
  if (evaluation_ && !is_training() && !is_mixed) return *evaluation_;
  if (!derives_evaluation) expect_derivable();
  if (!is_checked_) runner_->modes().expect(is_training(), file_);
  return *runner_;
}

void ProgramModule::expect_derivable() const {
  if (!is_checked_ && runner_->modes().exported_in_evaluation()) return;
  std::set<std::string> doubts;
  for (const auto& [name, kind] : foreign_classes_) {
    if (!known_module(name).is_training()) doubts.insert("the class " + printable(kind));
  }
  for (const std::string& name : runner_->modes().changed_in_evaluation()) {
    const std::size_t dot = name.rfind('.');
    if (!known_module(name.substr(0, dot == std::string::npos ? 0 : dot)).is_training()) {
      doubts.insert("a change of " + printable(name));
    }
  }
  if (doubts.empty()) return;
  constexpr std::string_view flag =
      "If only its dropout and its norms depend on the mode, set derive_evaluation "
      "(--model.derive_evaluation)";
  if (is_checked_) {
    throw Error(file_,
                " holds training and evaluation, and now only a part of the model evaluates: one with ",
                join(doubts, 4), "; in Python, call eval() on that part before you export the model. ", flag);
  }
  throw Error(file_, " holds one mode, and Fulmen cannot know what ", join(doubts, 4),
              " would be in evaluation; export both modes with ", checked_export, ". ", flag);
}

std::pair<torch::nn::Module&, std::string> ProgramModule::owner_and_name(const std::string& path) {
  const std::size_t dot = path.rfind('.');
  return {submodule(dot == std::string::npos ? "" : path.substr(0, dot)), path.substr(dot + 1)};
}

torch::nn::Module& ProgramModule::submodule(const std::string& path) {
  if (path.empty()) return *this;
  if (const auto known = submodules_.find(path); known != submodules_.end()) return *known->second;
  if (std::ranges::count(path, '.') > limits::nesting) limits::too_deep();
  const auto [owner, name] = owner_and_name(path);
  const std::string& kind = classes_[path];
  auto made = std::make_shared<Submodule>(kind.empty() ? "Module" : printable(kind));
  return *(submodules_[path] = owner.register_module(name, std::move(made)).get());
}

const torch::nn::Module& ProgramModule::known_module(const std::string& path) const {
  const auto known = submodules_.find(path);
  return *(known == submodules_.end() ? this : known->second);
}

}  // namespace fulmen::detail
