#include "checkpoint/tensor_view.h"

#include <algorithm>

#include <torch/types.h>

#include <fulmen/core/error.h>

#include "checkpoint/limits.h"

namespace fulmen::detail {

void expect_dimensions(std::size_t count) {
  if (count > limits::dimensions) {
    throw Error("a tensor is past the limit of ", limits::dimensions, " dimensions");
  }
}

std::uint64_t byte_size(const std::vector<std::int64_t>& sizes, at::ScalarType type) {
  expect_dimensions(sizes.size());
  auto bytes = static_cast<std::int64_t>(c10::elementSize(type));
  for (const std::int64_t size : sizes) {
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes)) {
      throw Error("it is damaged: a tensor has the impossible shape ", at::IntArrayRef(sizes));
    }
  }
  return std::ranges::count(sizes, 0) > 0 ? 0 : static_cast<std::uint64_t>(bytes);
}

at::Tensor read_memory(const InputFile& file, std::uint64_t offset, std::uint64_t length) {
  file.expect(offset, length);
  at::Tensor memory = torch::empty({static_cast<std::int64_t>(length)}, torch::kByte);
  file.read(offset, memory.data_ptr(), length);
  return memory;
}

at::Tensor view_of(const at::Tensor& memory, const TensorView& view) {
  const std::uint64_t bytes = byte_size(view.sizes, view.type);
  if (bytes == 0) return torch::empty(view.sizes, view.type);
  if (bytes / limits::broadcast > memory.nbytes()) {
    throw Error("a tensor of shape ", at::IntArrayRef(view.sizes), " is past the limit of ",
                limits::broadcast, " times the ", memory.nbytes(), " bytes that are stored for it");
  }
  std::int64_t last = view.offset;
  bool sound = view.offset >= 0 && view.sizes.size() == view.strides.size();
  for (std::size_t i = 0; sound && i < view.sizes.size(); ++i) {
    std::int64_t reach = 0;
    sound = view.strides[i] >= 0 && !__builtin_mul_overflow(view.sizes[i] - 1, view.strides[i], &reach) &&
            !__builtin_add_overflow(last, reach, &last);
  }
  if (!sound || static_cast<std::uint64_t>(last) >= memory.nbytes() / c10::elementSize(view.type)) {
    throw Error("it is damaged: a tensor of shape ", at::IntArrayRef(view.sizes),
                " lies outside its storage");
  }
  return torch::empty({0}, view.type).set_(memory.storage(), view.offset, view.sizes, view.strides);
}

}  // namespace fulmen::detail
