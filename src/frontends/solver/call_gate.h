#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include <c10/util/ScopeExit.h>

namespace fulmen::detail {

/// Says which calls may be in a handle together. A call is in for as long as the result of its function
/// lives.
///
/// Predictions wait for each other where they must. A call that changes the fit waits for none, and none
/// waits for it: the later of the two throws. So no clash can hang, whatever the other ranks are doing.
class CallGate {
 public:
  /// For a prediction that changes nothing.
  auto share() {
    add_sharer();
    return c10::make_scope_exit([this] { state_.fetch_sub(1, std::memory_order_release); });
  }
  /// For a prediction that needs the handle to itself.
  auto take_turn() {
    begin_turn();
    return c10::make_scope_exit([this] { end_turn(); });
  }
  /// For any other call.
  auto enter_alone() {
    begin_alone();
    return c10::make_scope_exit([this] { state_.fetch_and(~alone, std::memory_order_release); });
  }

 private:
  static constexpr std::uint32_t alone = 1U << 31U;
  static constexpr std::uint32_t in_turn = 1U << 30U;

  void add_sharer();
  void begin_turn();
  void end_turn();
  void begin_alone();
  void expect_not_nested() const;

  /// The two flags, plus the number of sharers. It has a cache line to itself, as every prediction writes to
  /// it.
  alignas(128) std::atomic<std::uint32_t> state_ = 0;
  alignas(128) std::mutex turn_;
  std::atomic<std::thread::id> owner_of_turn_;
};

/// Marks a call that ranks make together. Two threads in such calls on different handles would each wait for
/// the generators, in an order that may differ between the ranks. So the second one throws.
class CollectiveCall {
 public:
  explicit CollectiveCall(bool has_other_ranks);

 private:
  std::unique_lock<std::recursive_mutex> lock_;
};

}  // namespace fulmen::detail
