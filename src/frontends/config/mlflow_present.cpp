#include <fulmen/loggers/mlflow_logger.h>

#include "frontends/config/sections.h"

namespace fulmen::detail {

std::vector<ComponentKind> mlflow_kinds() {
  return {FULMEN_KIND(MLFlowLogger, FULMEN_OPTION(close_timeout), FULMEN_OPTION(experiment_name),
                      FULMEN_OPTION(max_queue), FULMEN_OPTION(run_name), FULMEN_OPTION(tracking_uri))};
}

}  // namespace fulmen::detail
