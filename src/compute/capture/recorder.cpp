#include "compute/capture/recorder.h"

#include <algorithm>
#include <numeric>

#include "base/core/dispatch.h"
#include "base/core/text.h"
#include "base/formats/tensors.h"
#include "compute/capture/memory_watch.h"

namespace fulmen::detail {
namespace {

Form form_of(const at::Tensor& tensor) {
  Form form{.type = tensor.scalar_type(), .dim_order = std::vector<std::int64_t>(tensor.sizes().size())};
  for (const std::int64_t size : tensor.sizes()) form.extents.push_back({.example = size});
  std::iota(form.dim_order.begin(), form.dim_order.end(), 0);
  std::ranges::stable_sort(form.dim_order, std::greater(),
                           [&](std::int64_t dim) { return tensor.stride(dim); });
  return form;
}

bool holds_tensors(const c10::Argument& argument) {
  const c10::TypePtr& type = argument.type();
  return type->kind() == c10::TypeKind::TensorType || type->isSubtypeOf(*c10::ListType::ofTensors());
}

bool is_among(const std::string& name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

/// LibTorch's attention asks whether its query is its key. The answer is in no value if they are one tensor,
/// or differ in shape.
bool compares_identities(const c10::FunctionSchema& schema, OperatorObserver::Values arguments) {
  if (schema.name() != "aten::equal") return false;
  const at::Tensor& a = arguments[0].toTensor();
  const at::Tensor& b = arguments[1].toTensor();
  return a.is_same(b) || a.sizes() != b.sizes();
}

void expect_no_value_taken(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  if (!op.hasTag(at::Tag::data_dependent_output) && !is_among(name, {"aten::item", "aten::is_nonzero"}))
    return;
  throw Error("the function takes a value out of a tensor with ", name,
              ", and a graph holds only tensors; keep it one, and use torch::where in place of a branch",
              name == "aten::equal"
                  ? ". If the call is nn::MultiheadAttention's, use at::scaled_dot_product_attention"
                  : "");
}

/// The tag is missing from operators that are made of others, and is on two that mostly do no harm.
bool has_sizes_from_values(const c10::OperatorHandle& op, OperatorObserver::Values arguments) {
  const c10::OperatorName& name = op.operator_name();
  if (name.name == "aten::one_hot") return arguments[1].toInt() < 0;
  if (name.name == "aten::index") {
    return std::ranges::any_of(arguments[1].toListRef(), [](const c10::IValue& index) {
      return index.isTensor() && index.toTensor().defined() && index.toTensor().element_size() == 1;
    });
  }
  return op.hasTag(at::Tag::dynamic_output_shape) ||
         is_among(c10::toString(name),
                  {"aten::where", "aten::nonzero_numpy", "aten::repeat_interleave.self_Tensor",
                   "aten::narrow.Tensor", "aten::tensor_split.tensor_indices_or_sections",
                   "aten::_pack_padded_sequence", "aten::_pad_packed_sequence", "aten::_unique"});
}

class Recorder final : public OperatorObserver {
 public:
  Recorder(const std::vector<ExportedProgram::Input>& state, bool guards_memory) : memory_(guards_memory) {
    for (const ExportedProgram::Input& input : state) {
      add_input(input, input.tensor);
      memory_.add_outer(input.tensor);
    }
  }

  Recording record(const ExportedFunction& function, const std::vector<at::Tensor>& examples) && {
    std::vector<at::Tensor> inputs;
    for (const at::Tensor& example : examples) {
      const at::Tensor& input = inputs.emplace_back(example.detach().clone(at::MemoryFormat::Contiguous));
      add_input({.kind = ExportedProgram::Input::Kind::user}, input);
      memory_.add_own(input, /*depends_on_inputs=*/true, "its input");
    }
    memory_.cover();
    std::vector<at::Tensor> outputs;
    observe_operators(*this, [&] { outputs = function.call(inputs); });
    for (const at::Tensor& output : outputs) {
      if (!output.defined()) throw Error("the function gives an undefined tensor; leave that output out");
      recording_.graph.outputs.push_back(operand_of(output));
    }

    std::ranges::stable_sort(inputs_, {}, [](const auto& input) { return input.first.kind; });
    for (const auto& [input, operand] : inputs_) {
      recording_.inputs.push_back(input);
      recording_.graph.inputs.push_back(operand);
    }
    recording_.graph.slots = recording_.forms.size();
    return std::move(recording_);
  }

  // After a failure, the function runs to its end unobserved, and needs its memory for that.
  void before(const c10::FunctionSchema& schema, Values arguments) override try {
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchema(schema.operator_name()).value();
    node_.reset();
    if (compares_identities(schema, arguments)) {
      for (const c10::IValue& argument : arguments) memory_.uncover(argument.toTensor());
      return;
    }
    expect_no_value_taken(op);
    // One that only answers a question, such as `is_signed`, cannot read values either.
    if (!schema.returns().empty() && std::ranges::none_of(schema.returns(), holds_tensors)) return;
    node_ = {.kind = Node::Kind::dispatch, .name = schema.name(), .op = op};
    reads_inputs_ = false;
    written_.clear();
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const c10::Argument& argument = schema.arguments()[i];
      is_writing_ = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
      node_->inputs.push_back(argument_of(arguments[i]));
    }
    if (schema.name() == "aten::set_")
      throw Error("the function swaps a tensor's memory with aten::set_; use copy_");
    if (reads_inputs_ && has_sizes_from_values(op, arguments)) {
      throw Error(
          "the function calls ", schema.name(),
          ", whose sizes depend on values, which a graph cannot express; keep the shape, and mask with "
          "torch::where");
    }
  } catch (...) {
    memory_.release();
    throw;
  }

  void after(Values results) override try {
    if (node_ && results.size() == node_->op->schema().returns().size()) {
      for (const at::Tensor& tensor : written_) memory_.add_own(tensor, reads_inputs_, result_name());
      for (const c10::IValue& result : results) node_->outputs.push_back(result_of(result));
      recording_.graph.nodes.push_back(std::move(*node_));
    }
    memory_.cover();
  } catch (...) {
    memory_.release();
    throw;
  }

 private:
  std::string result_name() const { return "the result of " + node_->name; }

  Operand define(const at::Tensor& tensor) {
    if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized()) {
      throw Error(
          node_ ? node_->name : "the function",
          " has a sparse, nested or quantized tensor, which a .pt2 file cannot hold; use a plain one");
    }
    recording_.forms.push_back(form_of(tensor));
    slots_[tensor.unsafeGetTensorImpl()] = recording_.forms.size() - 1;
    kept_.push_back(tensor);
    return {.kind = Operand::Kind::tensor, .slot = recording_.forms.size() - 1};
  }

