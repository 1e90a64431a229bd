#include "frontends/config/config_file.h"

#include <cerrno>
#include <fstream>

#include <fulmen/core/error.h>

#include "base/core/files.h"

namespace fulmen::detail {

Value read_config(const std::filesystem::path& path) {
  expect_local(path);
  std::ifstream file(path, std::ios::binary);
  if (!file) throw Error(std::generic_category().message(errno));
  if (std::filesystem::is_directory(path)) throw Error("it is a folder");
  std::string text(most_config_bytes + 1, '\0');
  text.resize(static_cast<std::size_t>(file.read(text.data(), std::ssize(text)).gcount()));
  for (std::size_t tab = text.find("\n\t"); tab != std::string::npos; tab = text.find("\n\t", tab + 1)) {
    const std::size_t next = text.find_first_not_of(" \t\r", tab + 1);
    if (next == std::string::npos || text[next] == '\n' || text[next] == '#') continue;
    throw Error("line ", std::count(text.begin(), text.begin() + static_cast<std::ptrdiff_t>(tab), '\n') + 2,
                " is indented with a tab; use spaces");
  }
  const std::size_t second_document = text.find("\n---", text.find(':'));
  if (second_document != std::string::npos && text.find(':', second_document) != std::string::npos) {
    throw Error("it holds several YAML documents; pass each as a --config of its own");
  }
  Value config = parse_yaml(text);
  if (!config.is_none() && !config.is<Value::Dict>()) {
    throw Error("it must be a mapping, with keys such as trainer, model and data");
  }
  return config;
}

}  // namespace fulmen::detail
