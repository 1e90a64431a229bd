#pragma once

#include <string>
#include <string_view>
#include <typeinfo>

#include <fulmen/core/value.h>

namespace fulmen::detail {

/// The shortest text that reads back as `number`, as Python prints it: "0.1", "3.0", "1e-05", "nan".
std::string number_text(double number);

bool is_utf8(std::string_view text);

/// Text that is safe to show: control characters and broken UTF-8 become "?".
std::string printable(std::string_view text);

/// A YAML document that reads back as `value`, with text always as text.
std::string yaml_text(const Value& value);

/// The name of a class without its namespaces or template arguments.
std::string class_name(const std::type_info& type);

}  // namespace fulmen::detail
