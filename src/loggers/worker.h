#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace fulmen::detail {

/// Runs tasks in order on a thread of its own, so that a slow disk does not hold training up. What a task
/// throws comes out of the next call.
class Worker {
 public:
  Worker();
  /// Finishes the tasks first.
  ~Worker();

  /// Waits only if thousands of tasks are queued.
  void post(std::function<void()> task);
  void drain();

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  std::exception_ptr failure_;
  bool closing_ = false;
  std::jthread thread_;
};

}  // namespace fulmen::detail
