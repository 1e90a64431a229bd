#include "distributed/sockets.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <memory>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <fulmen/core/error.h>

namespace fulmen::detail {
namespace {

constexpr std::size_t longest_line = 1U << 14U;
constexpr char escaped_newline = '\x1f';

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Addresses resolve(const char* host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const bool resolved = getaddrinfo(host, std::to_string(port).c_str(), &hints, &found) == 0;
  return {resolved ? found : nullptr, freeaddrinfo};
}

void set_option(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

/// Trying again would not help.
void throw_if_exhausted(const Descriptor& socket, const char* action) {
  if (!socket && (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM)) {
    throw_errno(action);
  }
}

std::pair<std::string, int> local_end(const Descriptor& socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (getsockname(socket.get(), generic, &size) != 0 ||
      getnameinfo(generic, size, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    throw_errno("find a socket's address");
  }
  std::string_view text = host.data();
  if (constexpr std::string_view mapped = "::ffff:"; text.starts_with(mapped)) {
    text.remove_prefix(mapped.size());
  }
  return {std::string(text), std::stoi(port.data())};
}

}  // namespace

bool is_loopback(std::string_view address) {
  return address == "localhost" || address == "::1" || address.starts_with("127.");
}

Descriptor listen_on(int port, bool loopback) {
  for (const char* host : loopback ? std::vector{"127.0.0.1"} : std::vector{"::", "0.0.0.0"}) {
    const Addresses address = resolve(host, port);
    if (!address) continue;
    Descriptor listener(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (!listener) continue;
    set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address->ai_family == AF_INET6) set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(listener.get(), address->ai_addr, address->ai_addrlen) == 0 &&
        listen(listener.get(), SOMAXCONN) == 0) {
      return listener;
    }
    if (errno == EADDRINUSE) return Descriptor();
  }
  throw_errno(concat("listen on port ", port));
}

Descriptor connect_to(const std::string& host, int port) {
  const Addresses addresses = resolve(host.c_str(), port);
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    Descriptor connection(socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    throw_if_exhausted(connection, "open a connection to rank 0");
    if (!connection ||
        (connect(connection.get(), address->ai_addr, address->ai_addrlen) != 0 && errno != EINPROGRESS)) {
      continue;
    }
    pollfd done{.fd = connection.get(), .events = POLLOUT, .revents = 0};
    if (poll(&done, 1, 1000) != 1 || done.revents != POLLOUT) continue;
    // While nobody listens on a port that the kernel may hand out, a socket can connect to itself.
    sockaddr_storage own{};
    socklen_t size = sizeof own;
    getsockname(connection.get(), reinterpret_cast<sockaddr*>(&own), &size);
    if (size != address->ai_addrlen || std::memcmp(&own, address->ai_addr, size) != 0) return connection;
  }
  return Descriptor();
}

Descriptor accept_from(const Descriptor& listener) {
  Descriptor connection(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  throw_if_exhausted(connection, "accept a rank's connection");
  return connection;
}

int local_port(const Descriptor& socket) {
  return local_end(socket).second;
}

std::string local_address(const Descriptor& socket) {
  return local_end(socket).first;
}

LineSocket::LineSocket(Descriptor socket) : socket_(std::move(socket)) {
  if (socket_) set_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
}

void LineSocket::send(std::string line) const {
  line.resize(std::min(line.size(), longest_line - 1));
  std::ranges::replace(line, '\n', escaped_newline);
  line += '\n';
  if (socket_) ::send(socket_.get(), line.data(), line.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

std::vector<std::string> LineSocket::receive() {
  std::vector<std::string> lines;
  std::array<char, 4096> chunk{};
  while (socket_) {
    const ssize_t got = recv(socket_.get(), chunk.data(), chunk.size(), MSG_DONTWAIT);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) break;
    if (got <= 0 || unfinished_.size() > longest_line) {
      close();
      break;
    }
    for (const char c : std::string_view(chunk.data(), static_cast<std::size_t>(got))) {
      if (c == '\n') {
        lines.push_back(std::exchange(unfinished_, {}));
      } else {
        unfinished_ += c == escaped_newline ? '\n' : c;
      }
    }
  }
  return lines;
}

void wait_readable(const std::vector<int>& sockets, int milliseconds) {
  std::vector<pollfd> watched;
  watched.reserve(sockets.size());
  for (const int socket : sockets) watched.push_back({.fd = socket, .events = POLLIN, .revents = 0});
  poll(watched.data(), watched.size(), milliseconds);
}

}  // namespace fulmen::detail
