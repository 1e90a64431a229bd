#pragma once

#include "formats/bytes.h"
#include "formats/tensors.h"
#include "formats/unread.h"

namespace fulmen::detail {

bool is_safetensors(const InputFile& file);

/// The tensors by name, in the order of their data.
Value read_safetensors(const InputFile& file, const OnUnread& on_unread);
/// Writes a tied weight once, under its first name.
void write_safetensors(const StateDict& tensors, const ByteSink& sink);

}  // namespace fulmen::detail
