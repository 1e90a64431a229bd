#include "distributed/lifeline.h"

#include <algorithm>
#include <cstdio>
#include <sstream>
#include <unistd.h>

#include <fulmen/distributed/job.h>

#include "distributed/rendezvous.h"

// The lines: "at POSITION" to rank 0, "late REPORTER ANY_SILENT NAMES" from it, and "left RANK POSITION" and
// "fail CAUSE" both ways. Rank 0 passes those two on.
namespace fulmen::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto beat_interval = 400ms;
constexpr auto silence = 1500ms;
constexpr auto grace = 3s;

}  // namespace

Lifeline::Lifeline(Placement place, std::vector<LineSocket> lines, Supervision supervision)
    : place_(std::move(place)), supervision_(std::move(supervision)) {
  for (LineSocket& line : lines) peers_.push_back({.line = std::move(line)});
  thread_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

void Lifeline::watch(const std::stop_token& stop) {
  std::vector<int> sockets;
  for (auto next_beat = Clock::now(); !stop.stop_requested(); wait_readable(sockets, 100)) {
    const std::scoped_lock lock(mutex_);
    sockets.clear();
    for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
      listen(static_cast<int>(rank), peers_[rank]);
      if (peers_[rank].line.open()) sockets.push_back(peers_[rank].line.descriptor().get());
    }
    if (const auto death = supervision_.find_death()) declare(*death);
    if (Clock::now() >= next_beat) {
      beat();
      next_beat = Clock::now() + beat_interval;
    }
    if (cause_ && engaged_ && !wound_up_ && Clock::now() - failed_at_ > grace) {
      wind_up();
      std::fflush(stdout);  // Not all streams: a thread that waits for input holds the lock on one.
      _exit(1);
    }
  }
}

void Lifeline::listen(int rank, Peer& peer) {
  if (!peer.line.open()) return;
  for (const std::string& line : peer.line.receive()) {
    peer.heard = Clock::now();
    hear(rank, line);
  }
  if (!peer.line.open() && !left_.contains(rank)) mourn(rank);
}

void Lifeline::hear(int rank, const std::string& line) {
  std::istringstream words(line);
  std::string kind;
  words >> kind;
  if (kind == "at") {
    words >> peers_[static_cast<std::size_t>(rank)].position;
  } else if (kind == "late") {
    int reporter = 0;
    laggards_ = {};
    std::getline(words >> reporter >> laggards_.any_silent >> std::ws, laggards_.names);
    laggards_.mine_to_report = reporter == place_.rank;
  } else if (int leaver = 0; kind == "left" && words >> leaver >> left_[leaver]) {
    if (place_.rank == 0) send(line);
  } else if (kind == "fail" && line.size() > kind.size() && !cause_) {
    if (place_.rank == 0) send(line);
    fail(line.substr(kind.size() + 1), /*ours=*/false);
  }
}

void Lifeline::mourn(int rank) {
  if (cause_) return;
  const std::string unexplained = concat("rank ", rank, " died");
  if (rank == 0) {  // Nobody can pass the news on, so one rank on each machine reports it.
    fail(unexplained, place_.rank == 1 || place_.local_rank == 0);
    return;
  }
  // A socket closes a moment before its process can be waited for.
  for (int tries = 0; rank < place_.local_size && tries < 50 && !supervision_.find_death(); ++tries) {
    std::this_thread::sleep_for(5ms);
  }
  declare(supervision_.find_death().value_or(unexplained));
}

void Lifeline::beat() {
  if (place_.rank != 0) {
    send(concat("at ", position_.load()));
    return;
  }
  peers_.front().position = position_;
  peers_.front().heard = Clock::now();
  const std::int64_t furthest = std::ranges::max_element(peers_, {}, &Peer::position)->position;
  std::vector<int> silent;
  std::vector<int> behind;
  int reporter = -1;
  for (int rank = 0; const Peer& peer : peers_) {
    if (Clock::now() - peer.heard > silence) {
      silent.push_back(rank);
    } else if (peer.position < furthest) {
      behind.push_back(rank);
    } else if (reporter < 0) {
      reporter = rank;
    }
    ++rank;
  }
  const std::string line = concat("late ", std::max(reporter, 0), ' ', !silent.empty(), ' ',
                                  !silent.empty() ? ranks_text(silent) + " (stopped or cut off)"
                                                  : (behind.empty() ? "" : ranks_text(behind)));
  send(line);
  hear(0, line);
}

void Lifeline::send(const std::string& line) const {
  for (const Peer& peer : peers_) peer.line.send(line);
}

void Lifeline::fail(const std::string& cause, bool ours) {
  cause_ = cause;
  failed_at_ = Clock::now();
  unannounced_ = ours;
  // Between calls, a failure matters only if this rank goes on to another.
  if (!engaged_) return;
  if (std::exchange(unannounced_, false)) supervision_.announce(cause);
  supervision_.learn(cause);
}

void Lifeline::engage(bool engaged) {
  const std::scoped_lock lock(mutex_);
  engaged_ = engaged;
  failed_at_ = Clock::now();  // A failure between calls gets its grace from the start of the next.
}

void Lifeline::declare(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (cause_) return;
  fail(cause, /*ours=*/true);
  send("fail " + cause);
}

void Lifeline::wind_up() {
  if (std::exchange(wound_up_, true)) return;
  if (cause_ && unannounced_) supervision_.announce(*cause_);
  supervision_.clean_up(laggards().rank_zero_silent);
}

void Lifeline::check(std::string_view collective) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [rank, position] : left_) {
    if (position >= position_) continue;
    declare(concat("rank ", rank, " has left main, while rank ", place_.rank, " is in ", collective,
                   "; under ddp every rank must make the same Trainer calls, so do not return early on some, "
                   "or use ddp_spawn"));
  }
  if (!cause_) return;
  wind_up();
  throw JobError(*cause_);
}

bool Lifeline::failed() const {
  const std::scoped_lock lock(mutex_);
  return cause_.has_value();
}

void Lifeline::leave() {
  const std::scoped_lock lock(mutex_);
  if (engaged_) {
    declare(concat("rank ", place_.rank, " exited in the middle of a Trainer call"));
    wind_up();
  } else {
    send(concat("left ", place_.rank, ' ', position_.load()));
  }
}

Lifeline::Laggards Lifeline::laggards() const {
  const std::scoped_lock lock(mutex_);
  if (place_.rank == 0 || !peers_.front().line.open() || Clock::now() - peers_.front().heard <= silence) {
    return laggards_;
  }
  return {.names = "rank 0 (stopped or cut off)",
          .any_silent = true,
          .rank_zero_silent = true,
          .mine_to_report = place_.rank == 1 || place_.local_rank == 0};
}

}  // namespace fulmen::detail
