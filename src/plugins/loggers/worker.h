#pragma once

#include <exception>
#include <functional>

#include <c10/core/thread_pool.h>
#include <c10/util/Synchronized.h>

namespace fulmen::detail {

/// Runs tasks in order on a thread of its own, so that a slow disk does not hold training up. What a task
/// throws comes out of the next call. It finishes its tasks before it is destroyed.
class Worker {
 public:
  ~Worker() { thread_.waitWorkComplete(); }

  /// Waits once in thousands of tasks, which bounds the queue.
  void post(std::function<void()> task) {
    ++posted_ % 10'000 == 0 ? drain() : rethrow_failure();
    thread_.run([this, task = std::move(task)] {
      try {
        task();
      } catch (...) {
        failure_.withLock([](std::exception_ptr& failure) { failure = std::current_exception(); });
      }
    });
  }

  void drain() {
    thread_.waitWorkComplete();
    rethrow_failure();
  }

 private:
  void rethrow_failure() {
    failure_.withLock([](std::exception_ptr& failure) {
      if (failure) std::rethrow_exception(std::exchange(failure, nullptr));
    });
  }

  std::int64_t posted_ = 0;
  c10::Synchronized<std::exception_ptr> failure_;
  c10::ThreadPool thread_{1};
};

}  // namespace fulmen::detail
