#include "distributed/group.h"

#include <algorithm>
#include <cstring>

#include <ATen/core/grad_mode.h>

#include <fulmen/distributed/job.h>

#include "core/text.h"
#include "distributed/links.h"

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
std::optional<std::string> find_discord(const std::vector<std::string>& names,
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

Group::Group() = default;
Group::~Group() = default;

Group::Group(Placement place, const JobSettings& settings, Descriptor door, const Supervision& supervision)
    : place_(std::move(place)) {
  if (size() == 1) return;
  Meeting meeting;
  try {
    meeting = meet(place_, std::move(door), settings.timeout, [&] {
      if (const auto death = supervision.find_death()) throw JobError(*death, " before it joined the job");
    });
  } catch (const JobError& error) {
    if (place_.local_rank == 0) supervision.announce(error.what());
    supervision.clean_up(false);
    throw;
  }
  links_ = std::make_unique<Links>(place_, settings, std::move(meeting), supervision);
}

void Group::set_timeout(std::chrono::milliseconds timeout) {
  if (links_) links_->timeout = timeout;
}

std::vector<std::string> Group::exchange(std::string_view name, std::string_view payload, Patience patience) {
  if (!links_) return {std::string(payload)};
  links_->begin(name, patience,
                name == failure_name ? std::optional(concat("rank ", rank(), ' ', payload)) : std::nullopt);

  const Sizes own{.name = name.size(), .payload = payload.size()};
  std::string message(reinterpret_cast<const char*>(&own), sizeof own);
  message.append(name).append(payload).resize(std::max(message.size(), packet_size));
  std::vector<std::string> packets = links_->gather(std::string_view(message).substr(0, packet_size));
  std::size_t longest = 0;
  for (const std::string& packet : packets) {
    longest = std::max(longest, sizeof(Sizes) + sizes_of(packet).name + sizes_of(packet).payload);
  }
  if (longest > packet_size) {
    message.resize(longest);
    packets = links_->gather(message);
  }

  std::vector<std::string> names;
  for (std::string& packet : packets) {
    const Sizes sizes = sizes_of(packet);
    names.push_back(packet.substr(sizeof sizes, sizes.name));
    packet = packet.substr(sizeof sizes + sizes.name, sizes.payload);
  }
  if (const std::optional<std::string> discord = find_discord(names, packets)) {
    // All ranks are here, so the group is sound and can serve again. None leaves before the cause is out.
    links_->supervision.learn(*discord);
    if (rank() == 0) links_->supervision.announce(*discord);
    links_->abandon_sums();
    links_->gather("-");
    throw JobError(*discord);
  }
  return packets;
}

void Group::connect_device(const torch::Device& device, const MakeBackend& make) {
  if (links_ && !device.is_cpu()) links_->connect_device(device, make);
}

at::Tensor Group::stage(const at::Tensor& tensor) const {
  return (links_->reaches(tensor) ? tensor : tensor.cpu()).contiguous();
}

void Group::all_reduce(const at::Tensor& tensor, Reduce reduce) {
  if (!links_ || tensor.numel() == 0) return;
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> staged = {stage(tensor)};
  c10d::AllreduceOptions options;
  if (reduce == Reduce::min) options.reduceOp = c10d::ReduceOp::MIN;
  if (reduce == Reduce::max) options.reduceOp = c10d::ReduceOp::MAX;
  links_->await({links_->backend_for(staged[0], false).allreduce(staged, options), tensor, staged[0]});
  if (reduce == Reduce::mean) tensor.div_(size());
}

void Group::broadcast(const at::Tensor& tensor, int root) {
  if (!links_ || tensor.numel() == 0) return;
  const at::NoGradGuard no_grad;
  const at::Tensor staged = stage(tensor);
  // As bytes, since the backends take only some types.
  std::vector<at::Tensor> bytes = {staged.detach().as_strided({staged.numel()}, {1}).view(at::kByte)};
  c10d::BroadcastOptions options;
  options.rootRank = root;
  links_->await({links_->backend_for(staged, false).broadcast(bytes, options), tensor, staged});
}

void Group::start_sum(const at::Tensor& tensor) {
  if (!links_) return;
  std::vector<at::Tensor> staged = {stage(tensor)};
  links_->sums.push_back({links_->backend_for(staged[0], true).allreduce(staged), tensor, staged[0]});
}

bool Group::sound() const {
  return !links_ || !links_->lifeline.failed();
}

void Group::finish_sums() {
  if (!links_) return;
  for (const auto& sum : std::exchange(links_->sums, {})) links_->await(sum);
}

void Group::announce_failure(const std::string& what) noexcept {
  try {
    exchange(failure_name, what);
  } catch (...) {
    return;  // This is the failure itself, and the caller has the original.
  }
}

void Group::engage(bool engaged) {
  if (links_) links_->lifeline.engage(engaged);
}

void Group::leave() {
  if (links_) links_->lifeline.leave();
}

}  // namespace fulmen::detail
