#pragma once

#include <fulmen/core/value.h>

#include "checkpoint/bytes.h"
#include "core/files.h"

namespace fulmen::detail {

bool is_safetensors(const InputFile& file);

/// The tensors by name, in the order of their data.
Value read_safetensors(const InputFile& file);
void write_safetensors(const Value& tensors, const ByteSink& sink);

}  // namespace fulmen::detail
