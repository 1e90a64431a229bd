#include "loggers/worker.h"

#include <utility>

namespace fulmen::detail {

void Worker::post(std::function<void()> task) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return tasks_.size() < 10'000; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  tasks_.push_back(std::move(task));
  changed_.notify_all();
}

void Worker::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return tasks_.empty(); });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Worker::work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [this] { return !tasks_.empty(); })) {
    const std::function<void()> task = std::move(tasks_.front());  // Its place stays taken until it is done.
    lock.unlock();
    std::exception_ptr thrown;
    try {
      task();
    } catch (...) {
      thrown = std::current_exception();
    }
    lock.lock();
    if (thrown) failure_ = thrown;
    tasks_.pop_front();
    changed_.notify_all();
  }
}

}  // namespace fulmen::detail
