#include "distributed/transport/rendezvous.h"

#include <sstream>
#include <thread>

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <fulmen/distributed/job.h>

#include "base/core/messages.h"
#include "base/core/resources.h"
#include "base/core/text.h"

// A handshake comes before `TCPStore`, for what that cannot do. It tells this job from whatever else holds a
// port, can stop waiting when a rank dies, names the ranks that are missing, and leaves the watchdog a socket
// to each rank, which closes at its death. A rank says "fulmen RANK SIZE TOKEN". Rank 0 answers "wait", and
// then "fail CAUSE" or "go PORT ADDRESS" with a new store, which holds nothing of an earlier attempt.
namespace fulmen::detail {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;
using std::chrono::milliseconds;

constexpr const char* port_key = "fulmen/port";

/// With a `listener`, this process serves the store.
c10::intrusive_ptr<c10d::Store> open_store(const std::string& host, int port, milliseconds timeout,
                                           Descriptor listener = Descriptor()) {
  c10d::TCPStoreOptions options{.port = static_cast<std::uint16_t>(port),
                                .isServer = static_cast<bool>(listener),
                                .waitWorkers = false,
                                .timeout = timeout};
  if (listener) options.masterListenFd = listener.release();
  return c10::make_intrusive<c10d::TCPStore>(host, options);
}

/// Once `socket` has greeted, moves it to its place among `ranks`, or closes it.
void identify(const Placement& place, LineSocket& socket, std::vector<LineSocket>& ranks, bool& warned) {
  const std::vector<std::string> said = socket.receive();
  if (said.empty()) return;
  std::string word;
  std::size_t rank = 0;
  std::size_t size = 0;
  std::istringstream(said.front()) >> word >> rank >> size;
  const bool same_job = word == "fulmen" && said.front().ends_with(' ' + place.token);
  if (same_job && size == ranks.size() && rank > 0 && rank < size && !ranks[rank].open()) {
    socket.send("wait");
    std::swap(ranks[rank], socket);
  } else if (same_job && !std::exchange(warned, true)) {
    rank_zero_warn(concat(
        "turned away a process that calls itself rank ", rank, " of ", size, ", as this job has ",
        place.world_size,
        " ranks, each once; give every node the same devices and num_nodes, and a NODE_RANK of its own"));
  }
  socket.close();
}

void accept_ranks(const Placement& place, const Descriptor& listener, std::vector<LineSocket>& ranks,
                  milliseconds timeout, const std::function<void()>& check) {
  const std::string hint =
      (place.one_machine() && place.token != Placement().token) || !is_loopback(place.address)
          ? ""
          : concat("; MASTER_ADDR is ", place.address, " here, so other machines cannot reach rank 0");
  std::vector<LineSocket> unidentified;
  bool warned_of_rank = false;
  bool warned_of_wait = false;
  for (const auto start = Clock::now();; wait_readable(unidentified, 20, listener)) {
    while (Descriptor accepted = accept_from(listener)) unidentified.emplace_back(std::move(accepted));
    for (LineSocket& socket : ranks) socket.receive();  // A rank that has gone frees its place for another.
    for (LineSocket& socket : unidentified) identify(place, socket, ranks, warned_of_rank);
    std::erase_if(unidentified, std::not_fn(&LineSocket::open));

    std::vector<int> missing;
    for (int rank = 1; rank < place.world_size; ++rank) {
      if (!ranks[static_cast<std::size_t>(rank)].open()) missing.push_back(rank);
    }
    if (missing.empty()) return;
    check();
    if (Clock::now() - start > timeout) {
      throw JobError(ranks_text(missing), " did not join within the timeout of ", seconds_text(timeout),
                     hint);
    }
    if (Clock::now() - start > 60s && !std::exchange(warned_of_wait, true)) {
      rank_zero_warn(concat("still waiting for ", ranks_text(missing), " to join", hint));
    }
  }
}

/// Empty unless this job's rank 0 is at `port`, and first answers before `limit`.
std::optional<Connections> try_port(const Placement& place, int port, Clock::time_point limit,
                                    milliseconds timeout, const std::function<void()>& check) {
  const std::string host = place.on_loopback() ? "127.0.0.1" : place.address;
  Connections job;
  LineSocket& socket = job.sockets.emplace_back(connect_to(host, port));
  socket.send(concat("fulmen ", place.rank, ' ', place.world_size, ' ', place.token));
  while (socket.open() && Clock::now() < limit) {
    wait_readable(job.sockets, 50);
    check();
    for (const std::string& answer : socket.receive()) {
      if (answer == "wait") limit = Clock::now() + 2 * timeout;  // Rank 0 will say who is missing.
      if (answer.starts_with("fail ")) throw JobError(answer.substr(5));
      if (!answer.starts_with("go ") || !socket.open()) continue;
      std::istringstream(answer.substr(3)) >> port >> job.address;
      // On rank 0's machine its name may resolve to loopback; the others need the address that they used.
      const std::string own = local_end(socket.descriptor()).address;
      if (!is_loopback(own)) job.address = own;
      job.store = open_store(host, port, timeout);
      return job;
    }
  }
  return std::nullopt;
}

}  // namespace

