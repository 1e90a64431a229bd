// fulmen-inspect FILE: prints what a checkpoint, a torch.save file or safetensors hold.
#include <iostream>
#include <string_view>

#include <fulmen/checkpoint/weights.h>

#include "core/text.h"

namespace {

using fulmen::Value;

constexpr std::size_t line_width = 100;

void print(const std::string& name, const Value& value, std::size_t indent, bool all) {
  const std::string start = std::string(indent, ' ') + fulmen::detail::printable(name) + ":";
  const std::string line = fulmen::detail::printable(fulmen::detail::concat(value));
  const bool nested = value.is<Value::Dict>() || value.is<Value::List>() || value.is<Value::Tuple>();
  const bool internal = name == "loops" || name == "resume" || name == "state";
  if (!nested || start.size() + line.size() < line_width) {
    std::cout << start << ' ' << line << '\n';
  } else if (internal && !all) {
    std::cout << start << " (--all shows it)\n";
  } else if (std::cout << start << '\n'; value.is<Value::Dict>()) {
    for (const auto& [key, item] : value.as_dict()) {
      print(fulmen::detail::plain_text(key), item, indent + 2, all);
    }
  } else {
    for (std::size_t i = 0; const Value& item : value.as_list()) {
      print(std::to_string(i++), item, indent + 2, all);
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string_view> arguments(argv + 1, argv + argc);
  const bool all = std::erase(arguments, "--all") > 0;
  if (arguments.size() != 1 || arguments[0] == "--help" || arguments[0] == "-h") {
    std::cerr << "usage: fulmen-inspect [--all] FILE\nPrints what a .ckpt, .pt, .safetensors or .index.json "
                 "file holds.\n";
    return 2;
  }
  Value contents = fulmen::read_checkpoint(arguments[0]);
  print(std::string(arguments[0]), contents, 0, all);
  std::int64_t tensors = 0;
  std::int64_t elements = 0;
  contents.for_each_tensor([&](const at::Tensor& tensor) {
    ++tensors;
    elements += tensor.numel();
  });
  std::cout << tensors << " tensors, with " << elements << " elements\n";
} catch (const std::exception& error) {
  std::cerr << "fulmen-inspect: " << error.what() << '\n';
  return 1;
}
