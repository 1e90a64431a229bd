#include "frontends/command/inspect.h"

#include <iostream>

#include <fulmen/checkpoint/weights.h>
#include <fulmen/data/arrays.h>

#include "base/core/files.h"
#include "base/core/text.h"
#include "compute/exported/archive.h"
#include "compute/exported/program.h"

namespace fulmen::detail {
namespace {

constexpr std::size_t line_width = 100;

void print(const std::string& name, const Value& value, std::size_t indent, bool all) {
  const std::string start = std::string(indent, ' ') + printable(name) + ":";
  const std::string line = printable(concat(value));
  const bool nested = value.is<Value::Dict>() || value.is<Value::List>() || value.is<Value::Tuple>();
  const bool internal = name == "loops" || name == "resume" || name == "state";
  if (!nested || start.size() + line.size() < line_width) {
    std::cout << start << ' ' << line << '\n';
  } else if (internal && !all) {
    std::cout << start << " (--all shows it)\n";
  } else if (std::cout << start << '\n'; value.is<Value::Dict>()) {
    for (const auto& [key, item] : value.as_dict()) print(plain_text(key), item, indent + 2, all);
  } else {
    for (std::size_t i = 0; const Value& item : value.as_list()) {
      print(std::to_string(i++), item, indent + 2, all);
    }
  }
}

Value contents_to_show(const std::filesystem::path& path) {
  const std::string extension = extension_of(path);
  if (extension == ".npy") return read_npy(path);
  if (extension == ".npz") {
    Value::Dict arrays;
    for (const auto& array : read_npz(path)) arrays.emplace_back(array.key(), array.value());
    return arrays;
  }
  if (reading(path, [&] { return model_format(path); }) != ModelFormat::exported)
    return read_checkpoint(path);
  return reading(path, [&] { return describe_program(read_program(path, {})); });
}

}  // namespace

int inspect(std::vector<std::string_view> arguments) try {
  const bool all = std::erase(arguments, "--all") > 0;
  if (arguments.size() != 1 || arguments[0] == "--help" || arguments[0] == "-h") {
    std::cerr << "usage: fulmen inspect [--all] FILE\n"
              << "Prints what a .ckpt, .pt, .safetensors, .index.json, .pt2, .npy or .npz file holds.\n";
    return 2;
  }
  Value contents = contents_to_show(arguments[0]);
  print(std::string(arguments[0]), contents, 0, all);
  std::int64_t tensors = 0;
  std::int64_t elements = 0;
  contents.for_each_tensor([&](const at::Tensor& tensor) {
    ++tensors;
    elements += tensor.numel();
  });
  std::cout << tensors << " tensors, with " << elements << " elements\n";
  expect_output_written();
  return 0;
} catch (const std::exception& error) {
  std::cerr << "fulmen inspect: " << error.what() << '\n';
  return 1;
}

}  // namespace fulmen::detail
