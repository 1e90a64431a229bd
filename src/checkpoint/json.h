#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

// As much JSON as safetensors needs. It is here so that the library needs nothing but LibTorch.
namespace fulmen::detail {

/// Reads values in the order in which they stand. Each call throws if something else comes next.
class JsonReader {
 public:
  explicit JsonReader(std::string_view json);

  /// Calls `member` with each name; it must read or skip the value.
  void object(const std::function<void(const std::string&)>& member);
  std::string text();
  /// An array of whole numbers, none below 0.
  std::vector<std::int64_t> sizes();
  void skip();
  /// Only blanks may be left.
  void finish();

 private:
  void items(char open, char close, const std::function<void()>& item);
  /// The next character that is not blank, or 0 at the end.
  char peek();
  char take();
  void expect(char wanted);
  std::uint32_t code_point();
  std::uint32_t code_unit();

  std::string_view rest_;
  int depth_ = 0;
};

/// `text` as a JSON string.
std::string json_text(std::string_view text);

}  // namespace fulmen::detail
