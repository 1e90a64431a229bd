#pragma once

#include <functional>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include <fulmen/core/value.h>

namespace fulmen::detail {

/// The keys that lead to a value. An item of an array has the key "".
using JsonPath = std::vector<std::string>;
using JsonVisitor = std::function<void(const JsonPath&, const nlohmann::json&)>;

/// Visits each value in order; an object or an array comes empty, before its items. No tree is built, so a
/// bad file is refused at its first fault, and what the visitor ignores takes no memory.
void visit_json(std::string text, const JsonVisitor& visit);

/// The whole tree, after the checks of `visit_json`.
nlohmann::json parse_json(std::string_view text);

/// A number that is not finite becomes null, and a tensor its number or its description.
nlohmann::ordered_json to_json(const Value& value);
Value from_json(const nlohmann::json& json);
/// Broken UTF-8 becomes the replacement character.
std::string dump_json(const nlohmann::ordered_json& json, int indent = -1);

/// `text` as a JSON string.
std::string json_text(const std::string& text);

}  // namespace fulmen::detail
