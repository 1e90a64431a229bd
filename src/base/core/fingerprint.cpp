#include "base/core/fingerprint.h"

#include <map>

#include <ATen/ATen.h>

#include <fulmen/core/error.h>

#include "base/core/binary.h"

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

}  // namespace fulmen::detail
