#include "distributed/children.h"

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

#include <fulmen/core/error.h>

#include "distributed/signals.h"

namespace fulmen::detail {
namespace {

std::atomic<pid_t> followed = 0;
std::atomic<const char*> parting_words = nullptr;
std::atomic<bool> speaking = true;

void on_parents_death(int /*signal*/) {
  if (getppid() == followed) return;  // Only the thread that started this process has ended.
  if (const char* text = parting_words; text != nullptr && speaking) {
    [[maybe_unused]] const auto written = write(STDERR_FILENO, text, std::strlen(text));
  }
  _exit(1);
}

}  // namespace

std::string Children::Ending::text() const {
  if (WIFSIGNALED(status)) return concat("rank ", rank, " was killed by ", signal_name(WTERMSIG(status)));
  return concat("rank ", rank, " exited with status ", WEXITSTATUS(status));
}

void Children::add(int rank, pid_t pid) {
  const std::scoped_lock lock(mutex_);
  running_.push_back({.rank = rank, .pid = pid});
}

void Children::send(int signal) {
  const std::scoped_lock lock(mutex_);
  for (const Child& child : running_) kill(child.pid, signal);
}

void Children::kill_all() {
  endings();
  send(SIGKILL);
  const std::scoped_lock lock(mutex_);
  for (const Child& child : std::exchange(running_, {})) {
    while (waitpid(child.pid, nullptr, 0) < 0 && errno == EINTR) {
    }
  }
}

std::vector<Children::Ending> Children::endings() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(running_, [this](const Child& child) {
    int status = 0;  // It stays so if the program ignores SIGCHLD, and the kernel has done the waiting.
    if (waitpid(child.pid, &status, WNOHANG) == 0) return false;
    endings_.push_back({.rank = child.rank, .status = status});
    return true;
  });
  return endings_;
}

bool Children::all_ended() {
  endings();
  const std::scoped_lock lock(mutex_);
  return running_.empty();
}

bool Children::wait(std::chrono::milliseconds most) {
  const auto end = std::chrono::steady_clock::now() + most;
  while (!all_ended() && std::chrono::steady_clock::now() < end) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return all_ended();
}

void follow_parent(pid_t parent, const char* last_words) {
  followed = parent;
  parting_words = last_words;
  struct sigaction action{};
  action.sa_handler = on_parents_death;
  action.sa_flags = SA_RESTART;
  const int signal = SIGRTMAX - 2;
  sigaction(signal, &action, nullptr);
  prctl(PR_SET_PDEATHSIG, signal);
  on_parents_death(signal);  // It may be dead already.
}

void speak_of_parents_death(bool speak) {
  speaking = speak;
}

}  // namespace fulmen::detail
