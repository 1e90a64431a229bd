#include <iomanip>
#include <set>
#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/yaml.h>

#include <fulmen/core/error.h>

#include "frontends/config/config_file.h"

namespace fulmen::detail {
namespace {

constexpr int most_levels = 32;
constexpr std::size_t most_values = 100'000;

[[noreturn]] void too_deep() {
  throw Error("it is nested past the limit of ", most_levels, " levels");
}

/// Aliases count each time that they are used.
struct Budget {
  std::size_t values = 0;
  std::size_t bytes = 0;
};

Value convert(const YAML::Node& node, int depth, Budget& used) {
  if (depth > most_levels) too_deep();
  used.bytes += node.Scalar().size();
  if (++used.values > most_values || used.bytes > 4 * most_config_bytes) {
    throw Error("it unfolds past the limit of ", most_values, " values or 4 MiB");
  }
  if (node.IsScalar()) return node.Scalar();
  if (node.IsSequence()) {
    Value::List items;
    for (const YAML::Node& item : node) items.push_back(convert(item, depth + 1, used));
    return items;
  }
  if (!node.IsMap()) return {};
  Value::Dict entries;
  Value::List merged;
  std::set<std::string> keys;
  for (const auto& entry : node) {
    const std::string& key = entry.first.Scalar();
    Value item = convert(entry.second, depth + 1, used);
    if (!keys.insert(key).second) {
      throw Error("line ", entry.first.Mark().line + 1, " sets ", std::quoted(key),
                  " a second time; keep one");
    }
    if (key == "<<") {
      merged = item.is<Value::List>() ? item.as_list() : Value::List{item};
      if (!std::ranges::all_of(merged, &Value::is<Value::Dict>))
        throw Error("line ", entry.first.Mark().line + 1,
                    " merges something that is no section; give << the alias of one, or a list of those");
    } else {
      entries.emplace_back(key, std::move(item));
    }
  }
  for (const Value& section : merged) {
    for (const auto& entry : section.as_dict()) {
      if (keys.insert(entry.first.as_string()).second) entries.push_back(entry);
    }
  }
  return entries;
}

// yaml-cpp scans a whole run of brackets before its own guard sees any.
void expect_few_open_brackets(const std::string& text) {
  int open = 0;
  for (const char c : text) {
    open += (c == '[' || c == '{' ? 1 : 0) - ((c == ']' || c == '}') && open > 0 ? 1 : 0);
    if (open > 1000) too_deep();
  }
}

const char* likely_cause(const std::string& text) {
  if (text.find("```") != std::string::npos) return "; remove the ``` lines around it";
  if (text.find("\u00a0") != std::string::npos) return "; it has no-break spaces, so type those again";
  if (text.find('\r') != std::string::npos && text.find('\n') == std::string::npos) {
    return "; its lines end in CR, so save it with LF";
  }
  return "";
}

}  // namespace

Value parse_yaml(const std::string& text) {
  if (text.size() > most_config_bytes) throw Error("it is past the limit of 1 MiB");
  expect_few_open_brackets(text);
  try {
    Budget used;
    return convert(YAML::Load(text), 0, used);
  } catch (const YAML::DeepRecursion&) {
    too_deep();
  } catch (const YAML::Exception& error) {
    throw Error("line ", error.mark.line + 1, " is not valid YAML: ", error.msg, likely_cause(text));
  }
}

}  // namespace fulmen::detail
