#pragma once

#include "frontends/config/config_file.h"
#include "frontends/config/sections.h"

// libfulmen_c needs only LibTorch. What needs another library is a module in the folder "fulmen" beside it,
// which is loaded when a config asks for it. Each module has a pointer to one function.
namespace fulmen::detail {

using ParseYaml = decltype(parse_yaml);
using ListKinds = decltype(mlflow_kinds);

}  // namespace fulmen::detail
