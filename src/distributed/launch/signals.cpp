#include "distributed/launch/signals.h"

#include <algorithm>
#include <atomic>
#include <map>

#include <fulmen/core/error.h>

namespace fulmen::detail {
namespace {

std::atomic<int> first_signal = 0;
std::atomic<int> termination_signal = 0;
std::atomic<int> signal_to_raise = 0;
std::atomic<bool> interrupted = false;
std::atomic<bool> repeats_expected = false;

void note(int signal) {
  int none = 0;
  first_signal.compare_exchange_strong(none, signal);
  if (signal == SIGINT || signal == SIGTERM) termination_signal = signal;
  if (signal == SIGINT && interrupted.exchange(true) && !repeats_expected) {
    std::signal(SIGINT, SIG_DFL);
    std::raise(SIGINT);
  }
}

struct sigaction action_for(int signal) {
  struct sigaction current{};
  sigaction(signal, nullptr, &current);
  return current;
}

}  // namespace

SignalCatcher::SignalCatcher(const std::vector<int>& signals) {
  for (const int signal : signals) {
    const struct sigaction previous = action_for(signal);
    if (previous.sa_handler == SIG_IGN || previous.sa_handler == note) continue;
    struct sigaction action{};
    action.sa_handler = note;
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, nullptr);
    replaced_.emplace_back(signal, previous);
  }
}

SignalCatcher::~SignalCatcher() {
  for (const auto& [signal, previous] : replaced_) sigaction(signal, &previous, nullptr);
  if (replaced_.empty()) return;  // The flags are those of an outer catcher.
  first_signal = 0;
  termination_signal = 0;
  interrupted = false;
  if (const int signal = signal_to_raise.exchange(0)) std::raise(signal);
}

int SignalCatcher::caught() {
  return first_signal;
}

int SignalCatcher::caught_termination() {
  return termination_signal;
}

void SignalCatcher::raise_afterwards(int signal) {
  signal_to_raise = signal;
}

bool SignalCatcher::replaced_default(int signal) const {
  return std::ranges::any_of(replaced_, [&](const auto& entry) {
    return entry.first == signal && entry.second.sa_handler == SIG_DFL;
  });
}

void SignalCatcher::expect_repeats() {
  repeats_expected = true;
}

bool is_fatal(int signal) {
  return action_for(signal).sa_handler == SIG_DFL;
}

std::string signal_name(int signal) {
  const std::map<int, const char*> names = {{SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},
                                            {SIGHUP, "SIGHUP"},   {SIGILL, "SIGILL"},   {SIGINT, "SIGINT"},
                                            {SIGKILL, "SIGKILL"}, {SIGPIPE, "SIGPIPE"}, {SIGSEGV, "SIGSEGV"},
                                            {SIGTERM, "SIGTERM"}, {SIGUSR1, "SIGUSR1"}, {SIGUSR2, "SIGUSR2"}};
  const auto found = names.find(signal);
  return found == names.end() ? concat("signal ", signal) : found->second;
}

}  // namespace fulmen::detail
