#pragma once

#include <string>
#include <vector>

#include "base/core/files.h"

namespace fulmen::detail {

/// A socket that listens on loopback or on every interface. Empty if the port is taken.
Descriptor listen_on(int port, bool loopback);
/// Empty if nobody answers there within a second.
Descriptor connect_to(const std::string& host, int port);
/// Empty if nobody is waiting.
Descriptor accept_from(const Descriptor& listener);

struct Endpoint {
  std::string address;
  int port;
};
Endpoint local_end(const Descriptor& socket);

/// A connection that carries lines of text, and never blocks.
class LineSocket {
 public:
  explicit LineSocket(Descriptor socket = Descriptor());

  const Descriptor& descriptor() const { return socket_; }
  bool open() const { return static_cast<bool>(socket_); }
  void close() { socket_ = Descriptor(); }

  /// What the peer has no space for is dropped: it has not read for hours.
  void send(std::string line) const;
  /// The lines that have arrived. The socket closes when the peer's does.
  std::vector<std::string> receive();

 private:
  Descriptor socket_;
  std::string unfinished_;
};

void send_to_all(const std::vector<LineSocket>& sockets, const std::string& line);

/// Waits until one of `sockets` or `listener` can be read, or `milliseconds` have passed.
void wait_readable(const std::vector<LineSocket>& sockets, int milliseconds,
                   const Descriptor& listener = Descriptor());

}  // namespace fulmen::detail
