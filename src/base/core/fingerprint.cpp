#include "base/core/fingerprint.h"

#include <bit>
#include <cstring>
#include <map>

#include <ATen/ATen.h>

#include <fulmen/core/error.h>

#include "base/core/binary.h"
#include "base/core/files.h"

namespace fulmen::detail {
namespace {

/// Several times as fast as a CRC, which counts as training waits for it.
std::uint64_t quick_hash(std::string_view bytes, std::uint64_t hash) {
  const auto take = [&](std::size_t count) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data(), count);
    bytes.remove_prefix(count);
    hash = (std::rotl(hash, 29) ^ word) * 0x9e3779b97f4a7c15U;
  };
  while (bytes.size() >= sizeof(hash)) take(sizeof(hash));
  if (!bytes.empty()) take(bytes.size());
  return hash;
}

}  // namespace

std::int64_t fingerprint_of_tensors(Value value) {
  constexpr std::int64_t most_converted = 1 << 20;
  std::map<std::string, std::vector<at::Tensor>> moments;  // By device and type, so that each is read once.
  std::uint64_t hash = 1;
  value.for_each_tensor([&](const at::Tensor& tensor) {
    if (tensor.layout() != at::kStrided || tensor.is_meta() || tensor.is_quantized() ||
        is_packed(tensor.scalar_type()))
      return;
    if (tensor.is_cpu()) {
      hash = quick_hash(bytes_of(tensor.detach().resolve_conj().resolve_neg().contiguous()), hash);
      return;
    }
    const auto add = [&](const at::Tensor& values) {
      auto& alike = moments[concat(values.device(), values.scalar_type())];
      alike.insert(alike.end(), {values.sum(), values.norm()});
    };
    const at::Tensor values = real_view(tensor.detach());
    if (values.scalar_type() == at::kFloat || values.scalar_type() == at::kDouble) {
      add(values);
    } else {
      const at::Tensor room =
          at::empty({std::min(values.numel(), most_converted)}, values.options().dtype(at::kFloat));
      for (const at::Tensor& part : values.flatten().split(most_converted))
        add(room.narrow(0, 0, part.numel()).copy_(part));
    }
  });
  auto checksum = static_cast<std::uint32_t>(hash >> 32U);
  for (const auto& alike : moments) checksum = crc32(bytes_of(at::stack(alike.second).cpu()), checksum);
  return checksum;
}

std::string fingerprint_of_files(const std::filesystem::path& path) {
  namespace fs = std::filesystem;
  constexpr std::uint64_t block = 1U << 16U;
  constexpr std::uint64_t most_blocks = 1024;
  const std::vector<fs::path> files = fs::is_directory(path) ? files_under(path) : std::vector{path};
  std::vector<std::uint64_t> sizes;
  std::uint64_t bytes = 0;
  std::uint64_t blocks = 0;
  std::uint32_t checksum = 0;
  for (const fs::path& file : files) {
    std::error_code unreadable;  // Whoever reads the data reports it.
    bytes += sizes.emplace_back(fs::is_regular_file(file, unreadable) ? fs::file_size(file) : 0);
    blocks += (sizes.back() + block - 1) / block;
    checksum = crc32(concat(file.lexically_relative(path), sizes.back()), checksum);
  }
  const std::uint64_t stride = std::max<std::uint64_t>((blocks + most_blocks - 1) / most_blocks, 1) * block;
  std::uint64_t offset = 0;
  for (std::size_t i = 0; i < files.size(); ++i) {
    for (; offset < sizes[i]; offset += stride) {
      checksum =
          crc32(reading(files[i],
                        [&] { return InputFile(files[i]).read(offset, std::min(block, sizes[i] - offset)); }),
                checksum);
    }
    offset -= (sizes[i] + block - 1) / block * block;
  }
  return concat(bytes, " bytes with the checksum ", std::hex, checksum);
}

}  // namespace fulmen::detail
