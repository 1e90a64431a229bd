#include "base/core/fingerprint.h"

#include <map>

#include <ATen/ATen.h>

#include <fulmen/core/error.h>

#include "base/core/binary.h"
#include "base/core/files.h"

namespace fulmen::detail {

std::int64_t fingerprint_of_tensors(Value value) {
  constexpr std::int64_t most_converted = 1 << 20;
  std::map<std::string, std::vector<at::Tensor>> moments;  // By device and type, so that each is read once.
  value.for_each_tensor([&](const at::Tensor& tensor) {
    if (tensor.layout() != at::kStrided || tensor.is_meta() || tensor.is_quantized() ||
        is_packed(tensor.scalar_type()))
      return;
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
  std::uint32_t checksum = 0;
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