Descriptor prepare_rendezvous(Placement& place) {
  if (place.world_size == 1) return Descriptor();
  // Short of descriptors, c10d tries again and again. Rank 0 has two to each rank, and its store some more.
  // Every rank asks for as many, so that none waits for a rank 0 that has given up.
  reserve_descriptors((2 * place.world_size) + 12, concat("a job of ", place.world_size, " ranks"));
  if (place.rank != 0) return Descriptor();
  for (const int port : place.agent_store ? std::vector{0} : place.ports) {
    Descriptor listener = listen_on(port, place.on_loopback());
    if (!listener) continue;
    if (!place.agent_store) place.ports = {local_end(listener).port};
    return listener;
  }
  throw Error("rank 0 cannot listen on port ", join(place.ports),
              ", which is in use; set MASTER_PORT to a free one");
}

Connections host_job(const Placement& place, Descriptor listener, milliseconds timeout,
                     const std::function<void()>& check) {
  Connections job;
  job.sockets.resize(static_cast<std::size_t>(place.world_size));
  try {
    if (place.agent_store) {
      open_store(place.address, place.ports.front(), timeout)
          ->set(port_key, concat(local_end(listener).port));
    }
    accept_ranks(place, listener, job.sockets, timeout, check);
    for (const LineSocket& socket : job.sockets) {
      if (socket.open() && is_loopback(job.address)) job.address = local_end(socket.descriptor()).address;
    }
    Descriptor store_listener = listen_on(0, place.on_loopback());
    const int port = local_end(store_listener).port;
    job.store = open_store("127.0.0.1", port, timeout, std::move(store_listener));
    send_to_all(job.sockets, concat("go ", port, ' ', job.address));
    return job;
  } catch (const std::exception&) {
    send_to_all(job.sockets, "fail " + describe(std::current_exception()));
    throw;
  }
}

Connections join_job(const Placement& place, milliseconds timeout, const std::function<void()>& check) {
  const auto deadline = Clock::now() + timeout;
  const auto agent = place.agent_store ? open_store(place.address, place.ports.front(), timeout) : nullptr;
  for (; Clock::now() < deadline; std::this_thread::sleep_for(20ms)) {
    check();
    std::vector<int> ports = agent ? std::vector<int>() : place.ports;
    // After a restart, the key holds a dead port until the new rank 0 replaces it.
    if (agent && agent->check({port_key})) ports = {std::stoi(agent->get_to_str(port_key))};
    for (const int port : ports) {
      // Another service may hold the port. If ours is the only one, rank 0 may just be slow to answer.
      const auto limit = ports.size() > 1 || agent ? Clock::now() + 2s : deadline;
      if (auto job = try_port(place, port, limit, timeout, check)) return std::move(*job);
    }
  }
  throw JobError("rank 0 did not join within the timeout of ", seconds_text(timeout), ": rank ", place.rank,
                 " found nobody of its job at ", place.address, ", port ", join(place.ports));
}

}  // namespace fulmen::detail
