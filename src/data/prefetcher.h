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
  using Make = std::function<std::optional<Share>(std::int64_t)>;

  Prefetcher(std::int64_t workers, std::int64_t depth);
  ~Prefetcher();

  /// Drops what is left of the previous sequence. `count` is the length of the new one, if it has one.
  void start(Make make, std::optional<std::int64_t> count);

  /// An exception from `make` is thrown here, at its place in the sequence.
  std::optional<Share> next();

 private:
  void work();
  void top_up();
  void cancel();

  std::int64_t depth_;
  Make make_;
  std::optional<std::int64_t> count_;
  std::int64_t ordered_ = 0;
  std::deque<std::future<std::optional<Share>>> results_;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::packaged_task<std::optional<Share>()>> tasks_;
  std::vector<std::jthread> workers_;
  bool closing_ = false;
};

}  // namespace fulmen::detail
