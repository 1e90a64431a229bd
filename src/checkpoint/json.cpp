#include "checkpoint/json.h"

#include <algorithm>
#include <charconv>
#include <iomanip>

#include <fulmen/core/error.h>

#include "checkpoint/bytes.h"
#include "checkpoint/limits.h"
#include "core/text.h"

namespace fulmen::detail {
namespace {

template <class... Parts>
[[noreturn]] void bad_json(const Parts&... fault) {
  throw Error("it is damaged: its JSON ", fault...);
}

}  // namespace

JsonReader::JsonReader(std::string_view json) : rest_(json) {
  if (!is_utf8(json)) bad_json("is not UTF-8");
}

char JsonReader::peek() {
  rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  return rest_.empty() ? '\0' : rest_.front();
}

char JsonReader::take() {
  if (rest_.empty()) bad_json("ends too early");
  return std::exchange(rest_, rest_.substr(1)).front();
}

void JsonReader::expect(char wanted) {
  if (peek() != wanted) bad_json("lacks a ", wanted, " before <", printable(rest_.substr(0, 20)), '>');
  take();
}

void JsonReader::items(char open, char close, const std::function<void()>& item) {
  if (++depth_ > limits::nesting) throw Error("it is nested past the limit of ", limits::nesting, " levels");
  expect(open);
  for (bool first = true; peek() != close; first = false) {
    if (!first) expect(',');
    item();
  }
  take();
  --depth_;
}

void JsonReader::object(const std::function<void(const std::string&)>& member) {
  items('{', '}', [&] {
    const std::string name = text();
    expect(':');
    member(name);
  });
}

std::uint32_t JsonReader::code_unit() {
  const std::string digits = {take(), take(), take(), take()};
  std::uint32_t unit = 0;
  if (std::from_chars(digits.data(), digits.data() + 4, unit, 16).ptr != digits.data() + 4) {
    bad_json("has a bad escape");
  }
  return unit;
}

std::uint32_t JsonReader::code_point() {
  const std::uint32_t first = code_unit();
  if (first < 0xd800 || first >= 0xe000) return first;
  const std::uint32_t second = first < 0xdc00 && take() == '\\' && take() == 'u' ? code_unit() : 0;
  if (second < 0xdc00 || second >= 0xe000) bad_json("has half a surrogate pair");
  return 0x10000 + ((first - 0xd800) << 10U) + (second - 0xdc00);
}

std::string JsonReader::text() {
  constexpr std::string_view escapes = "\"\\/bfnrt";
  constexpr std::string_view meanings = "\"\\/\b\f\n\r\t";
  expect('"');
  std::string read;
  for (char next = take(); next != '"'; next = take()) {
    if (next != '\\') {
      read += next;
    } else if (const char kind = take(); kind == 'u') {
      append_utf8(read, code_point());
    } else if (const std::size_t place = escapes.find(kind); place != std::string_view::npos) {
      read += meanings[place];
    } else {
      bad_json("has a bad escape");
    }
  }
  return read;
}

std::vector<std::int64_t> JsonReader::sizes() {
  std::vector<std::int64_t> numbers;
  items('[', ']', [&] {
    const bool negative = peek() == '-';
    const auto [end, error] =
        std::from_chars(rest_.data(), rest_.data() + rest_.size(), numbers.emplace_back());
    rest_.remove_prefix(static_cast<std::size_t>(end - rest_.data()));
    if (negative || error != std::errc() || peek() == '.') bad_json("has a size that is not a whole number");
  });
  return numbers;
}

void JsonReader::skip() {
  if (peek() == '{') {
    object([this](const std::string&) { skip(); });
  } else if (peek() == '[') {
    items('[', ']', [this] { skip(); });
  } else if (peek() == '"') {
    text();
  } else {  // A number, true, false or null.
    const std::size_t length = rest_.find_first_not_of("0123456789+-.Eaeflnrstu");
    if (length == 0) bad_json("lacks a value");
    rest_.remove_prefix(std::min(length, rest_.size()));
  }
}

void JsonReader::finish() {
  if (peek() != '\0' || !rest_.empty()) bad_json("goes on after its end");
}

std::string json_text(std::string_view text) {
  if (!is_utf8(text)) throw Error("the name ", std::quoted(printable(text)), " is not UTF-8; rename it");
  std::string quoted = "\"";
  for (const char c : text) {
    const int byte = static_cast<unsigned char>(c);
    const bool plain = byte >= ' ' && c != '"' && c != '\\';
    quoted += plain ? std::string(1, c) : concat("\\u", std::hex, std::setfill('0'), std::setw(4), byte);
  }
  return quoted + '"';
}

}  // namespace fulmen::detail
