#pragma once

#include <map>
#include <thread>

#include "frontends/solver/solver_batches.h"

namespace fulmen::detail {

/// Each thread's `Predictor` for each kind of batch. They hold until the model changes.
class Predictors {
 public:
  /// An empty one says that such batches must take turns.
  using OfThread = std::map<Signature, Predictor>;

  /// Any number of threads may call this, while none calls the functions below.
  OfThread* of_this_thread() {
    const auto own = threads_.find(std::this_thread::get_id());
    return own != threads_.end() ? &own->second : nullptr;
  }

  /// Returns whether this thread now has one that is not empty.
  template <class Make>
  bool prepare(const Signature& signature, const Make& make) {
    if (threads_.size() > most_threads) clear();  // Most of those have ended.
    OfThread& own = threads_[std::this_thread::get_id()];
    if (own.size() > most_signatures) own.clear();
    if (!own.contains(signature)) own.emplace(signature, make());
    return static_cast<bool>(own.at(signature));
  }

  void clear() { threads_.clear(); }

 private:
  static constexpr std::size_t most_threads = 4096;
  static constexpr std::size_t most_signatures = 64;

  std::map<std::thread::id, OfThread> threads_;
};

}  // namespace fulmen::detail
