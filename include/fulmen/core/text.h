#pragma once

#include <string>
#include <string_view>

namespace fulmen::detail {

/// The shortest text that reads back as `number`, as Python prints it: "0.1", "3.0", "1e-05", "nan".
std::string number_text(double number);

bool is_utf8(std::string_view text);

}  // namespace fulmen::detail
