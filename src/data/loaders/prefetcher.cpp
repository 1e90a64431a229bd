#include "data/loaders/prefetcher.h"

#include <utility>

#include <c10/core/DeviceGuard.h>

namespace fulmen::detail {

Prefetcher::Prefetcher(std::int64_t workers, std::int64_t depth) : depth_(depth) {
  for (std::int64_t i = 0; i < workers; ++i)
    workers_.emplace_back([this](const std::stop_token& stop) { work(stop); });
}

void Prefetcher::start(Make make, std::optional<std::int64_t> count, const at::Device& device) {
  cancel();
  device_ = device;
  make_ = std::move(make);
  count_ = count;
  ordered_ = 0;
  if (!workers_.empty()) top_up();
}

std::optional<RankBatch> Prefetcher::next() {
  if (workers_.empty()) return count_ && ordered_ >= *count_ ? std::nullopt : make_(ordered_++);
  if (results_.empty()) return std::nullopt;
  auto result = std::move(results_.front());
  results_.pop_front();
  std::optional<RankBatch> batch = result.get();
  if (batch) top_up();
  return batch;
}

void Prefetcher::work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (wake_.wait(lock, stop, [this] { return !tasks_.empty(); }) && !stop.stop_requested()) {
    auto task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    lock.lock();
  }
}

void Prefetcher::top_up() {
  const std::scoped_lock lock(mutex_);
  while (std::ssize(results_) < depth_ && (!count_ || ordered_ < *count_)) {
    const auto make = [this, number = ordered_++] {
      const c10::DeviceGuard own(device_);
      return make_(number);
    };
    results_.push_back(tasks_.emplace_back(make).get_future());
    wake_.notify_one();
  }
}

void Prefetcher::cancel() {
  {
    const std::scoped_lock lock(mutex_);
    tasks_.clear();
  }
  for (const auto& result : results_) result.wait();
  results_.clear();
}

}  // namespace fulmen::detail
