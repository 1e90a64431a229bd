#include <algorithm>
#include <cstdlib>
#include <iomanip>
#include <numeric>

#include <fulmen/cli/binding.h>

#include "base/core/environment.h"
#include "base/core/text.h"
#include "frontends/config/config_file.h"
#include "frontends/config/sections.h"

namespace fulmen::detail {
namespace {

[[noreturn]] void refuse(const Value& given, std::string_view expected) {
  const std::string shown = given.is_none() ? "empty" : printable(concat(given));
  throw Error("is ", shown.substr(0, 80), shown.size() > 80 ? "..." : "", "; it must be ", expected);
}

std::string normalized(std::string text) {
  std::ranges::replace(text, '-', '_');
  return detail::lower_case(std::move(text));
}

/// Empty for anything but a scalar.
std::string scalar(const Value& given) {
  return given.is<std::string>() ? given.as_string() : "";
}

template <class Number>
std::optional<Number> number_in(std::string text) {
  std::erase(text, '_');
  if (text.starts_with('+')) text.erase(0, 1);
  if (normalized(text).ends_with(".inf") || normalized(text) == ".nan") text.erase(text.find('.'), 1);
  return parse_number<Number>(text);
}

/// "x" of "name(x)".
std::optional<std::string> argument_of(const std::string& name, const std::string& text) {
  if (!normalized(text).starts_with(name + "(") || !text.ends_with(')')) return std::nullopt;
  return text.substr(name.size() + 1, text.size() - name.size() - 2);
}

std::size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      diagonal =
          std::exchange(row[i], std::min({row[i] + 1, row[i - 1] + 1, diagonal + (c == b[i - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

/// `change` after the entries of `present`, so that a dotted name leaves the others as they are.
Value added_to(const Value& present, const Value& change) {
  if (!present.is<Value::Dict>()) return change;
  Value::Dict entries = parse_yaml(yaml_text(present)).as_dict();
  std::ranges::copy(change.as_dict(), std::back_inserter(entries));
  return entries;
}

Value structure(const Value& given) {
  const std::string text = scalar(given);
  return text.starts_with('[') || text.starts_with('{') ? parse_yaml(text) : given;
}

}  // namespace

std::size_t find_name(const std::string& given, const std::vector<std::string>& names,
                      const std::string& path) {
  const std::string wanted = normalized(given.substr(0, 100));
  const auto exact = std::ranges::find(names, given);
  if (exact != names.end()) return static_cast<std::size_t>(exact - names.begin());
  const auto nearest = std::ranges::min_element(
      names, {}, [&](const std::string& name) { return edit_distance(wanted, normalized(name)); });
  const std::size_t distance =
      nearest == names.end() ? SIZE_MAX : edit_distance(wanted, normalized(*nearest));
  if (distance == 0) return static_cast<std::size_t>(nearest - names.begin());
  const std::string start = concat(std::quoted(printable(path + given.substr(0, 100))), " is not known; ");
  if (distance <= std::max<std::size_t>(2, wanted.size() / 3)) {
    throw Error(start, "did you mean ", std::quoted(path + *nearest), '?');
  }
  throw Error(start, names.size() > 16 ? "--help lists the options"
                                       : "the choices are: " + join(names, names.size()));
}

bool is_null(const Value& given) {
  const std::string text = normalized(scalar(given));
  return given.is_none() || text == "null" || text == "none" || text == "~";
}

bool parse_bool(const Value& given) {
  const std::string text = normalized(scalar(given));
  if (text == "true" || text == "yes" || text == "on" || text == "1") return true;
  if (text == "false" || text == "no" || text == "off" || text == "0") return false;
  refuse(given, "true or false");
}

std::int64_t parse_integer(const Value& given, std::int64_t least, std::int64_t most) {
  std::optional<std::int64_t> number = number_in<std::int64_t>(scalar(given));
  const double real = number_in<double>(scalar(given)).value_or(0.5);
  if (!number && real == std::floor(real) && std::abs(real) < 1e15) {
    number = static_cast<std::int64_t>(real);  // As in 1e5.
  }
  if (!number) refuse(given, "a whole number");
  if (*number < least || *number > most) refuse(given, concat("from ", least, " to ", most));
  return *number;
}

double parse_real(const Value& given) {
  const std::optional<double> number = number_in<double>(scalar(given));
  if (!number) refuse(given, "a number, such as 0.001 or 1e-3");
  return *number;
}

std::string parse_text(const Value& given) {
  if (!given.is<std::string>() && !given.is_none()) refuse(given, "text; put it in quotes");
  return scalar(given);
}

std::filesystem::path parse_path(const Value& given) {
  const std::string text = parse_text(given);
  const std::optional<std::string> home = detail::variable("HOME");
  // No shell expands the tilde of --data.dir=~/data.
  return home && text.starts_with("~/") ? *home + text.substr(1) : text;
}

std::size_t parse_choice(const Value& given, const std::vector<std::string>& names) {
  const auto found = std::ranges::find(names, normalized(scalar(given)), normalized);
  if (found == names.end()) refuse(given, "one of " + join(names, names.size()));
  return static_cast<std::size_t>(found - names.begin());
}

std::chrono::duration<double> parse_duration(const Value& given) {
  constexpr std::array<double, 4> units = {1, 60, 3600, 86400};
  const char* expected = "seconds, a number with s, m, h or d, or DD:HH:MM:SS";
  std::string text = scalar(given);
  double seconds = 0;
  if (const std::size_t unit = text.empty() ? std::string::npos : std::string_view("smhd").find(text.back());
      unit != std::string::npos) {
    const std::optional<double> number = number_in<double>(text.substr(0, text.size() - 1));
    if (!number) refuse(given, expected);
    return std::chrono::duration<double>(*number * units.at(unit));
  }
  for (const double unit : units) {
    const std::size_t colon = text.rfind(':');
    const std::optional<double> number = number_in<double>(text.substr(colon + 1));
    if (!number) break;
    seconds += *number * unit;
    if (colon == std::string::npos) return std::chrono::duration<double>(seconds);
    text.resize(colon);
  }
  refuse(given, expected);
}

BatchAmount parse_amount(const Value& given) {
  const std::string text = scalar(given);
  if (const auto count = number_in<std::int64_t>(argument_of("batches", text).value_or(text))) {
    return batches(*count);
  }
  if (const auto share = number_in<double>(argument_of("fraction", text).value_or(text))) {
    return fraction(*share);
  }
  refuse(given, "a number of batches, such as 100, or a fraction, such as 0.25 or 1.0");
}

BatchInterval parse_interval(const Value& given) {
  const std::string text = scalar(given);
  const bool is_time =
      text.find(':') != std::string::npos ||
      (!text.empty() && std::string_view("smhd").find(text.back()) != std::string_view::npos);
  return is_time ? BatchInterval(parse_duration(given)) : BatchInterval(parse_amount(given));
}

Value show_interval(const BatchInterval& interval) {
  return interval.time() ? Value(number_text(interval.time()->count()) + 's') : show<BatchAmount>(interval);
}

Monitor parse_monitor(const Value& given) {
  if (const auto name = argument_of("minimize", scalar(given))) return minimize(*name);
  if (const auto name = argument_of("maximize", scalar(given))) return maximize(*name);
  refuse(given, "minimize(NAME) or maximize(NAME)");
}

Devices parse_devices(const Value& given) {
  const std::string text = normalized(scalar(given));
  if (is_null(given) || text == "auto") return {};
  if (text == "all") return Devices::all();
  if (const auto count = number_in<int>(scalar(given))) return *count;
  if (text.find(',') != std::string::npos && !text.starts_with('[')) {
    return parse<std::vector<int>>("[" + text + "]");
  }
  if (!structure(given).is<Value::List>()) refuse(given, "a count, a list such as [0, 2], or all");
  return parse<std::vector<int>>(given);
}

Value::List parse_list(const Value& given) {
  const Value list = structure(given);
  if (!list.is<Value::List>() && !list.is_none()) refuse(given, "a list, such as [1, 2]");
  return list.is_none() ? Value::List() : list.as_list();
}

NameList parse_names(const Value& given) {
  if (given.is<Value::List>() || given.is_none() || parse_text(given).starts_with('['))
    return {parse<std::vector<std::string>>(given)};
  return {{parse_text(given)}};
}

Value::Dict parse_map(const Value& given) {
  const Value map = structure(given);
  if (!map.is<Value::Dict>() && !map.is_none()) refuse(given, "a mapping, such as {name: value}");
  return map.is_none() ? Value::Dict() : map.as_dict();
}

std::pair<std::string, Value> split_key(const std::string& key, const Value& value) {
  const std::size_t dot = key.find('.');
  if (dot == std::string::npos) return {key, value};
  return {key.substr(0, dot), Value::Dict{{key.substr(dot + 1), value}}};
}

void apply_options(const std::vector<Binding>& members, const Value& given, const std::string& path) {
  std::vector<std::string> names;
  std::ranges::transform(members, std::back_inserter(names), &Binding::name);
  for (const auto& entry : given.as_dict()) {
    const auto [key, value] = split_key(entry.first.as_string(), entry.second);
    const Binding& member = members[find_name(key, names, path)];
    Value::Dict inner;
    try {
      if (member.set) {
        const bool dotted = key != entry.first.as_string();
        member.set(dotted && member.has_parts ? added_to(member.get(), value) : value);
      } else {
        inner = parse_map(value);
      }
    } catch (const Error& error) {
      const std::string_view message = error.what();
      if (message.starts_with("is ")) throw Error(path + member.name, ' ', message);
      if (message.find(path + member.name + ".") != std::string_view::npos) throw;
      throw Error(path + member.name, ": ", message);
    }
    apply_options(member.members, inner, path + member.name + ".");
  }
}

Value show_members(const std::vector<Binding>& members) {
  Value::Dict shown;
  for (const Binding& member : members) {
    shown.emplace_back(member.name, member.get ? member.get() : show_members(member.members));
  }
  return shown;
}

}  // namespace fulmen::detail
