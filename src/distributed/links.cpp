#include "distributed/links.h"

#include <future>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/types.h>

#include "core/environment.h"
#include "core/messages.h"
#include "core/resources.h"
#include "core/text.h"

namespace fulmen::detail {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

bool wants_shared_memory(const Placement& place) {
  const std::string transport = variable("FULMEN_TRANSPORT").value_or("auto");
  OptionCheck("the environment")
      .that(transport == "auto" || transport == "gloo", "FULMEN_TRANSPORT", transport, "auto or gloo");
  return place.one_machine() && transport == "auto";
}

}  // namespace

Group::Links::Links(const Placement& place, const JobSettings& settings, Meeting meeting,
                    const Supervision& given)
    : lifeline(place, std::move(meeting.lines), given),
      supervision(given),
      timeout(settings.timeout),
      place_(place),
      store_(std::move(meeting.store)),
      address_(std::move(meeting.address)),
      network_interface_(place.one_machine() ? "" : settings.network_interface) {
  begin("start-up", Patience::until_timeout);
  try {
    // Rank 0 decides, as the ranks of a launcher that says little may differ on whether they share a machine.
    if (place.rank == 0) store_->set("transport", wants_shared_memory(place) ? "memory" : "gloo");
    if (store_->get_to_str("transport") == "memory") {
      control_ = make_shared_memory(store_, place, [this] { idle(); });
    }
    shared_memory_ = static_cast<bool>(control_);
    if (!shared_memory_) control_ = connect_gloo();
    data_ = shared_memory_ ? control_ : connect_gloo();
    rank_zero_debug(concat("the ranks communicate through ", control_->getBackendName()));
  } catch (const std::exception&) {
    blame(describe(std::current_exception()));
  }
}

Store Group::Links::fresh_store() {
  return c10::make_intrusive<c10d::PrefixStore>(concat("backend", backends_made_++), store_);
}

Backend Group::Links::connect_gloo() {
  // Gloo aborts the process if it cannot accept a connection. The first backend asks for the second's
  // descriptors too, as the store may still be accepting as many.
  const int backends = backends_made_ == 0 ? 2 : 1;
  expect_free_descriptors(backends * (place_.world_size + 4),
                          concat("Gloo on ", place_.world_size, " ranks"));
  return make_gloo(fresh_store(), place_, address_, network_interface_);
}

void Group::Links::connect_device(const torch::Device& device, const MakeBackend& make) {
  if (device_ == device) return;
  on_device_ = make(fresh_store());
  device_ = device;
}

void Group::Links::begin(std::string_view name, Patience patience, std::optional<std::string> failure) {
  wait_ = {.name = std::string(name),
           .patience = patience,
           .failure = std::move(failure),
           .last_look = Clock::now()};
  lifeline.advance();
  check();
}

std::vector<std::string> Group::Links::gather(std::string_view bytes) {
  // The backend owns these, as it may still be writing to them when a failure ends the wait.
  const auto size = static_cast<std::int64_t>(bytes.size());
  std::vector<at::Tensor> input = {at::empty({size}, at::kByte)};
  std::vector<std::vector<at::Tensor>> outputs(1);
  for (int rank = 0; rank < place_.world_size; ++rank) {
    outputs.front().push_back(at::empty({size}, at::kByte));
  }
  bytes.copy(static_cast<char*>(input.front().data_ptr()), bytes.size());
  await_on_host(control_->allgather(outputs, input));
  std::vector<std::string> all;
  for (const at::Tensor& output : outputs.front()) {
    all.emplace_back(static_cast<const char*>(output.const_data_ptr()), bytes.size());
  }
  return all;
}

bool Group::Links::reaches(const at::Tensor& tensor) const {
  return tensor.is_cpu() || (on_device_ && tensor.device() == device_);
}

c10d::Backend& Group::Links::backend_for(const at::Tensor& tensor, bool early) {
  if (!tensor.is_cpu()) return *on_device_;
  return early ? *data_ : *control_;
}

void Group::Links::await(const Pending& pending) {
  if (pending.staged.is_cpu()) {
    await_on_host(pending.work);
  } else {
    pending.work->wait();  // This makes the device's stream wait, and not the host.
  }
  if (!pending.staged.is_same(pending.tensor)) pending.tensor.copy_(pending.staged);
}

void Group::Links::await_on_host(const c10::intrusive_ptr<c10d::Work>& work) {
  if (shared_memory_) {
    work->wait();
    return;
  }
  // Work::wait cannot be interrupted.
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> finished = done->get_future();
  const auto future = work->getFuture();
  future->addCallback([done](c10::ivalue::Future&) { done->set_value(); });
  while (finished.wait_for(50ms) != std::future_status::ready) idle();
  if (future->hasError()) blame(future->tryRetrieveErrorMessage());
}

void Group::Links::check() {
  try {
    lifeline.check(wait_.name);
  } catch (const JobError&) {
    disconnect_device();  // Or whatever next touches the device would wait for a sum that never ends.
    throw;
  }
}

void Group::Links::disconnect_device() {
  if (const Backend backend = std::exchange(on_device_, nullptr)) backend->abort();
  device_.reset();
}

void Group::Links::abandon_sums() {
  sums.clear();
  disconnect_device();
  if (shared_memory_) return;  // There, nothing has begun until it is awaited.
  // The rank that started the fewest is through first. It hangs up, which ends the sums of the others.
  data_.reset();
  data_ = connect_gloo();
}

void Group::Links::idle() {
  check();
  const Lifeline::Laggards late = lifeline.laggards();
  const auto now = Clock::now();
  // Time in which this process was suspended does not count.
  wait_.waited += std::min<Clock::duration>(now - std::exchange(wait_.last_look, now), 1s);
  if (wait_.patience == Patience::while_rank_zero_works && !late.any_silent) wait_.waited = {};

  if (wait_.failure && wait_.waited > 2s) lifeline.declare(*wait_.failure);
  const auto situation = [&] {
    return concat("rank ", place_.rank, " has waited ", seconds_text(wait_.waited), " in ", wait_.name,
                  " for ", late.names.empty() ? "the network" : late.names);
  };
  // The rank that reports gets a head start, so that there is one report.
  if (wait_.waited > timeout + (late.mine_to_report ? 0s : 1s)) {
    lifeline.declare(concat(situation(), ", which is past the timeout"));
  } else if (wait_.waited > std::min<Clock::duration>(timeout / 2, 60s) && late.mine_to_report &&
             !late.names.empty() && !std::exchange(wait_.warned, true)) {
    report(MessageLevel::warning,
           concat(situation(), "; the job ends if that lasts ", seconds_text(timeout)));
  }
  check();
}

void Group::Links::blame(const std::string& symptom) {
  // A broken connection is what a death looks like from here. The lifeline learns whose it was.
  for (const auto end = Clock::now() + 2s; Clock::now() < end; std::this_thread::sleep_for(5ms)) {
    check();
  }
  lifeline.declare(
      wait_.failure.value_or(concat("rank ", place_.rank, " failed in ", wait_.name, ": ", symptom)));
  check();
  throw JobError(symptom);
}

}  // namespace fulmen::detail
