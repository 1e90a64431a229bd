#include "distributed/launch/kubeflow.h"

#include <iomanip>

#include <fulmen/core/options.h>

#include "base/core/environment.h"
#include "base/core/text.h"
#include "distributed/launch/cores.h"

namespace fulmen::detail {
namespace {

/// "2" or "2:2".
int pod_count(const std::string& text) {
  const std::size_t colon = text.find(':');
  const std::optional<int> count = parse_number<int>(text.substr(0, colon));
  OptionCheck("the environment")
      .that(count >= 1 && (colon == std::string::npos || count == parse_number<int>(text.substr(colon + 1))),
            "PET_NNODES", std::quoted(text),
            "one number of nodes, from 1 up, unless torchrun --no-python starts the program");
  return count.value_or(1);
}

std::optional<int> ranks_in_each_pod() {
  const std::string text = lower_case(variable("PET_NPROC_PER_NODE").value_or("1"));
  if (text == "auto" || text == "gpu" || text == "xpu") return std::nullopt;
  if (text == "cpu") return usable_cores();
  const std::optional<int> ranks = parse_number<int>(text);
  OptionCheck("the environment")
      .that(ranks >= 1, "PET_NPROC_PER_NODE", std::quoted(text), "1 or more, auto, cpu or gpu");
  return ranks;
}

}  // namespace

std::optional<Pods> detect_pods() {
  const std::optional<std::string> nodes = variable("PET_NNODES");
  if (!nodes || variable("LOCAL_RANK"))
    return std::nullopt;  // With that, a launcher in the pod has started this process.
  const int count = pod_count(*nodes);
  // The older operator sets these too, as the pod's number and the number of all ranks. They serve if a pod
  // is one rank.
  if (variable("RANK") && number_variable("WORLD_SIZE") == count &&
      variable("PET_NPROC_PER_NODE").value_or("1") == "1")
    return std::nullopt;
  const std::optional<int> own = number_variable("PET_NODE_RANK");
  if (!own && count > 1) {
    throw Error("PET_NNODES is ", count,
                ", but PET_NODE_RANK is not set; set it, or start the program with torchrun --no-python");
  }
  OptionCheck("the environment")
      .that(own.value_or(0) >= 0 && own.value_or(0) < count, "PET_NODE_RANK", own.value_or(0),
            concat("from 0 to ", count - 1));
  return Pods{.count = count, .own = own.value_or(0), .ranks = ranks_in_each_pod()};
}

std::string job_variable(const std::string& name, const std::optional<Pods>& pods) {
  const std::string own = "PET_" + name;
  return pods && variable(own.c_str()) ? own : name;
}

std::optional<std::string> master_address(const std::optional<Pods>& pods) {
  const std::optional<std::string> address = variable(job_variable("MASTER_ADDR", pods).c_str());
  // The older operator tells its first pod "localhost", although the others are on other machines.
  const std::string pod = variable("HOSTNAME").value_or("");
  const bool is_first_pod =
      variable("KUBERNETES_SERVICE_HOST") && pod.ends_with("-master-0") && !variable("LOCAL_RANK");
  return is_first_pod && address == "localhost" ? "0.0.0.0" : address;
}

}  // namespace fulmen::detail
