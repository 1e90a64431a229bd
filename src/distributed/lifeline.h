#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "distributed/placement.h"
#include "distributed/sockets.h"

namespace fulmen::detail {

/// The processes that a rank is responsible for.
struct Supervision {
  /// Says how a rank that this process started has ended, if one has ended badly.
  std::function<std::optional<std::string>()> find_death = [] { return std::nullopt; };
  /// Ends what would otherwise outlive a failed job. The argument tells whether rank 0 has gone silent.
  std::function<void(bool)> clean_up = [](bool) {};
  /// Gets the cause of a failure, on every rank.
  std::function<void(const std::string&)> learn = [](const std::string&) {};
  /// Makes it known, on one.
  std::function<void(const std::string&)> announce;
};

/// A thread and a connection to rank 0, beside the collectives. They tell who has died, who has left and who
/// is behind, whatever the training threads are doing.
class Lifeline {
 public:
  Lifeline(Placement place, std::vector<LineSocket> lines, Supervision supervision);

  /// Counts a collective that this rank enters.
  void advance() { ++position_; }

  /// While it is engaged, a rank that does not pick up a failure within seconds is ended.
  void engage(bool engaged);

  /// Ends the job, unless it has a cause of failure already.
  void declare(const std::string& cause);
  /// Throws a `JobError` if the job has failed, or if a rank has left without entering this rank's
  /// collective.
  void check(std::string_view collective);

  bool failed() const;

  /// Tells the others that this rank will enter no more collectives.
  void leave();

  struct Laggards {
    /// The ranks that are silent or behind, in words.
    std::string names;
    bool any_silent = false;
    bool rank_zero_silent = false;
    /// Whether it falls to this rank to say so.
    bool mine_to_report = false;
  };
  Laggards laggards() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct Peer {
    LineSocket line;
    std::int64_t position = 0;
    Clock::time_point heard = Clock::now();
  };

  void watch(const std::stop_token& stop);
  void listen(int rank, Peer& peer);
  void hear(int rank, const std::string& line);
  void mourn(int rank);
  void beat();
  void send(const std::string& line) const;
  void fail(const std::string& cause, bool ours);
  void wind_up();

  const Placement place_;
  const Supervision supervision_;
  std::atomic<std::int64_t> position_ = 0;
  std::atomic<bool> engaged_ = true;

  mutable std::recursive_mutex mutex_;
  std::vector<Peer> peers_;
  /// The ranks that have left, with the collectives that they had entered.
  std::map<int, std::int64_t> left_;
  Laggards laggards_;
  std::optional<std::string> cause_;
  Clock::time_point failed_at_;
  bool unannounced_ = false;
  bool wound_up_ = false;

  std::jthread thread_;
};

}  // namespace fulmen::detail
