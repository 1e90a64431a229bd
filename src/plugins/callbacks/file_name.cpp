#include "plugins/callbacks/file_name.h"

#include <algorithm>
#include <iomanip>

#ifndef FMT_HEADER_ONLY
#define FMT_HEADER_ONLY
#endif
#include <fmt/format.h>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

constexpr std::size_t longest_name = 230;  // File systems allow 255 bytes, and a suffix or two may follow.

bool is_counter(const std::string& name) {
  return name == "epoch" || name == "step";
}

std::string format_field(const std::string& name, const std::string& format, double value) {
  if (format.empty()) return is_counter(name) ? concat(std::llround(value)) : number_text(value);
  const std::string pattern = "{:" + format + "}";
  const bool whole = format.back() == 'd' ||
                     (is_counter(name) && std::isalpha(static_cast<unsigned char>(format.back())) == 0);
  if (whole && !std::isfinite(value)) return number_text(value);
  return whole ? fmt::format(fmt::runtime(pattern), std::llround(value))
               : fmt::format(fmt::runtime(pattern), value);
}

}  // namespace

FileNameTemplate::FileNameTemplate(const std::string& text) {
  const auto refuse = [&](const auto&... why) {
    return Error("ModelCheckpoint: filename is ", std::quoted(text), "; ", why...);
  };
  if (text.empty()) throw refuse("it must not be empty");
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '/') throw refuse("it must be one name, so put folders in dirpath");
    if (text[at] != '{' && text[at] != '}') {
      rest_ += text[at];
      continue;
    }
    const std::size_t close = text.find_first_of("{}", at + 1);
    if (text[at] == '}' || close == std::string::npos || text[close] == '{' || close == at + 1) {
      throw refuse("each { needs a name and a }");
    }
    const std::string field = text.substr(at + 1, close - at - 1);
    const std::size_t colon = std::min(field.rfind(':'), field.size());
    const Field& added =
        fields_.emplace_back(Field{.before = std::exchange(rest_, {}),
                                   .name = field.substr(0, colon),
                                   .format = field.substr(std::min(colon + 1, field.size()))});
    try {
      const auto digits =
          std::ranges::count_if(added.format, [](unsigned char c) { return std::isdigit(c); });
      if (digits > 4 || format_field(added.name, added.format, 0).size() > longest_name) {
        throw fmt::format_error("too long");
      }
    } catch (const fmt::format_error&) {
      throw refuse(std::quoted(added.format), " is not a format such as 04d, .2f or .1e");
    }
    at = close;
  }
  if (!rest_.ends_with(".ckpt")) rest_ += ".ckpt";
}

std::vector<std::string> FileNameTemplate::metrics() const {
  std::vector<std::string> names;
  for (const Field& field : fields_) {
    if (!is_counter(field.name)) names.push_back(field.name);
  }
  return names;
}

std::string FileNameTemplate::fill(std::int64_t epoch, std::int64_t step, const Metrics& metrics,
                                   bool insert_names) const {
  std::string name;
  for (const Field& field : fields_) {
    const auto counter = static_cast<double>(field.name == "epoch" ? epoch : step);
    const double value = is_counter(field.name) ? counter : metrics.at(field.name, "ModelCheckpoint");
    name +=
        field.before + (insert_names ? field.name + "=" : "") + format_field(field.name, field.format, value);
  }
  name = printable(name + rest_);
  std::ranges::replace_if(name, [](char c) { return c == '/' || c == '\\' || c == '?'; }, '_');
  if (name.size() > longest_name) {
    throw Error("ModelCheckpoint: the name ", std::quoted(name), " is over ", longest_name,
                " bytes; shorten filename");
  }
  return name;
}

}  // namespace fulmen::detail
