#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "distributed/launch/placement.h"
#include "distributed/transport/sockets.h"

namespace fulmen::detail {

/// Answers for the processes around a rank, which depend on how the job was started.
struct Supervisor {
  virtual ~Supervisor() = default;
  /// Says how a rank that this process started has ended, if one has ended badly.
  virtual std::optional<std::string> find_death() { return std::nullopt; }
  /// Gets the cause of a failure on every rank, one of which `announces` it.
  virtual void on_failure(const std::string& cause, bool announces) = 0;
  /// Ends what would otherwise outlive a failed job.
  virtual void clean_up(bool /*rank_zero_silent*/) {}
};

struct JobSettings {
  std::string network_interface;
  std::chrono::milliseconds timeout{};
};

enum class WaitPolicy : std::uint8_t {
  until_timeout,
  /// For as long as every rank sends heartbeats.
  while_rank_zero_works,
};

/// Ends the job when a rank has died, left or kept the others waiting. It has a thread and a connection to
/// rank 0 apart from the collectives, so it works whatever the training threads are doing.
class Watchdog {
 public:
  /// `before_throw` runs on the thread that is about to get a `JobError`, and gives what to add to its text.
  Watchdog(Placement place, const JobSettings& settings, std::vector<LineSocket> sockets,
           Supervisor& supervisor, std::function<std::string()> before_throw);

  /// Marks a wait, on any thread, that cannot poll. If it lasts past the timeout, the job ends.
  class BlindWait {
   public:
    BlindWait(Watchdog& watchdog, std::string name);
    BlindWait(const BlindWait&) = delete;
    BlindWait& operator=(const BlindWait&) = delete;
    ~BlindWait();

   private:
    friend Watchdog;

    Watchdog& watchdog_;
    std::string name_;
    std::chrono::milliseconds limit_;
    std::chrono::steady_clock::duration waited_{};
  };

  /// During a Trainer call, a rank that does not pick up a failure within seconds is ended.
  void set_in_call(bool in_call);

  /// Starts the clock for a collective. With a `failure`, a short wait ends the job for that cause.
  void enter(std::string_view name, WaitPolicy policy, std::optional<std::string> failure = std::nullopt);
  /// Call it now and then while the collective waits. Like `enter`, it throws if the job has failed.
  void poll();
  /// Throws the cause of a backend's error, which is often another rank's death.
  [[noreturn]] void throw_cause_of(const std::string& error);

  bool failed() const;
  /// Tells the others that this rank will enter no more collectives.
  void leave();

 private:
  using Clock = std::chrono::steady_clock;

  struct Peer {
    std::int64_t entered = 0;
    Clock::time_point heard = Clock::now();
  };
  /// The ranks that are silent or behind, in words, and the one rank that is to report them.
  struct Stragglers {
    std::string names;
    bool any_silent = false;
    int reporter = -1;
  };
  struct Wait {
    std::string name;
    WaitPolicy policy = WaitPolicy::until_timeout;
    std::optional<std::string> failure;
    Clock::time_point last_poll = Clock::now();
    Clock::duration waited{};
    bool warned = false;
  };

  // These need the lock.
  void receive(int rank, const std::string& line);
  void report_death(int rank);
  void send_heartbeat();
  bool rank_zero_silent() const;
  Stragglers stragglers() const;
  void age_blind_waits(Clock::duration time);
  void record_failure(const std::string& cause, bool announces);
  void clean_up();

  void watch(const std::stop_token& stop);
  void fail_job(const std::string& cause);
  void throw_if_failed();

  const Placement place_;
  /// Nobody can pass on news of rank 0, so one rank on each machine reports it.
  const bool reports_rank_zero_ = place_.rank == 1 || place_.local_rank == 0;
  Supervisor& supervisor_;
  const std::function<std::string()> before_throw_;
  const std::chrono::milliseconds& timeout_;
  Wait wait_;
  /// The collectives that this rank has entered.
  std::atomic<std::int64_t> entered_ = 0;

  mutable std::recursive_mutex mutex_;
  std::vector<LineSocket> sockets_;
  std::vector<Peer> peers_;
  /// The ranks that have left, with the collectives that they had entered.
  std::map<int, std::int64_t> left_;
  Stragglers stragglers_;
  std::list<BlindWait*> blind_waits_;
  std::optional<std::string> cause_;
  Clock::time_point failed_at_;
  /// While `before_throw` runs, which a device can hold up for ever.
  Clock::time_point must_throw_by_ = Clock::time_point::max();
  bool in_call_ = true;
  bool must_announce_ = false;
  bool cleaned_up_ = false;

  std::jthread thread_;
};

}  // namespace fulmen::detail
