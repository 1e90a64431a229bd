#include "base/formats/npy.h"

#include <algorithm>
#include <iomanip>

#include <torch/types.h>

#include "base/core/text.h"
#include "base/formats/bytes.h"
#include "base/formats/dtypes.h"
#include "base/formats/limits.h"
#include "base/formats/tensors.h"

// The layout is that of numpy.lib.format.
namespace fulmen::detail {
namespace {

[[noreturn]] void bad_npy_header() {
  throw Error("it is damaged: its header makes no sense");
}

/// The header is a Python dictionary. This is all that follows `key` in it, without spaces.
std::string header_entry(std::string header, const std::string& key) {
  std::erase(header, ' ');
  std::ranges::replace(header, '"', '\'');
  const std::size_t found = header.find("'" + key + "':");
  if (found == std::string::npos) bad_npy_header();
  return header.substr(found + key.size() + 3);
}

std::vector<std::int64_t> npy_shape(const std::string& entry) {
  if (!entry.starts_with('(') || entry.find(')') == std::string::npos) bad_npy_header();
  std::istringstream items(entry.substr(1, entry.find(')') - 1));
  std::vector<std::int64_t> shape;
  for (std::string item; std::getline(items, item, ',');) {
    if (item.ends_with('L')) item.pop_back();  // Python 2 wrote that.
    const std::optional<std::int64_t> size = parse_number<std::int64_t>(item);
    if (!size) bad_npy_header();
    shape.push_back(*size);
  }
  return shape;
}

/// `entry` starts as in "'<f8'".
at::ScalarType npy_type(const std::string& entry) {
  if (entry.starts_with('[')) throw Error("it is a structured array; save each field as an array of its own");
  if (!entry.starts_with('\'') || entry.size() < 4) bad_npy_header();
  const std::string name = entry.substr(2, entry.find('\'', 2) - 2);
  if (const DtypeNames* dtype = find_dtype(&DtypeNames::numpy, name)) return dtype->type;
  if (name.starts_with('O')) {
    throw Error(
        "it is an object array, which only Python can unpickle; save numbers, as with astype(\"float32\")");
  }
  const char* kind = name.starts_with('U') || name.starts_with('S')   ? "text"
                     : name.starts_with('M') || name.starts_with('m') ? "dates or times"
                                                                      : "a type";
  throw Error("it is an array of ", kind, " (", std::quoted(printable(name)),
              "), which no tensor can hold; save numbers of up to 64 bits");
}

}  // namespace

at::Tensor npy_array(const at::Tensor& memory) {
  const std::string_view bytes = bytes_of(memory);
  if (bytes.starts_with("PK")) throw Error("it is an archive of arrays; use read_npz");
  if (!bytes.starts_with(npy_magic)) throw Error("it was not written by numpy.save");
  Cursor start{std::string(bytes.substr(npy_magic.size(), limits::npy_header + 6))};
  const int version = start.number<std::array<std::uint8_t, 2>>()[0];
  if (version < 1 || version > 3) throw Error("it has NumPy's format ", version, ", and Fulmen reads 1 to 3");
  const std::uint32_t length = version == 1 ? start.number<std::uint16_t>() : start.number<std::uint32_t>();
  if (length > limits::npy_header) {
    throw Error("its header of ", length, " bytes is past the limit of ", limits::npy_header);
  }
  const std::string header(start.take(length));
  const std::string description = header_entry(header, "descr");
  const at::ScalarType type = npy_type(description);
  const bool fortran = header_entry(header, "fortran_order").starts_with("True");
  std::vector<std::int64_t> shape = npy_shape(header_entry(header, "shape"));

  const std::uint64_t offset = npy_magic.size() + start.consumed();
  const std::uint64_t size = byte_size(shape, type);
  if (size > bytes.size() - offset) {
    throw Error("it is cut short: its shape ", at::IntArrayRef(shape), " needs ", size, " bytes, and it has ",
                bytes.size() - offset);
  }
  if (size < bytes.size() - offset) {
    throw Error("it has ", bytes.size() - offset - size,
                " bytes after its array; save several arrays with numpy.savez");
  }
  if (size == 0) return torch::empty(shape, type);

  at::Tensor elements = memory.slice(0, static_cast<std::int64_t>(offset));
  if (description[1] == '>') {
    const auto width = static_cast<std::int64_t>(c10::elementSize(c10::toRealValueType(type)));
    elements = elements.view({-1, width}).flip(1).flatten();
  } else if (offset % c10::elementSize(type) != 0) {
    elements = elements.clone();
  }
  if (!fortran) return elements.view(type).view(shape);
  std::ranges::reverse(shape);
  std::vector<std::int64_t> axes;
  for (std::int64_t axis = std::ssize(shape); axis-- > 0;) axes.push_back(axis);
  return elements.view(type).view(shape).permute(axes);
}

std::string npy_header(const at::Tensor& tensor) {
  const DtypeNames* dtype = find_dtype(&DtypeNames::type, tensor.scalar_type());
  if (dtype == nullptr || dtype->numpy.empty()) {
    throw Error("NumPy has no type for ", tensor_text(tensor), "; convert it to float32");
  }
  std::string text = concat("{'descr': '<", dtype->numpy, "', 'fortran_order': False, 'shape': (");
  for (const std::int64_t size : tensor.sizes()) text += concat(size, ", ");
  text += ")}";
  std::string header = concat(npy_magic, '\1', '\0');
  text.append(63 - ((header.size() + 2 + text.size()) % 64), ' ').push_back('\n');
  append_number(header, static_cast<std::uint16_t>(text.size()));
  return header + text;
}

}  // namespace fulmen::detail
