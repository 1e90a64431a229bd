#include "distributed/transport/sockets.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <fulmen/core/error.h>

namespace fulmen::detail {
namespace {

constexpr int socket_type = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;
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

/// Takes what `socket` or `accept4` returned, and throws if trying again would not help.
Descriptor own_socket(int number, const char* action) {
  if (number < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM)) {
    throw_errno(action);
  }
  return Descriptor(number);
}

}  // namespace

Endpoint local_end(const Descriptor& socket) {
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

Descriptor listen_on(int port, bool loopback) {
  for (const char* host : loopback ? std::vector{"127.0.0.1"} : std::vector{"::", "0.0.0.0"}) {
    const Addresses address = resolve(host, port);
    if (!address) continue;
    Descriptor listener(socket(address->ai_family, socket_type, 0));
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
    Descriptor connection =
        own_socket(socket(address->ai_family, socket_type, 0), "open a connection to rank 0");
    if (!connection ||
        (connect(connection.get(), address->ai_addr, address->ai_addrlen) != 0 && errno != EINPROGRESS)) {
      continue;
    }
    pollfd done{.fd = connection.get(), .events = POLLOUT, .revents = 0};
    if (poll(&done, 1, 1000) != 1 || done.revents != POLLOUT) continue;
    // While nobody listens on a port that the kernel may hand out, a socket can connect to itself.
    if (local_end(connection).port != port) return connection;
  }
  return Descriptor();
}

Descriptor accept_from(const Descriptor& listener) {
  return own_socket(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept a rank's connection");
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

void send_to_all(const std::vector<LineSocket>& sockets, const std::string& line) {
  for (const LineSocket& socket : sockets) socket.send(line);
}

void wait_readable(const std::vector<LineSocket>& sockets, int milliseconds, const Descriptor& listener) {
  std::vector<pollfd> watched = {{.fd = listener.get(), .events = POLLIN, .revents = 0}};
  for (const LineSocket& socket : sockets) {
    if (socket.open()) watched.push_back({.fd = socket.descriptor().get(), .events = POLLIN, .revents = 0});
  }
  poll(watched.data(), watched.size(), milliseconds);
}

}  // namespace fulmen::detail
