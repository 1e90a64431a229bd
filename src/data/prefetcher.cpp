#include "data/prefetcher.h"

#include <dlfcn.h>
#include <utility>

#include <ATen/Parallel.h>

namespace fulmen::detail {
namespace {

/// Otherwise each worker would start OpenMP threads of its own, which spin between its operators.
/// `at::set_num_threads` would change other threads too.
void keep_operators_on_this_thread() {
  at::internal::lazy_init_num_threads();
  if (void* set_threads = dlsym(RTLD_DEFAULT, "omp_set_num_threads"))
    reinterpret_cast<void (*)(int)>(set_threads)(1);
}

}  // namespace

Prefetcher::Prefetcher(std::int64_t workers, std::int64_t depth) : depth_(depth) {
  for (std::int64_t i = 0; i < workers; ++i) {
    workers_.emplace_back([this, workers](const std::stop_token& stop) {
      if (workers > 1) keep_operators_on_this_thread();
      work(stop);
    });
  }
}

void Prefetcher::start(Make make, std::optional<std::int64_t> count) {
  cancel();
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
    results_.push_back(
        tasks_.emplace_back([this, number = ordered_++] { return make_(number); }).get_future());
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
