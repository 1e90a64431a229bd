#include <algorithm>
#include <mutex>

#include <c10/core/InferenceMode.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/graph_iterator.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/utils.h>

#include <fulmen/exported/exported_module.h>

#include "base/core/files.h"
#include "base/core/messages.h"
#include "base/core/text.h"
#include "compute/exported/archive.h"
#include "compute/exported/modes.h"
#include "compute/exported/retarget.h"

namespace fulmen {
namespace detail {
namespace {

namespace jit = torch::jit;

std::vector<jit::Node*> all_nodes(std::shared_ptr<jit::Graph>& graph) {
  std::vector<jit::Node*> nodes;
  jit::DepthFirstGraphNodeIterator walk(graph);
  while (jit::Node* node = walk.next()) nodes.push_back(node);
  return nodes;
}

bool reads_attribute(const jit::Node* node, std::string_view name) {
  return node->kind() == jit::prim::GetAttr && node->s(jit::attr::name) == name;
}

std::optional<ModeArgument> traced_mode_argument(jit::Node* node) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  if (schema == nullptr) return std::nullopt;
  return find_mode_argument(*schema, [&](std::size_t index) { return jit::toIValue(node->input(index)); });
}

void set_constant(jit::Node* node, std::size_t index, const c10::IValue& constant) {
  const jit::WithInsertPoint before(node);
  node->replaceInput(index, node->owningGraph()->insertConstant(constant));
}

void switch_trace_to_evaluation(jit::Node* node) {
  if (const std::optional<ModeArgument> argument = traced_mode_argument(node)) {
    if (argument->training == true) set_constant(node, argument->index, argument->in_evaluation);
  } else if (node->kind() == jit::aten::add_ &&
             reads_attribute(node->input(0)->node(), "num_batches_tracked")) {
    node->output()->replaceAllUsesWith(node->input(0));
    node->destroy();
  }
}

void retarget_trace(jit::Node* node, const Target& from, const Target& to) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  for (std::size_t i = 0;
       schema != nullptr && i < std::min(node->inputs().size(), schema->arguments().size()); ++i) {
    const std::optional<c10::IValue> constant = jit::toIValue(node->input(i));
    if (!constant) continue;
    if (constant->isDevice()) {  // Loading has moved the tensors, so the trace's own device is not known.
      set_constant(node, i, to.device);
    } else if (constant->isTensor() && constant->toTensor().dim() > 0) {
      set_constant(node, i, retargeted(constant->toTensor(), from, to));
    } else if (constant->isDouble()) {
      set_constant(node, i, retargeted(*constant, from, to));
    } else if (schema->arguments()[i].name() == "dtype" && *constant == from.type &&
               node->kind() != jit::aten::view) {
      set_constant(node, i, to.type);
    }
  }
}

void add_tensors(const c10::IValue& value, std::vector<at::Tensor>& tensors) {
  if (value.isTuple()) {
    for (const c10::IValue& item : value.toTupleRef().elements()) add_tensors(item, tensors);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) add_tensors(item, tensors);
  } else if (value.isGenericDict()) {
    for (const auto& item : value.toGenericDict()) add_tensors(item.value(), tensors);
  } else {
    tensors.push_back(output_tensor(value));
  }
}

/// A TorchScript model, with a LibTorch module for each of its own, which shares that one's tensors.
class ScriptModule final : public ExportedModule {
 public:
  ScriptModule(jit::Module script, std::string file) : script_(std::move(script)), file_(std::move(file)) {
    mirror(*this, script_);
    leader_ = leading_tensor(*this);
    exported_ = target_of(leader_, {}, {});
    if (!script_.find_method("forward")) throw Error("its model has no forward; script or trace that method");
    graph_ = script_.get_method("forward").graph()->copy();
    jit::Inline(*graph_);
    // A scripted model looks at its mode, and a traced or frozen one has it built in.
    const std::vector<jit::Node*> nodes = all_nodes(graph_);
    has_fixed_mode_ =
        std::ranges::none_of(nodes, [](jit::Node* node) { return reads_attribute(node, "training"); });
    for (jit::Node* node : has_fixed_mode_ ? nodes : std::vector<jit::Node*>()) {
      if (const std::optional<ModeArgument> argument = traced_mode_argument(node)) {
        modes_.note(*argument);
      } else if (node->isNondeterministic()) {
        modes_.note_doubt(node->kind().toQualString());
      }
    }
    if (modes_.exported_in_evaluation()) eval();
  }

