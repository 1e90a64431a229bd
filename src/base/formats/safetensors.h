#pragma once

#include "base/formats/bytes.h"
#include "base/formats/tensors.h"
#include "base/formats/unread.h"

namespace fulmen::detail {

bool is_safetensors(const InputFile& file);

/// The tensors by name, in the order of their data.
Value read_safetensors(const InputFile& file, const OnUnread& on_unread);
/// Writes a tied weight once, under its first name.
void write_safetensors(const StateDict& tensors, const ByteSink& sink);

}  // namespace fulmen::detail
