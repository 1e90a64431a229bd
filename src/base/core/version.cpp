#include <fulmen/core/version.h>

namespace fulmen {

std::string_view version() {
  return FULMEN_VERSION;
}

}  // namespace fulmen
