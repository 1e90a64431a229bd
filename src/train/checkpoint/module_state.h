#pragma once

#include <fulmen/checkpoint/weights.h>

#include "base/core/checkpoint.h"

namespace fulmen::detail {

/// The module's live parameters and buffers by name, in the order of PyTorch's `state_dict()`; or what it
/// gives as a `CustomStateDict`.
Value module_state(const torch::nn::Module& module);

/// The buffers that a model from Python changes, and keeps out of its `state_dict()`.
Value local_buffers(const torch::nn::Module& module);
/// Copies those of `saved` that fit.
void load_local_buffers(const torch::nn::Module& module, const Value& saved);

/// Both kinds of tensors, for a copy of the same module, which takes on their shapes and types.
Value save_module(const torch::nn::Module& module);
void restore_module(torch::nn::Module& module, const Value& saved);

/// The names of the submodules that are in evaluation mode, and of the parameters that want no gradient.
NameSet evaluating_modules(const torch::nn::Module& module);
NameSet frozen_parameters(const torch::nn::Module& module);
void set_evaluating_modules(torch::nn::Module& module, const NameSet& names);
void set_frozen_parameters(torch::nn::Module& module, const NameSet& names);

/// The tensors within `value`, with dotted names. Throws if two would have one name.
StateDict flatten_tensors(const Value& value);

using LoadRules = CustomStateDict::Rules;

/// Takes what `module_state` gave.
LoadReport load_module_state(torch::nn::Module& module, const Value& saved, LoadRules rules);
/// Copies tensors by their names. A tied weight may be given under any of its names.
LoadReport load_tensors(torch::nn::Module& module, const StateDict& weights, LoadRules rules);

}  // namespace fulmen::detail
