#include "frontends/c/optional_parts.h"

extern "C" fulmen::detail::ListKinds* const mlflow_kinds_for_fulmen = &fulmen::detail::mlflow_kinds;