  void add_input(ExportedProgram::Input input, const at::Tensor& tensor) {
    const Operand operand = define(tensor);
    inputs_.emplace_back(std::move(input), operand);
  }

  Operand operand_of(const at::Tensor& tensor) {
    if (const at::Tensor known = memory_.known_as(tensor); known.defined()) {
      const Slot slot = slots_.at(known.unsafeGetTensorImpl());
      slots_[tensor.unsafeGetTensorImpl()] = slot;
      kept_.push_back(tensor);
      return {.kind = Operand::Kind::tensor, .slot = slot};
    }
    add_input({.kind = ExportedProgram::Input::Kind::constant}, tensor);
    inputs_.back().first.tensor = plain_tensor(tensor.detach()).cpu().clone();
    memory_.add_outer(tensor);
    return inputs_.back().second;
  }

  Operand argument_of(const c10::IValue& value) {
    if (value.isList()) {
      Operand list{.kind = Operand::Kind::list};
      for (const c10::IValue& item : value.toListRef()) list.items.push_back(argument_of(item));
      return list;
    }
    if (!value.isTensor()) return {.constant = value};
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return {};
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return {.constant = tensor.item()};
    Operand operand = operand_of(tensor);
    if (is_writing_ && !memory_.is_own(tensor)) {
      throw Error("the function changes a ", tensor_text(tensor), " that no operator has made, with ",
                  node_->name, "; change a clone of it, or make it an input and an output if it is state");
    }
    if (is_writing_) written_.push_back(tensor);
    reads_inputs_ = reads_inputs_ || memory_.depends_on_inputs(tensor);
    memory_.uncover(tensor);
    return operand;
  }

  Operand result_of(const c10::IValue& value) {
    if (value.isList()) {
      Operand list{.kind = Operand::Kind::list};
      for (const c10::IValue& item : value.toListRef()) list.items.push_back(result_of(item));
      return list;
    }
    if (!value.isTensor())
      throw Error("the function calls ", node_->name,
                  ", which gives more than tensors; call a public operator");
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return {};
    Operand operand = define(tensor);
    // Fresh memory may hold what the function is about to write, from its last run.
    if (!reads_inputs_ &&
        is_among(node_->name,
                 {"aten::empty", "aten::empty_like", "aten::empty_strided", "aten::new_empty"}) &&
        tensor.is_cpu())
      std::memset(tensor.storage().mutable_data(), 0xA5, tensor.storage().nbytes());
    memory_.add_own(tensor, reads_inputs_, result_name());
    return operand;
  }

  Recording recording_;
  std::vector<std::pair<ExportedProgram::Input, Operand>> inputs_;
  std::map<const c10::TensorImpl*, Slot> slots_;
  /// They live on, so that no other tensor gets one of their addresses.
  std::vector<at::Tensor> kept_;
  MemoryWatch memory_;

  // Of the present operator.
  std::optional<Node> node_;
  bool reads_inputs_ = false;
  bool is_writing_ = false;
  std::vector<at::Tensor> written_;
};

}  // namespace

Recording record_function(const ExportedFunction& function, const std::vector<at::Tensor>& inputs,
                          const std::vector<ExportedProgram::Input>& state, bool guards_memory) {
  return Recorder(state, guards_memory).record(function, inputs);
}

}  // namespace fulmen::detail
