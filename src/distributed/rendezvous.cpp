#include "distributed/rendezvous.h"

#include <algorithm>
#include <sstream>
#include <thread>

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <fulmen/distributed/job.h>

#include "core/messages.h"
#include "core/resources.h"
#include "core/text.h"

// Each rank says "fulmen RANK SIZE TOKEN" at rank 0's door. Rank 0 hangs up on strangers and answers the
// others with "wait", and in the end with "go STORE_PORT ADDRESS" or "fail CAUSE". The store is new for each
// attempt, so nothing that an earlier one left behind can mislead this one.
namespace fulmen::detail {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

bool stays_on_loopback(const Placement& place) {
  return place.one_machine() || is_loopback(place.address);
}

std::string host_of_rank_zero(const Placement& place) {
  return stays_on_loopback(place) ? "127.0.0.1" : place.address;
}

std::string greeting(const Placement& place, int rank) {
  return concat("fulmen ", rank, ' ', place.world_size, ' ', place.token);
}

c10::intrusive_ptr<c10d::TCPStore> make_store(const std::string& host, int port,
                                              std::chrono::milliseconds timeout,
                                              Descriptor listener = Descriptor()) {
  c10d::TCPStoreOptions options;
  options.port = static_cast<std::uint16_t>(port);
  options.isServer = static_cast<bool>(listener);
  options.waitWorkers = false;
  options.timeout = timeout;
  if (listener) options.masterListenFd = listener.release();
  return c10::make_intrusive<c10d::TCPStore>(host, options);
}

constexpr const char* door_key = "fulmen/door";

class Host {
 public:
  Host(const Placement& place, Descriptor door)
      : place_(place), door_(std::move(door)), lines_(static_cast<std::size_t>(place.world_size)) {}

  Meeting gather(std::chrono::milliseconds timeout, const std::function<void()>& check) && {
    try {
      await_ranks(timeout, check);
      return start_store(timeout);
    } catch (const std::exception&) {
      tell_all("fail " + describe(std::current_exception()));
      throw;
    }
  }

 private:
  void await_ranks(std::chrono::milliseconds timeout, const std::function<void()>& check) {
    if (place_.agent_store) {
      const c10::intrusive_ptr<c10d::Store> agent = make_store(place_.address, place_.ports.front(), timeout);
      agent->set(door_key, concat(local_port(door_)));
    }
    const auto start = Clock::now();
    bool warned = false;
    for (admit(); !missing().empty(); admit()) {
      check();
      const auto waited = Clock::now() - start;
      if (waited > timeout) {
        throw JobError(ranks_text(missing()), " did not join within the timeout of ", seconds_text(timeout),
                       hint());
      }
      if (waited > 60s && !std::exchange(warned, true)) {
        rank_zero_warn("still waiting for " + ranks_text(missing()) + " to join" + hint());
      }
    }
  }

  Meeting start_store(std::chrono::milliseconds timeout) {
    std::string address = "127.0.0.1";
    for (const LineSocket& line : lines_) {
      if (line.open() && is_loopback(address)) address = local_address(line.descriptor());
    }
    Descriptor listener = listen_on(0, stays_on_loopback(place_));
    const int port = local_port(listener);
    auto store = make_store("127.0.0.1", port, timeout, std::move(listener));
    tell_all(concat("go ", port, ' ', address));
    return {.lines = std::move(lines_), .store = std::move(store), .address = address};
  }

  void admit() {
    std::vector<int> sockets = {door_.get()};
    for (const LineSocket& line : strangers_) sockets.push_back(line.descriptor().get());
    wait_readable(sockets, 20);
    while (Descriptor accepted = accept_from(door_)) strangers_.emplace_back(std::move(accepted));
    for (LineSocket& line : lines_) {
      line.receive();  // A rank that has gone frees its place for its successor.
    }
    for (LineSocket& stranger : strangers_) {
      const std::vector<std::string> said = stranger.receive();
      if (said.empty()) continue;
      std::string word;
      int rank = 0;
      int size = 0;
      std::istringstream(said.front()) >> word >> rank >> size;
      if (rank > 0 && rank < place_.world_size && said.front() == greeting(place_, rank) &&
          !line_of(rank).open()) {
        stranger.send("wait");
        std::swap(line_of(rank), stranger);
      } else if (said.front().ends_with(' ' + place_.token) && word == "fulmen" &&
                 !std::exchange(turned_away_, true)) {
        rank_zero_warn(concat(
            "turned away a process that calls itself rank ", rank, " of ", size, ", as this job has ",
            place_.world_size,
            " ranks, each once; give every node the same devices and num_nodes, and a NODE_RANK of its own"));
      }
      stranger.close();
    }
    std::erase_if(strangers_, [](const LineSocket& line) { return !line.open(); });
  }

