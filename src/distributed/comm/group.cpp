#include "distributed/comm/group.h"

#include <algorithm>
#include <map>
#include <set>

#include <torch/types.h>

#include <fulmen/core/messages.h>
#include <fulmen/distributed/job.h>

#include "base/core/binary.h"
#include "base/core/text.h"
#include "distributed/transport/rendezvous.h"
#include "distributed/transport/tree.h"

namespace fulmen::detail {
namespace {

/// Numbers past a packet take further rounds.
constexpr std::size_t packet_numbers = 128;
/// Starts the call of a rank that announces a failure.
constexpr char failure_mark = '!';

/// The halves of a text's hash, and the sum of their squares. A double holds their sums over a million ranks
/// exactly.
using Fingerprint = std::array<double, 3>;

Fingerprint fingerprint(std::string_view text) {
  const std::uint32_t hash = crc32(text);
  const double high = hash >> 16U;
  const double low = hash & 0xffffU;
  return {high, low, (high * high) + (low * low)};
}

/// The sums are those of `ranks` copies of `own` only if their variance is 0, so all ranks get one answer.
bool all_alike(const Fingerprint& own, std::span<const double> sums, int ranks) {
  return std::ranges::equal(own, sums.first(own.size()), {}, [&](double part) { return part * ranks; });
}

/// Why ranks that have made these calls cannot go on together.
std::string mismatch_text(const std::vector<std::string>& calls) {
  const auto is_failure = [](const std::string& call) { return call.starts_with(failure_mark); };
  if (const auto failed = std::ranges::find_if(calls, is_failure); failed != calls.end()) {
    const bool all = std::ranges::count(calls, *failed) == std::ssize(calls);
    return concat(all ? "every rank" : concat("rank ", failed - calls.begin()), ' ', failed->substr(1));
  }
  std::map<std::string, std::vector<int>> callers;
  for (int rank = 0; const std::string& call : calls) callers[call].push_back(rank++);
  std::vector<std::string> parts;
  for (int rank = 0; const std::string& call : calls) {
    const std::vector<int>& ranks = callers[call];
    if (ranks.front() != rank++) continue;
    parts.push_back(concat(ranks_text(ranks), ranks.size() == 1 ? " is in " : " are in ", call));
  }
  return concat(join(parts), "; every rank must make the same collective calls, in the same order");
}

Connections meet_ranks(const Placement& place, const JobSettings& settings, Descriptor listener,
                       Supervisor& supervisor) {
  if (place.world_size == 1) return {};
  const auto check = [&] {
    if (const auto death = supervisor.find_death()) throw JobError(*death, " before it joined the job");
  };
  try {
    return place.rank == 0 ? host_job(place, std::move(listener), settings.timeout, check)
                           : join_job(place, settings.timeout, check);
  } catch (const JobError& error) {
    if (place.local_rank == 0) supervisor.on_failure(error.what(), /*announces=*/true);
    supervisor.clean_up(false);
    throw;
  }
}

}  // namespace

Group::Group(const Placement& place, const JobSettings& settings, Descriptor listener, Supervisor& supervisor)
    : Group(place, settings, meet_ranks(place, settings, std::move(listener), supervisor), supervisor,
            nullptr) {}

Group::Group(Placement place, const JobSettings& settings, Connections job, Supervisor& supervisor,
             const MakeBackend& host)
    : place_(std::move(place)), supervisor_(&supervisor) {
  if (size() == 1) return;
  watchdog_ = std::make_unique<Watchdog>(place_, settings, std::move(job.sockets), supervisor, [this] {
    if (transport_) transport_->abort_device();
    return damage();
  });
  transport_ = std::make_unique<Transport>(place_, job, settings, *watchdog_, host);
}

Totals Group::exchange(std::string_view name, Offer offer) {
  return meet(name, std::move(offer), std::nullopt);
}

Totals Group::meet(std::string_view name, Offer offer, const std::optional<std::string>& failure) {
  if (!transport_) return {.sums = std::move(offer.numbers)};
  watchdog_->enter(name, offer.policy,
                   failure ? std::optional(concat("rank ", rank(), ' ', *failure)) : std::nullopt);

  // The number of failures, the three fingerprints, and the offer's numbers.
  const Fingerprint called = fingerprint(name);
  const Fingerprint claimed = fingerprint(offer.claim);
  const Fingerprint buckets = fingerprint(std::to_string(transport_->open_buckets()));
  constexpr std::size_t header = 1 + (3 * std::tuple_size_v<Fingerprint>);
  const std::size_t length = std::max(header + offer.numbers.size(), packet_numbers);
  const at::Tensor message = torch::empty({static_cast<std::int64_t>(length)}, torch::kDouble);
  const std::span numbers(message.data_ptr<double>(), length);
  std::ranges::fill(numbers, 0);
  numbers[0] = failure ? 1 : 0;
  auto place = numbers.begin() + 1;
  for (const Fingerprint& part : {called, claimed, buckets}) place = std::ranges::copy(part, place).out;
  std::ranges::copy(offer.numbers, place);

  transport_->all_reduce(length == packet_numbers ? message : message.slice(0, 0, packet_numbers),
                         Reduce::sum);
  if (numbers[0] > 0 || !all_alike(called, numbers.subspan(1), size())) {
    throw_mismatch(failure ? failure_mark + *failure : std::string(name));
  }
  transport_->set_in_order(all_alike(buckets, numbers.subspan(header - buckets.size()), size()));
  constexpr std::int64_t round = tree_bytes / sizeof(double);
  for (std::int64_t first = packet_numbers; first < message.numel(); first += round) {
    transport_->all_reduce(message.slice(0, first, first + round), Reduce::sum);
  }
  std::ranges::copy(numbers.subspan(header, offer.numbers.size()), offer.numbers.begin());
  return {.sums = std::move(offer.numbers),
          .unanimous = all_alike(claimed, numbers.subspan(1 + called.size()), size())};
}

void Group::throw_mismatch(std::string_view call) {
  std::vector<std::string> calls;
  for (const at::Tensor& theirs : gather_bytes(tensor_of_bytes(call), Receivers::all)) {
    calls.emplace_back(bytes_of(theirs));
  }
  // All ranks are here, so the group is healthy and can serve again. None leaves before the cause is out.
  const std::string cause = mismatch_text(calls);
  supervisor_->on_failure(cause, /*announces=*/rank() == 0);
  transport_->abandon_buckets();
  throw JobError(cause, damage());
}

std::string Group::damage() const {
  return has_aborted_a_sum() ? "; that has cut off a sum on the device, so the weights may be spoilt" : "";
}

void Group::within_timeout(std::string name, const std::function<void()>& work) {
  std::optional<Watchdog::BlindWait> waiting;
  if (watchdog_) waiting.emplace(*watchdog_, std::move(name));
  work();
}

void Group::connect_device(const at::Device& device, std::string_view id, const MakeBackend& make) {
  if (!transport_) return;
  const double is_new = transport_->is_connected(device) ? 0 : 1;
  if (exchange(concat("the connection of the ranks' devices (", device.type(), ')'), {.numbers = {is_new}})
          .sums[0] == 0)
    return;
  if (device.is_cpu() || !shares_a_device(id)) {
    transport_->connect_device(device, make);
    return;
  }
  rank_zero_info("several ranks share one device, so gradients travel by way of the CPU");
  transport_->connect_device(device, [](const auto& /*store*/) { return nullptr; });
}

bool Group::shares_a_device(std::string_view id) {
  std::set<std::string> seen;
  return std::ranges::any_of(
      gather_bytes(tensor_of_bytes(id), Receivers::all),
      [&](const at::Tensor& theirs) { return theirs.numel() > 0 && !seen.emplace(bytes_of(theirs)).second; });
}

void Group::all_reduce(const at::Tensor& tensor, Reduce reduce) {
  if (transport_ && tensor.numel() > 0) transport_->all_reduce(real_view(tensor), reduce);
}

void Group::broadcast(const at::Tensor& tensor, int root) {
  if (transport_ && tensor.numel() > 0) transport_->broadcast(tensor, root);
}

void Group::gather(const at::Tensor& own, const std::vector<at::Tensor>& all) {
  transport_ ? transport_->gather(own, all) : void(all.front().copy_(own));
}

void Group::scatter(const at::Tensor& own, const std::vector<at::Tensor>& all) {
  transport_ ? transport_->scatter(own, all) : void(own.copy_(all.front()));
}

std::vector<at::Tensor> Group::gather_bytes(const at::Tensor& bytes, Receivers receivers) {
  const at::Tensor lengths = torch::zeros({size()}, torch::kLong);
  lengths[rank()] = bytes.numel();
  all_reduce(lengths, Reduce::sum);
  at::Tensor joined;
  std::vector<at::Tensor> all;
  if (rank() == 0 || receivers == Receivers::all) {
    joined = torch::empty({lengths.sum().item<std::int64_t>()}, torch::kByte);
    all = joined.split_with_sizes(at::IntArrayRef(lengths.const_data_ptr<std::int64_t>(), lengths.numel()));
  }
  gather(bytes, rank() == 0 ? all : std::vector<at::Tensor>());
  if (receivers == Receivers::all) broadcast(joined, 0);
  return all;
}

void Group::start(BucketCollective collective, const at::Tensor& bucket) {
  if (transport_) transport_->start(collective, bucket.is_complex() ? real_view(bucket).flatten(-2) : bucket);
}

void Group::finish_oldest() {
  if (transport_) transport_->finish_oldest();
}

void Group::announce_failure(const std::string& what) noexcept {
  try {
    meet("the report of a failure", {}, what);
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
