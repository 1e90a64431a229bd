#include "distributed/transport/watchdog.h"

#include <algorithm>
#include <cstdio>
#include <sstream>
#include <unistd.h>

#include <c10/util/ScopeExit.h>

#include <fulmen/distributed/job.h>

#include "base/core/messages.h"
#include "base/core/text.h"

// The messages: "at ENTERED" to rank 0, "late REPORTER ANY_SILENT NAMES" from it, and "left RANK ENTERED" and
// "fail CAUSE" both ways. Rank 0 passes those two on.
namespace fulmen::detail {

using namespace std::chrono_literals;

constexpr auto heartbeat_interval = 400ms;
constexpr auto silent_after = 1500ms;
constexpr auto grace_period = 3s;
constexpr auto longest_abort = 10s;

Watchdog::Watchdog(Placement place, const JobSettings& settings, std::vector<LineSocket> sockets,
                   Supervisor& supervisor, std::function<std::string()> before_throw)
    : place_(std::move(place)),
      supervisor_(supervisor),
      before_throw_(std::move(before_throw)),
      timeout_(settings.timeout),
      sockets_(std::move(sockets)),
      peers_(sockets_.size()),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

Watchdog::BlindWait::BlindWait(Watchdog& watchdog, std::string name)
    : watchdog_(watchdog), name_(std::move(name)), limit_(watchdog.timeout_) {
  const std::scoped_lock lock(watchdog_.mutex_);
  watchdog_.blind_waits_.push_back(this);
}

Watchdog::BlindWait::~BlindWait() {
  const std::scoped_lock lock(watchdog_.mutex_);
  watchdog_.blind_waits_.remove(this);
}

void Watchdog::watch(const std::stop_token& stop) {
  for (auto next_heartbeat = Clock::now(); !stop.stop_requested(); wait_readable(sockets_, 100)) {
    const std::scoped_lock lock(mutex_);
    for (int rank = 0; LineSocket& socket : sockets_) {
      const bool was_open = socket.open();
      for (const std::string& line : socket.receive()) receive(rank, line);
      if (was_open && !socket.open() && !left_.contains(rank) && !cause_) report_death(rank);
      ++rank;
    }
    if (const auto death = supervisor_.find_death()) fail_job(*death);
    if (Clock::now() >= next_heartbeat) {
      send_heartbeat();
      age_blind_waits(heartbeat_interval);  // So time in which this process was suspended does not count.
      next_heartbeat = Clock::now() + heartbeat_interval;
    }
    const bool is_unheeded = cause_ && in_call_ && !cleaned_up_ && Clock::now() - failed_at_ > grace_period;
    if (is_unheeded || Clock::now() > must_throw_by_) {
      clean_up();
      std::fflush(stdout);  // Not all streams: a thread that waits for input holds the lock on one.
      _exit(1);
    }
  }
}

void Watchdog::receive(int rank, const std::string& line) {
  Peer& peer = peers_[static_cast<std::size_t>(rank)];
  peer.heard = Clock::now();
  std::istringstream words(line);
  std::string kind;
  words >> kind;
  if (kind == "at") {
    words >> peer.entered;
  } else if (kind == "late") {
    stragglers_ = {};
    std::getline(words >> stragglers_.reporter >> stragglers_.any_silent >> std::ws, stragglers_.names);
  } else if (int leaver = 0; kind == "left" && words >> leaver >> left_[leaver]) {
    if (place_.rank == 0) send_to_all(sockets_, line);
  } else if (kind == "fail" && line.size() > kind.size() && !cause_) {
    if (place_.rank == 0) send_to_all(sockets_, line);
    record_failure(line.substr(kind.size() + 1), /*announces=*/false);
  }
}

void Watchdog::report_death(int rank) {
  if (rank == 0) {
    record_failure("rank 0 died", reports_rank_zero_);
    return;
  }
  // A socket closes a moment before its process can be waited for.
  for (int tries = 0; rank < place_.local_size && tries < 50 && !supervisor_.find_death(); ++tries) {
    std::this_thread::sleep_for(5ms);
  }
  fail_job(supervisor_.find_death().value_or(concat("rank ", rank, " died")));
}

void Watchdog::send_heartbeat() {
  if (place_.rank != 0) {
    send_to_all(sockets_, concat("at ", entered_.load()));
    return;
  }
  peers_.front() = {.entered = entered_};
  const std::int64_t furthest = std::ranges::max_element(peers_, {}, &Peer::entered)->entered;
  std::vector<int> silent;
  std::vector<int> behind;
  int reporter = -1;
  for (int rank = 0; const Peer& peer : peers_) {
    if (Clock::now() - peer.heard > silent_after) {
      silent.push_back(rank);
    } else if (peer.entered < furthest) {
      behind.push_back(rank);
    } else if (reporter < 0) {
      reporter = rank;
    }
    ++rank;
  }
  const std::string line = concat("late ", std::max(reporter, 0), ' ', !silent.empty(), ' ',
                                  !silent.empty() ? ranks_text(silent) + " (stopped or cut off)"
                                                  : (behind.empty() ? "" : ranks_text(behind)));
  send_to_all(sockets_, line);
  receive(0, line);
}

bool Watchdog::rank_zero_silent() const {
  return place_.rank != 0 && sockets_.front().open() && Clock::now() - peers_.front().heard > silent_after;
}

Watchdog::Stragglers Watchdog::stragglers() const {
  if (!rank_zero_silent()) return stragglers_;
  return {.names = "rank 0 (stopped or cut off)",
          .any_silent = true,
          .reporter = reports_rank_zero_ ? place_.rank : -1};
}

void Watchdog::age_blind_waits(Clock::duration time) {
  for (BlindWait* wait : blind_waits_) {
    const Stragglers late = stragglers();
    const Clock::duration waited = std::exchange(wait->waited_, wait->waited_ + time);
    if (waited <= wait->limit_ + (late.reporter == place_.rank ? 0s : 1s)) continue;
    fail_job(concat("rank ", place_.rank, " has waited ", seconds_text(waited), " in ", wait->name_,
                    late.any_silent ? " for " + late.names : "", ", which is past the timeout"));
  }
}

void Watchdog::record_failure(const std::string& cause, bool announces) {
  cause_ = cause;
  failed_at_ = Clock::now();
  must_announce_ = announces;
  // Between calls, a failure matters only if this rank goes on to another.
  if (in_call_) supervisor_.on_failure(cause, std::exchange(must_announce_, false));
}

void Watchdog::fail_job(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (cause_) return;
  record_failure(cause, /*announces=*/true);
  send_to_all(sockets_, "fail " + cause);
}

void Watchdog::clean_up() {
  if (std::exchange(cleaned_up_, true)) return;
  if (cause_ && must_announce_) supervisor_.on_failure(*cause_, /*announces=*/true);
  supervisor_.clean_up(rank_zero_silent());
}

void Watchdog::throw_if_failed() {
  std::unique_lock lock(mutex_);
  for (const auto& [rank, entered] : left_) {
    if (entered >= entered_) continue;
    fail_job(
        concat("rank ", rank, " has left main, while rank ", place_.rank, " is in ", wait_.name,
               "; under ddp every rank must make the same Trainer calls, so do not return early on some, "
               "or use ddp_spawn"));
  }
  if (!cause_) return;
  clean_up();
  must_throw_by_ = Clock::now() + longest_abort;
  lock.unlock();  // The cause never changes, and the heartbeats must go on.
  const auto disarm = c10::make_scope_exit([&] {
    lock.lock();
    must_throw_by_ = Clock::time_point::max();
  });
  throw JobError(*cause_, before_throw_());
}

void Watchdog::set_in_call(bool in_call) {
  const std::scoped_lock lock(mutex_);
  in_call_ = in_call;
  failed_at_ = Clock::now();  // A failure between calls gets its grace period from the start of the next.
}

void Watchdog::enter(std::string_view name, WaitPolicy policy, std::optional<std::string> failure) {
  wait_ = {.name = std::string(name), .policy = policy, .failure = std::move(failure)};
  ++entered_;
  throw_if_failed();
}

void Watchdog::poll() {
  throw_if_failed();
  std::unique_lock lock(mutex_);
  const Stragglers late = stragglers();
  lock.unlock();
  const auto now = Clock::now();
  // Time in which this process was suspended does not count.
  wait_.waited += std::min<Clock::duration>(now - std::exchange(wait_.last_poll, now), 1s);
  if (wait_.policy == WaitPolicy::while_rank_zero_works && !late.any_silent) wait_.waited = {};

  if (wait_.failure && wait_.waited > 2s) fail_job(*wait_.failure);
  const std::string situation =
      concat("rank ", place_.rank, " has waited ", seconds_text(wait_.waited), " in ", wait_.name, " for ",
             late.names.empty() ? "the network" : late.names);
  // The rank that reports gets a head start, so that there is one report.
  const bool reports = late.reporter == place_.rank;
  if (wait_.waited > timeout_ + (reports ? 0s : 1s)) {
    fail_job(situation + ", which is past the timeout");
  } else if (wait_.waited > std::min<Clock::duration>(timeout_ / 2, 60s) && reports && !late.names.empty() &&
             !std::exchange(wait_.warned, true)) {
    report(MessageLevel::warning, concat(situation, "; the job ends if that lasts ", seconds_text(timeout_)));
  }
  throw_if_failed();
}

void Watchdog::throw_cause_of(const std::string& error) {
  // A backend sees a death as a broken connection, sooner than this thread learns whose it was.
  for (const auto end = Clock::now() + 2s; Clock::now() < end; std::this_thread::sleep_for(5ms)) {
    throw_if_failed();
  }
  fail_job(wait_.failure.value_or(concat("rank ", place_.rank, " failed in ", wait_.name, ": ", error)));
  throw_if_failed();
  throw JobError(error);
}

bool Watchdog::failed() const {
  const std::scoped_lock lock(mutex_);
  return cause_.has_value();
}

void Watchdog::leave() {
  const std::scoped_lock lock(mutex_);
  if (in_call_) {
    fail_job(concat("rank ", place_.rank, " exited in the middle of a Trainer call"));
    clean_up();
  } else {
    send_to_all(sockets_, concat("left ", place_.rank, ' ', entered_.load()));
  }
}

}  // namespace fulmen::detail
