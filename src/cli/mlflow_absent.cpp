#include "cli/sections.h"

namespace fulmen::detail {

std::vector<Kind> mlflow_kinds() {
  return {};
}

}  // namespace fulmen::detail
