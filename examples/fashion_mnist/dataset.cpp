#include "fashion_mnist/dataset.h"

#include <algorithm>
#include <array>
#include <memory>
#include <vector>
#include <zlib.h>

#include <fulmen/core/error.h>

namespace fashion {
namespace {

namespace fs = std::filesystem;
using fulmen::Error;

constexpr std::int64_t most_items = 1'000'000;

/// Also finds "train-images.idx3-ubyte", as some archives and browsers name it.
fs::path find_file(const fs::path& folder, const std::string& name) {
  if (!fs::is_directory(folder)) {
    throw Error("the data folder ", folder, " does not exist; name one that holds ", name);
  }
  for (const auto& entry : fs::directory_iterator(folder)) {
    std::string found = entry.path().filename();
    std::ranges::transform(found, found.begin(),
                           [](unsigned char c) { return c == '.' ? '-' : std::tolower(c); });
    if (entry.is_regular_file() && (found == name || found == name + "-gz")) return entry.path();
  }
  throw Error("the data folder ", folder, " has neither ", name, " nor ", name, ".gz");
}

/// An IDX file holds two zeros, 8 for bytes, the number of dimensions, each size in 32 big-endian bits, and
/// the data.
torch::Tensor read_idx(const fs::path& path, std::vector<std::int64_t> shape) {
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw Error("cannot open ", path);
  const auto truncated = [&] {
    return Error("the file ", path, " is truncated or damaged; download it again");
  };
  const auto number = [&] {
    std::array<std::uint8_t, 4> bytes{};
    if (gzfread(bytes.data(), bytes.size(), 1, file.get()) != 1) throw truncated();
    std::int64_t value = 0;
    for (const std::uint8_t byte : bytes) value = (value * 256) + byte;
    return value;
  };

  if (number() != 0x801 + std::ssize(shape)) {
    throw Error("the file ", path, " is not the kind of IDX file that its name says");
  }
  const std::int64_t count = number();
  if (count == 0 || count > most_items) {
    throw Error("the file ", path, " claims ", count, " items; it must have from 1 to ", most_items);
  }
  for (const std::int64_t size : shape) {
    if (number() != size) throw Error("the file ", path, " does not hold images of 28 by 28");
  }
  shape.insert(shape.begin(), count);
  // Asking for a byte more makes zlib go on to its checksum.
  const std::int64_t size = c10::multiply_integers(shape);
  const torch::Tensor bytes = torch::empty({size + 1}, torch::kByte);
  const std::size_t got = gzfread(bytes.data_ptr(), 1, bytes.nbytes(), file.get());
  int status = Z_OK;
  gzerror(file.get(), &status);
  if (std::cmp_not_equal(got, size) || status != Z_OK) throw truncated();
  return bytes.narrow(0, 0, size).view(shape);
}

}  // namespace

fs::path bundled_data() {
  return BUNDLED_DATA;
}

torch::data::Example<> read_split(const fs::path& folder, const std::string& split) {
  const torch::Tensor images = read_idx(find_file(folder, split + "-images-idx3-ubyte"), {28, 28});
  const fs::path label_file = find_file(folder, split + "-labels-idx1-ubyte");
  const torch::Tensor labels = read_idx(label_file, {}).to(torch::kLong);
  if (labels.size(0) != images.size(0)) {
    throw Error("the file ", label_file, " has ", labels.size(0), " labels for ", images.size(0), " images");
  }
  if (labels.max().item<int>() > 9) {
    throw Error("the file ", label_file, " has the label ", labels.max().item<int>(),
                "; the classes are 0 to 9");
  }
  return {images.unsqueeze(1).to(torch::kFloat).div_(255).sub_(0.286).div_(0.353), labels};
}

}  // namespace fashion
