#ifndef USE_C10D_GLOO
#define USE_C10D_GLOO
#endif
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <fulmen/core/error.h>

#include "core/messages.h"
#include "core/resources.h"
#include "distributed/backends.h"

namespace fulmen::detail {

Backend make_gloo(const Store& store, const Placement& place, const std::string& address,
                  const std::string& network_interface) {
  using c10d::ProcessGroupGloo;
  // The group keeps the time, as some waits have no limit.
  const auto options = ProcessGroupGloo::Options::create(std::chrono::days(365));
  try {
    options->devices.push_back(network_interface.empty()
                                   ? ProcessGroupGloo::createDeviceForHostname(address)
                                   : ProcessGroupGloo::createDeviceForInterface(network_interface));
  } catch (const std::exception& error) {
    if (with_limit(error.what()) != error.what()) throw;  // The interface is not at fault.
    throw Error(
        "cannot use ", network_interface.empty() ? address : "the network interface " + network_interface,
        "; set network_interface to one that `ip address` lists (", describe(std::current_exception()), ")");
  }
  return c10::make_intrusive<ProcessGroupGloo>(store, place.rank, place.world_size, options);
}

}  // namespace fulmen::detail
