#include "frontends/config/sections.h"

namespace fulmen::detail {

std::vector<ComponentKind> mlflow_kinds() {
  return {};
}

}  // namespace fulmen::detail
