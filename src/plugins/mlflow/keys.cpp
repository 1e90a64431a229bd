#include "plugins/mlflow/keys.h"

#include <cctype>

#include <fulmen/core/error.h>

#include "base/core/random.h"

namespace fulmen::detail {
namespace {

constexpr std::size_t longest_key = 250;

std::string in_hex(unsigned char byte) {
  return concat('_', std::hex, std::uppercase, static_cast<int>(byte), '_');
}

}  // namespace

// MLflow also refuses what would not be a plain relative path.
std::string mlflow_key(const std::string& name) {
  std::string key;
  for (std::size_t i = 0; i < name.size(); ++i) {
    const auto c = static_cast<unsigned char>(name[i]);
    const bool starts_part = key.empty() || key.back() == '/';
    const bool separates = (c == '/' && i + 1 < name.size()) || c == '.';
    const bool fine = std::isalnum(c) != 0 || c >= 0x80 || c == '_' || c == '-' || c == ' ' || c == ':' ||
                      (separates && !starts_part);
    key += fine ? std::string(1, name[i]) : in_hex(c);
  }
  return key;
}

std::string plainest_key(const std::string& key) {
  std::string plain;
  for (const char c : key) {
    const auto byte = static_cast<unsigned char>(c);
    plain += byte >= 0x80 || c == ':' ? in_hex(byte) : std::string(1, c);
  }
  return plain.size() <= longest_key ? plain
                                     : concat(plain.substr(0, longest_key - 17), '_', std::hex, hash_of(key));
}

}  // namespace fulmen::detail