  std::vector<at::Tensor> run(const std::vector<at::Tensor>& given) override {
    modes_.expect(is_training(), file_);
    jit::Stack stack = {script_._ivalue()};
    stack.insert(stack.end(), given.begin(), given.end());
    schema().checkAndNormalizeInputs(stack);
    const std::scoped_lock lock(mutex_);
    for (auto& [own, script] : mirrors_) {
      if (script.hasattr("training")) script.setattr("training", own->is_training());
    }
    // The optimizer changes a graph after its first runs, and a resumed run would then get other bits.
    const jit::GraphOptimizerEnabledGuard as_it_is(false);
    executor_for(target_of(leader_, given, exported_)).run(stack);
    take_new_buffers();
    std::vector<at::Tensor> outputs;
    add_tensors(stack.back(), outputs);
    return outputs;
  }

  std::vector<Input> inputs() const override {
    std::vector<Input> required;
    for (const c10::Argument& argument : std::span(schema().arguments()).subspan(1)) {
      if (!argument.default_value()) required.push_back({.name = argument.name()});
    }
    return required;
  }

 private:
  const c10::FunctionSchema& schema() const { return script_.get_method("forward").function().getSchema(); }

  void mirror(Module& own, const jit::Module& script) {
    mirrors_.emplace_back(&own, script);
    for (const auto& [name, tensor] : script.named_parameters(false)) {
      own.register_parameter(name, tensor, tensor.requires_grad());
    }
    for (const auto& [name, tensor] : script.named_buffers(false)) own.register_buffer(name, tensor);
    for (const auto& [name, child] : script.named_children()) {
      mirror(*own.register_module(name, std::make_shared<Module>(child.type()->name()->name())), child);
    }
  }

  jit::GraphExecutor& executor_for(const Target& target) {
    if (std::exchange(target_, target) != target) executors_ = {};
    std::optional<jit::GraphExecutor>& executor = executors_.at(is_training() ? 1 : 0);
    if (executor) return *executor;
    const c10::InferenceMode lasting_tensors(false);
    std::shared_ptr<jit::Graph> graph = graph_->copy();
    for (jit::Node* node : all_nodes(graph)) {
      if (target != exported_) retarget_trace(node, exported_, target);
      if (has_fixed_mode_ && !is_training()) switch_trace_to_evaluation(node);
    }
    return executor.emplace(graph, "forward");
  }

  /// Python's `self.total = self.total + x` gives the script a new tensor, which checkpoints would not see.
  void take_new_buffers() {
    for (auto& [own, script] : mirrors_) {
      for (const auto& buffer : own->named_buffers(false)) {
        const at::Tensor present = script.attr(buffer.key()).toTensor();
        if (present.is_same(buffer.value())) continue;
        buffer->set_data(present.detach());
        script.setattr(buffer.key(), buffer.value());
      }
    }
  }

  jit::Module script_;
  std::string file_;
  std::vector<std::pair<Module*, jit::Module>> mirrors_;
  at::Tensor leader_;
  Target exported_;
  std::shared_ptr<jit::Graph> graph_;
  bool has_fixed_mode_ = false;
  FileModes modes_{"script the model and do not trace it"};

  std::mutex mutex_;
  Target target_;
  /// For evaluation and for training, on `target_`.
  std::array<std::optional<jit::GraphExecutor>, 2> executors_;
};

}  // namespace
}  // namespace detail

std::shared_ptr<ExportedModule> load_torchscript(const std::filesystem::path& path) {
  return detail::reading(path, [&] {
    const detail::ModelFormat format = detail::model_format(path);
    if (format == detail::ModelFormat::exported) throw Error("it is from torch.export; use load_exported");
    if (format != detail::ModelFormat::torchscript) throw Error("it was not written by torch.jit.save");
    try {
      return std::make_shared<detail::ScriptModule>(torch::jit::load(path, at::kCPU), detail::concat(path));
    } catch (const std::exception&) {
      throw Error(detail::describe(std::current_exception()));
    }
  });
}

}  // namespace fulmen
