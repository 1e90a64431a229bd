#pragma once

#include <chrono>
#include <mutex>
#include <optional>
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
  bool all_ended();
  /// Returns whether all have ended within that time.
  bool wait(std::chrono::milliseconds most);

 private:
  struct Child {
    int rank;
    pid_t pid;
  };

  std::mutex mutex_;
  std::vector<Child> running_;
  std::vector<Ending> endings_;
};

/// In a child: ends this process when `parent` dies, however that happens. `last_words`, if not null, are
/// written to standard error first.
void follow_parent(pid_t parent, const char* last_words);
/// Turns those words off and on.
void speak_of_parents_death(bool speak);

}  // namespace fulmen::detail
