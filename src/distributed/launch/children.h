#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <string>
#include <sys/types.h>
#include <vector>

namespace fulmen::detail {

/// The ranks that this process has started. They end with it.
class Children {
 public:
  Children() = default;
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;
  ~Children() { kill_all(); }

  void add(int rank, pid_t pid);
  void send(int signal);
  void kill_all();

  struct Ending {
    int rank;
    int status;  ///< As from `waitpid`.
    std::string text() const;
  };
  /// Those that have ended by themselves, in the order in which that was noticed.
  std::vector<Ending> endings();
  /// Returns whether all have ended within that time.
  bool wait(std::chrono::milliseconds most);

 private:
  std::mutex mutex_;
  std::map<int, pid_t> running_;  ///< By rank.
  std::vector<Ending> endings_;
};

/// In a child: ends this process when `parent` dies, however that happens. A `message` that is not null is
/// written to standard error first.
void die_with_parent(pid_t parent, const char* message);
/// Turns that message off and on.
void report_parent_death(bool reports);

}  // namespace fulmen::detail
