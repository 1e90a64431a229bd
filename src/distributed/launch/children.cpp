#include "distributed/launch/children.h"

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>
#include <utility>

#include <fulmen/core/error.h>

#include "distributed/launch/signals.h"

namespace fulmen::detail {
namespace {

std::atomic<pid_t> watched_parent = 0;
std::atomic<const char*> parent_death_message = nullptr;
std::atomic<bool> reports_parent_death = true;

void on_parent_death(int /*signal*/) {
  if (getppid() == watched_parent) return;  // Only the thread that started this process has ended.
  if (const char* text = parent_death_message; text != nullptr && reports_parent_death) {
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
  running_[rank] = pid;
}

void Children::send(int signal) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [rank, pid] : running_) kill(pid, signal);
}

void Children::kill_all() {
  endings();
  send(SIGKILL);
  const std::scoped_lock lock(mutex_);
  for (const auto& [rank, pid] : std::exchange(running_, {})) {
    while (waitpid(pid, nullptr, 0) < 0 && errno == EINTR) {
    }
  }
}

std::vector<Children::Ending> Children::endings() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(running_, [this](const auto& child) {
    int status = 0;  // It stays so if the program ignores SIGCHLD, and the kernel has done the waiting.
    if (waitpid(child.second, &status, WNOHANG) == 0) return false;
    endings_.push_back({.rank = child.first, .status = status});
    return true;
  });
  return endings_;
}

bool Children::wait(std::chrono::milliseconds most) {
  using namespace std::chrono_literals;
  for (const auto end = std::chrono::steady_clock::now() + most;; std::this_thread::sleep_for(2ms)) {
    endings();
    const std::scoped_lock lock(mutex_);
    if (running_.empty() || std::chrono::steady_clock::now() >= end) return running_.empty();
  }
}

void die_with_parent(pid_t parent, const char* message) {
  watched_parent = parent;
  parent_death_message = message;
  struct sigaction action{};
  action.sa_handler = on_parent_death;
  action.sa_flags = SA_RESTART;
  const int signal = SIGRTMAX - 2;
  sigaction(signal, &action, nullptr);
  prctl(PR_SET_PDEATHSIG, signal);
  on_parent_death(signal);  // It may be dead already.
}

void report_parent_death(bool reports) {
  reports_parent_death = reports;
}

}  // namespace fulmen::detail
