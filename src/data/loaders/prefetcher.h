#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include <fulmen/data/source.h>

namespace fulmen::detail {

/// Yields `make(0)`, `make(1)` and so on in order, with worker threads running ahead if there are any.
class Prefetcher {
 public:
  using Make = std::function<std::optional<RankBatch>(std::int64_t)>;

  Prefetcher(std::int64_t workers, std::int64_t depth);

  /// Drops what is left of the previous sequence. `count` is the length of the new one, if it has one.
  /// Workers call `make` with `device` as their current one.
  void start(Make make, std::optional<std::int64_t> count, const at::Device& device);

  /// An exception from `make` is thrown here, at its place in the sequence.
  std::optional<RankBatch> next();

 private:
  void work(const std::stop_token& stop);
  void top_up();
  void cancel();

  std::int64_t depth_;
  Make make_;
  std::optional<std::int64_t> count_;
  at::Device device_ = at::kCPU;
  std::int64_t ordered_ = 0;
  std::deque<std::future<std::optional<RankBatch>>> results_;

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<std::packaged_task<std::optional<RankBatch>()>> tasks_;
  std::vector<std::jthread> workers_;
};

}  // namespace fulmen::detail
