#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace fulmen::detail {

/// Runs tasks in order on a thread of its own, so that a slow disk does not hold training up. What a task
/// throws comes out of the next call. It finishes its tasks before it is destroyed.
class Worker {
 public:
  /// Waits only if thousands of tasks are queued.
  void post(std::function<void()> task);
  void drain();

 private:
  void work(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::function<void()>> tasks_;
  std::exception_ptr failure_;
  std::jthread thread_{[this](const std::stop_token& stop) { work(stop); }};
};

}  // namespace fulmen::detail
