#include "base/formats/tensors.h"

#include <algorithm>
#include <map>
#include <sys/mman.h>
#include <unistd.h>

#include <torch/types.h>

#include "base/formats/limits.h"

namespace fulmen::detail {
namespace {

using ViewIdentity = std::pair<const void*, std::vector<std::int64_t>>;

ViewIdentity identity_of(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return {tensor.unsafeGetTensorImpl(), {}};
  std::vector<std::int64_t> view = {tensor.storage_offset(), static_cast<std::int64_t>(tensor.scalar_type()),
                                    tensor.is_conj() ? 1 : 0, tensor.is_neg() ? 1 : 0};
  view.insert(view.end(), tensor.sizes().begin(), tensor.sizes().end());
  view.insert(view.end(), tensor.strides().begin(), tensor.strides().end());
  return {tensor.storage().unsafeGetStorageImpl(), view};
}

}  // namespace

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

at::Tensor map_memory(const InputFile& file, std::uint64_t offset, std::uint64_t length) {
  file.expect(offset, length);
  if (length == 0) return torch::empty({0}, at::kByte);
  const std::uint64_t lead = offset % static_cast<std::uint64_t>(getpagesize());
  void* pages = mmap(nullptr, lead + length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                     file.descriptor().get(), static_cast<off_t>(offset - lead));
  if (pages == MAP_FAILED) throw_errno("map it into memory");
  return torch::from_blob(
      static_cast<char*>(pages) + lead, {static_cast<std::int64_t>(length)},
      [pages, size = lead + length](void* /*start*/) { munmap(pages, size); }, at::kByte);
}

at::Tensor view_of(const at::Tensor& memory, const TensorView& view) {
  const std::uint64_t bytes = byte_size(view.sizes, view.type);
  if (bytes == 0) return torch::empty(view.sizes, view.type);
  if (bytes / limits::broadcast > memory.nbytes()) {
    throw Error("a tensor of shape ", at::IntArrayRef(view.sizes), " is past the limit of ",
                limits::broadcast, " times the ", memory.nbytes(), " bytes that are stored for it");
  }
  std::int64_t last = view.offset;
  bool valid = view.offset >= 0 && view.sizes.size() == view.strides.size();
  for (std::size_t i = 0; valid && i < view.sizes.size(); ++i) {
    std::int64_t reach = 0;
    valid = view.strides[i] >= 0 && !__builtin_mul_overflow(view.sizes[i] - 1, view.strides[i], &reach) &&
            !__builtin_add_overflow(last, reach, &last);
  }
  if (!valid || static_cast<std::uint64_t>(last) >= memory.nbytes() / c10::elementSize(view.type)) {
    throw Error("it is damaged: a tensor of shape ", at::IntArrayRef(view.sizes),
                " lies outside its storage");
  }
  return torch::empty({0}, view.type).set_(memory.storage(), view.offset, view.sizes, view.strides);
}

at::Tensor plain_tensor(const at::Tensor& tensor) {
  return (tensor.layout() == at::kStrided ? tensor : tensor.to_dense()).detach().resolve_conj().resolve_neg();
}

std::vector<std::vector<std::string>> tied_names(const StateDict& tensors) {
  std::vector<std::vector<std::string>> groups;
  std::map<ViewIdentity, std::size_t> places;
  for (const auto& item : tensors) {
    const auto [place, is_new] = places.try_emplace(identity_of(item.value()), groups.size());
    if (is_new) groups.emplace_back();
    groups[place->second].push_back(item.key());
  }
  return groups;
}

}  // namespace fulmen::detail
