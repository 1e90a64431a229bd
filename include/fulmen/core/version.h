#pragma once

#include <string_view>

namespace fulmen {

/// The release of Fulmen that the program is linked with, as "MAJOR.MINOR.PATCH".
std::string_view version();

}  // namespace fulmen
