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

/// `name`, or in pods Kubeflow's name for that variable, if that one is set.
std::string job_variable(const std::string& name, const std::optional<Pods>& pods);

/// Where rank 0 is, by MASTER_ADDR or by Kubeflow's name for it.
std::optional<std::string> master_address(const std::optional<Pods>& pods);

}  // namespace fulmen::detail
