#include "compute/runtimes/host_reads.h"

#include <map>
#include <set>

#include <ATen/ATen.h>
#include <ATen/Operators.h>
#include <c10/util/ScopeExit.h>

#include "compute/runtimes/index_checks.h"

namespace fulmen::detail {
namespace {

using Read = Detour<at::_ops::_local_scalar_dense, above_autograd>;

/// A longer computation is the device's business.
constexpr int most_operators = 32;

thread_local const HostReads* serving = nullptr;

at::Scalar read_from_host(c10::DispatchKeySet keys, const at::Tensor& tensor) {
  const at::Tensor known = serving != nullptr && !tensor.is_cpu() ? serving->on_host(tensor) : at::Tensor();
  return known.defined() ? known.item() : Read::go_on(keys, tensor);
}

/// The operator, if it is cheap, has no effects, and gives the same on any device.
std::optional<c10::OperatorHandle> as_repeatable(const c10::FunctionSchema& schema) {
  static const std::set<std::string_view> others = {
      "aten::__and__",       "aten::__or__", "aten::_to_copy",
      "aten::all",           "aten::amax",   "aten::amin",
      "aten::any",           "aten::clone",  "aten::constant_pad_nd",
      "aten::count_nonzero", "aten::max",    "aten::mean",
      "aten::min",           "aten::pad",    "aten::sum"};
  if (schema.is_mutable() || schema.returns().size() != 1 || !schema.name().starts_with("aten::"))
    return std::nullopt;
  const auto op = c10::Dispatcher::singleton().findSchema(schema.operator_name());
  const bool is_view = schema.returns().front().alias_info() != nullptr;
  const bool is_plain = is_view || op->hasTag(at::Tag::pointwise) || others.contains(schema.name());
  return is_plain && !op->hasTag(at::Tag::nondeterministic_seeded) ? op : std::nullopt;
}

}  // namespace

void HostReads::note_transfer(const at::Tensor& original, const at::Tensor& moved) {
  if (!original.is_cpu() || original.is_inference()) return;
  const auto make = [original, version = original._version()] {
    return original._version() == version ? original : at::Tensor();
  };
  std::erase_if(transfers_, [](const Transfer& earlier) { return earlier.moved.use_count() == 1; });
  transfers_.push_back({.moved = moved, .clone = moved.detach().clone(), .recipe = {make}});
}

void HostReads::serve(const std::function<void()>& step) {
  Read::install<read_from_host>();
  poison_bad_indices();
  const c10::impl::IncludeDispatchKeyGuard detours(keys_above_autograd());
  const auto leave = c10::make_scope_exit([this, outer = std::exchange(serving, this)] {
    serving = outer;
    known_.clear();
  });
  for (Transfer& transfer : std::exchange(transfers_, {})) {
    if (is_unchanged_(transfer.moved, transfer.clone)) note(transfer.moved, std::move(transfer.recipe));
  }
  observe_operators(*this, step);
}

at::Tensor HostReads::on_host(const at::Tensor& tensor) const try {
  const Recipe recipe = recipe_of(tensor);
  const at::NoGradGuard no_grad;
  const at::Tensor values = recipe ? recipe.make() : at::Tensor();
  // Under autocast, the device may have chosen another type.
  return values.defined() && values.scalar_type() == tensor.scalar_type() ? values : at::Tensor();
} catch (const c10::Error&) {  // The CPU lacks a kernel.
  return {};
}

void HostReads::before(const c10::FunctionSchema& schema, Values arguments) {
  running_ = recipe_of(schema, arguments);
  check_indices(schema, arguments, [this](const at::Tensor& tensor) { return on_host(tensor); });
  // A tensor's version does not show a write through `.data`.
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!is_written(schema.arguments()[i])) continue;
    for_each_tensor_in(arguments[i], [&](const at::Tensor& written) {
      std::erase_if(known_, [&](const auto& entry) { return entry.second.storage == storage_of(written); });
    });
  }
}

void HostReads::after(Values results) {
  Recipe recipe = std::exchange(running_, {});
  if (recipe && results.size() == 1 && results.front().isTensor())
    note(results.front().toTensor(), std::move(recipe));
}

void HostReads::note(const at::Tensor& tensor, Recipe recipe) {
  if (tensor.is_cpu() || tensor.is_inference() || storage_of(tensor) == nullptr) return;
  known_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                          Known{.tensor = decltype(Known::tensor)(tensor.getIntrusivePtr()),
                                .storage = storage_of(tensor),
                                .version = tensor._version(),
                                .recipe = std::move(recipe)});
}

HostReads::Recipe HostReads::recipe_of(const at::Tensor& tensor) const {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return {[tensor] { return tensor; }};
  const auto found = known_.find(tensor.unsafeGetTensorImpl());
  if (found == known_.end()) return {};
  const Known& known = found->second;
  return known.storage == storage_of(tensor) && known.version == tensor._version() ? known.recipe : Recipe();
}

HostReads::Recipe HostReads::recipe_of(const c10::FunctionSchema& schema, Values arguments) const {
  std::map<std::size_t, Recipe> inputs;
  int cost = 1;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isTensorList() || arguments[i].isOptionalTensorList()) return {};
    if (!arguments[i].isTensor()) continue;
    Recipe input = recipe_of(arguments[i].toTensor());
    if (!input) return {};
    cost += input.cost;
    inputs.emplace(i, std::move(input));
  }
  const auto op = inputs.empty() || cost > most_operators ? std::nullopt : as_repeatable(schema);
  if (!op) return {};
  torch::jit::Stack others(arguments.size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!inputs.contains(i)) others[i] = arguments[i].isDevice() ? at::Device(at::kCPU) : arguments[i];
  }
  const auto make = [op = *op, others, inputs] {
    torch::jit::Stack stack = others;
    for (const auto& [place, input] : inputs) {
      stack[place] = input.make();
      if (!stack[place].toTensor().defined()) return at::Tensor();
    }
    op.callBoxed(stack);
    return stack.front().toTensor();
  };
  return {.make = make, .cost = cost};
}

}  // namespace fulmen::detail
