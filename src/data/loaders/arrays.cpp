#include <algorithm>
#include <iomanip>

#include <torch/types.h>

#include <fulmen/data/arrays.h>

#include "base/core/text.h"
#include "base/formats/mapped_files.h"
#include "base/formats/npy.h"
#include "base/formats/tensors.h"
#include "base/formats/zip.h"

namespace fulmen {
namespace {

constexpr std::uint64_t mapped_from = 16U << 20U;

}  // namespace

at::Tensor read_npy(const std::filesystem::path& path) {
  return detail::reading(path, [&] {
    const detail::InputFile file(path);
    return detail::npy_array(file.size() < mapped_from ? detail::read_memory(file, 0, file.size())
                                                       : detail::map_and_watch(file, path));
  });
}

StateDict read_npz(const std::filesystem::path& path, const std::vector<std::string>& names) {
  return detail::reading(path, [&] {
    const detail::InputFile file(path);
    if (file.start().starts_with(detail::npy_magic)) throw Error("it is a single array; use read_npy");
    if (!file.start().starts_with("PK")) throw Error("it was not written by numpy.savez");
    detail::ZipReader zip(file, detail::ZipKind::plain);
    StateDict arrays;
    std::vector<std::string> present;
    for (const std::string& record : zip.names()) {
      const std::string name = record.ends_with(".npy") ? record.substr(0, record.size() - 4) : record;
      present.push_back(name);
      if (!names.empty() && std::ranges::count(names, name) == 0) continue;
      try {
        if (arrays.contains(name)) throw Error("it is there twice");
        arrays.insert(name, detail::npy_array(zip.read(record)));
      } catch (const Error& error) {
        throw Error("its array ", std::quoted(detail::printable(name)), ": ", error.what());
      }
    }
    for (const std::string& name : names) {
      if (arrays.contains(name)) continue;
      throw Error("it has no array ", std::quoted(name), " among (", detail::printable(detail::join(present)),
                  ")");
    }
    return arrays;
  });
}

void write_npz(const StateDict& arrays, const std::filesystem::path& path) {
  detail::AtomicFile file = detail::AtomicFile::create(path);
  detail::ZipWriter zip([&file](std::string_view bytes) { file.write(bytes); });
  for (const auto& array : arrays) {
    if (!array->defined()) throw Error("write_npz: ", std::quoted(array.key()), " is an undefined tensor");
    at::Tensor tensor = detail::plain_tensor(array.value()).cpu().contiguous();
    if (tensor.scalar_type() == at::kBFloat16) tensor = tensor.to(at::kFloat);
    zip.add(array.key() + ".npy", {detail::npy_header(tensor), detail::bytes_of(tensor)});
  }
  zip.finish();
  file.commit();
}

}  // namespace fulmen
