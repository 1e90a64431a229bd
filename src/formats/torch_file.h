#pragma once

#include "formats/bytes.h"
#include "formats/unread.h"

// The files of torch.save.
namespace fulmen::detail {

/// Writes a zip archive that ends in its checksum.
void write_torch_file(const Value& value, const ByteSink& sink);

bool is_torch_file(const InputFile& file);
/// Reads a zip archive, or the format from before PyTorch 1.6.
Value read_torch_file(const InputFile& file, const OnUnread& on_unread = refuse_unread);

}  // namespace fulmen::detail
