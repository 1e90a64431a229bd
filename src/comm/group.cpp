#include "comm/group.h"

#include <algorithm>
#include <cstring>

#include <fulmen/distributed/job.h>

#include "comm/rendezvous.h"
#include "core/text.h"

namespace fulmen::detail {
namespace {

constexpr std::size_t packet_size = 1024;
constexpr std::string_view failure_name = "!";

/// A packet starts with this. The name and the payload follow, and what does not fit takes a second round.
struct Sizes {
  std::uint64_t name;
  std::uint64_t payload;
};

Sizes sizes_of(const std::string& packet) {
  Sizes sizes{};
  std::memcpy(&sizes, packet.data(), sizeof sizes);
  return sizes;
}

/// Why the ranks cannot go on together, if they cannot.
std::optional<std::string> find_mismatch(const std::vector<std::string>& names,
                                         const std::vector<std::string>& payloads) {
  if (const auto failed = std::ranges::find(names, failure_name); failed != names.end()) {
    const auto rank = static_cast<std::size_t>(failed - names.begin());
    const bool all = std::ranges::count(payloads, payloads[rank]) == std::ssize(payloads);
    return concat(all ? "every rank" : concat("rank ", rank), ' ', payloads[rank]);
  }
  if (std::ranges::count(names, names.front()) == std::ssize(names)) return std::nullopt;
  std::vector<std::string> calls;
  for (auto name = names.begin(); name != names.end(); ++name) {
    if (std::find(names.begin(), name, *name) != name) continue;
    std::vector<int> ranks;
    for (std::size_t rank = 0; rank < names.size(); ++rank) {
      if (names[rank] == *name) ranks.push_back(static_cast<int>(rank));
    }
    calls.push_back(concat(ranks_text(ranks), ranks.size() == 1 ? " is in " : " are in ", *name));
  }
  return concat(join(calls), "; every rank must make the same collective calls, in the same order");
}

}  // namespace

Group::Group(Placement place, const JobSettings& settings, Descriptor listener, Supervisor& supervisor)
    : place_(std::move(place)), supervisor_(&supervisor) {
  if (size() == 1) return;
  const auto check = [&] {
    if (const auto death = supervisor.find_death()) throw JobError(*death, " before it joined the job");
  };
  Connections job;
  try {
    job = rank() == 0 ? host_job(place_, std::move(listener), settings.timeout, check)
                      : join_job(place_, settings.timeout, check);
  } catch (const JobError& error) {
    if (place_.local_rank == 0) supervisor.on_failure(error.what(), /*announces=*/true);
    supervisor.clean_up(false);
    throw;
  }
  watchdog_ = std::make_unique<Watchdog>(place_, settings, std::move(job.sockets), supervisor, [this] {
    if (transport_) transport_->abort_device();
  });
  transport_ = std::make_unique<Transport>(place_, job, settings, *watchdog_);
}

std::vector<std::string> Group::exchange(std::string_view name, std::string_view payload, WaitPolicy policy) {
  if (!transport_) return {std::string(payload)};
  watchdog_->enter(
      name, policy,
      name == failure_name ? std::optional(concat("rank ", rank(), ' ', payload)) : std::nullopt);

  const Sizes own{.name = name.size(), .payload = payload.size()};
  std::string message(reinterpret_cast<const char*>(&own), sizeof own);
  message.append(name).append(payload).resize(std::max(message.size(), packet_size));
  std::vector<std::string> packets = transport_->all_gather(std::string_view(message).substr(0, packet_size));
  std::size_t longest = 0;
  for (const std::string& packet : packets) {
    longest = std::max(longest, sizeof(Sizes) + sizes_of(packet).name + sizes_of(packet).payload);
  }
  if (longest > packet_size) {
    message.resize(longest);
    packets = transport_->all_gather(message);
  }

  std::vector<std::string> names;
  for (std::string& packet : packets) {
    const Sizes sizes = sizes_of(packet);
    names.push_back(packet.substr(sizeof sizes, sizes.name));
    packet = packet.substr(sizeof sizes + sizes.name, sizes.payload);
  }
  if (const std::optional<std::string> cause = find_mismatch(names, packets)) {
    // All ranks are here, so the group is healthy and can serve again. None leaves before the cause is out.
    supervisor_->on_failure(*cause, /*announces=*/rank() == 0);
    transport_->abandon_sums();
    transport_->all_gather("-");
    throw JobError(*cause);
  }
  return packets;
}

void Group::connect_device(const at::Device& device, const MakeBackend& make) {
  if (transport_) transport_->connect_device(device, make);
}

void Group::all_reduce(const at::Tensor& tensor, Reduce reduce) {
  if (transport_ && tensor.numel() > 0) transport_->all_reduce(tensor, reduce);
}

void Group::broadcast(const at::Tensor& tensor, int root) {
  if (transport_ && tensor.numel() > 0) transport_->broadcast(tensor, root);
}

void Group::start_sum(const at::Tensor& tensor) {
  if (transport_) transport_->start_sum(tensor);
}

void Group::finish_sums() {
  if (transport_) transport_->finish_sums();
}

void Group::announce_failure(const std::string& what) noexcept {
  try {
    exchange(failure_name, what);
  } catch (...) {
    return;  // This is the failure itself, and the caller has the original.
  }
}

void Group::set_in_call(bool in_call) {
  if (watchdog_) watchdog_->set_in_call(in_call);
}

void Group::leave() {
  if (watchdog_) watchdog_->leave();
}

}  // namespace fulmen::detail
