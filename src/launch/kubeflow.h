#pragma once

#include <optional>
#include <string>

// Kubeflow starts one process in each pod, and means its PET_ variables for a torchrun there.
namespace fulmen::detail {

struct Pods {
  int count = 1;
  int own = 0;
  /// In each pod. Empty means one for each device.
  std::optional<int> ranks = std::nullopt;
};

/// Empty unless this process is to start its pod's ranks.
std::optional<Pods> detect_pods();

/// Where rank 0 is, by MASTER_ADDR or by Kubeflow's name for it.
std::optional<std::string> master_address();

}  // namespace fulmen::detail