  std::string hint() const {
    if (place_.one_machine() || !is_loopback(place_.address)) return {};
    return concat("; MASTER_ADDR is ", place_.address, " here, so other machines cannot reach rank 0");
  }

  LineSocket& line_of(int rank) { return lines_[static_cast<std::size_t>(rank)]; }

  std::vector<int> missing() {
    std::vector<int> ranks;
    for (int rank = 1; rank < place_.world_size; ++rank) {
      if (!line_of(rank).open()) ranks.push_back(rank);
    }
    return ranks;
  }

  void tell_all(const std::string& text) const {
    for (const LineSocket& line : lines_) line.send(text);
  }

  const Placement& place_;
  Descriptor door_;
  std::vector<LineSocket> lines_;
  std::vector<LineSocket> strangers_;
  bool turned_away_ = false;
};

class Guest {
 public:
  Guest(const Placement& place, std::chrono::milliseconds timeout, const std::function<void()>& check)
      : place_(place), timeout_(timeout), check_(check), deadline_(Clock::now() + timeout) {}

  Meeting join() {
    const c10::intrusive_ptr<c10d::Store> agent =
        place_.agent_store ? make_store(place_.address, place_.ports.front(), timeout_) : nullptr;
    for (; Clock::now() < deadline_; std::this_thread::sleep_for(20ms)) {
      check_();
      std::vector<int> ports = agent ? std::vector<int>() : place_.ports;
      // After a restart, the key holds a dead port until the new rank 0 replaces it.
      if (agent && agent->check({door_key})) ports = {std::stoi(agent->get_to_str(door_key))};
      for (const int port : ports) {
        if (std::optional<Meeting> meeting = knock(port)) return std::move(*meeting);
      }
    }
    throw JobError("rank 0 did not join within the timeout of ", seconds_text(timeout_), ": rank ",
                   place_.rank, " found nobody of its job at ", place_.address, ", port ",
                   detail::join(place_.ports));
  }

 private:
  std::optional<Meeting> knock(int port) {
    LineSocket line(connect_to(host_of_rank_zero(place_), port));
    line.send(greeting(place_, place_.rank));
    // Another service may hold the port. If ours is the only one, rank 0 may just be slow to answer.
    auto patience = place_.ports.size() > 1 || place_.agent_store ? Clock::now() + 2s : deadline_;
    while (line.open() && Clock::now() < patience) {
      wait_readable({line.descriptor().get()}, 50);
      check_();
      for (const std::string& answer : line.receive()) {
        if (answer == "wait") patience = deadline_ + timeout_;  // Rank 0 will say who is missing.
        if (answer.starts_with("fail ")) throw JobError(answer.substr(5));
        if (answer.starts_with("go ") && line.open()) return enter(std::move(line), answer.substr(3));
      }
    }
    return std::nullopt;
  }

  Meeting enter(LineSocket line, const std::string& directions) const {
    Meeting meeting;
    int port = 0;
    std::istringstream(directions) >> port >> meeting.address;
    // On rank 0's machine its name may resolve to loopback; the others need the address that they used.
    if (const std::string own = local_address(line.descriptor()); !is_loopback(own)) meeting.address = own;
    meeting.store = make_store(host_of_rank_zero(place_), port, timeout_);
    meeting.lines.push_back(std::move(line));
    return meeting;
  }

  const Placement& place_;
  std::chrono::milliseconds timeout_;
  const std::function<void()>& check_;
  Clock::time_point deadline_;
};

}  // namespace

std::string ranks_text(const std::vector<int>& ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") + join(ranks, 32);
}

void expect_room_to_meet(const Placement& place) {
  // Rank 0 has two connections to each rank, and its store some more. Every rank asks for as many, so that
  // none waits for a rank 0 that has given up; Gloo takes as many on each.
  if (place.world_size > 1) {
    expect_free_descriptors((2 * place.world_size) + 12, concat("a job of ", place.world_size, " ranks"));
  }
}

Descriptor open_door(const Placement& place) {
  for (const int port : place.agent_store ? std::vector{0} : place.ports) {
    if (Descriptor door = listen_on(port, stays_on_loopback(place))) return door;
  }
  throw Error("rank 0 cannot listen on port ", join(place.ports),
              ", which is in use; set MASTER_PORT to a free one");
}

Meeting meet(const Placement& place, Descriptor door, std::chrono::milliseconds timeout,
             const std::function<void()>& check) {
  return place.rank == 0 ? Host(place, std::move(door)).gather(timeout, check)
                         : Guest(place, timeout, check).join();
}

}  // namespace fulmen::detail
