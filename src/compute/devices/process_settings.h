#pragma once

#include <functional>
#include <vector>

#include <fulmen/trainer/options.h>

#include "distributed/comm/group.h"

namespace fulmen::detail {

/// Applies the options that are settings of the whole process, and undoes them when it ends.
class ProcessSettings {
 public:
  ProcessSettings(const TrainerOptions& options, Group& group);
  ProcessSettings(const ProcessSettings&) = delete;
  ProcessSettings& operator=(const ProcessSettings&) = delete;
  ~ProcessSettings();

 private:
  std::vector<std::function<void()>> undo_;
};

/// The signals that a fit with these options catches.
std::vector<int> signals_to_catch(const TrainerOptions& options);

}  // namespace fulmen::detail
