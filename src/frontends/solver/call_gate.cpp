#include "frontends/solver/call_gate.h"

#include <fulmen/core/error.h>

namespace fulmen::detail {
namespace {

[[noreturn]] void refuse_clash() {
  throw Error(
      "another call is running on this handle; threads may predict at once, but a step and each other call "
      "need "
      "it alone, so put a barrier between them");
}

}  // namespace

void CallGate::expect_not_nested() const {
  if (owner_of_turn_ == std::this_thread::get_id()) refuse_clash();
}

void CallGate::add_sharer() {
  while (const std::uint32_t flags = state_.fetch_add(1, std::memory_order_acquire) & (alone | in_turn)) {
    state_.fetch_sub(1, std::memory_order_relaxed);
    if ((flags & alone) != 0) refuse_clash();
    expect_not_nested();
    const std::scoped_lock until_the_turn_ends(turn_);
  }
}

void CallGate::begin_turn() {
  expect_not_nested();
  turn_.lock();
  owner_of_turn_ = std::this_thread::get_id();
  if ((state_.fetch_or(in_turn, std::memory_order_acquire) & alone) != 0) {
    end_turn();
    refuse_clash();
  }
  while (state_.load(std::memory_order_acquire) != in_turn) std::this_thread::yield();
}

void CallGate::end_turn() {
  owner_of_turn_ = std::thread::id();
  state_.fetch_and(~in_turn, std::memory_order_release);
  turn_.unlock();
}

void CallGate::begin_alone() {
  std::uint32_t empty = 0;
  if (!state_.compare_exchange_strong(empty, alone, std::memory_order_acquire)) refuse_clash();
}

CollectiveCall::CollectiveCall(bool has_other_ranks) {
  static std::recursive_mutex one_at_a_time;
  if (!has_other_ranks) return;
  lock_ = std::unique_lock(one_at_a_time, std::try_to_lock);
  if (!lock_)
    throw Error("another thread is in a collective call on another handle; make such calls from one thread");
}

}  // namespace fulmen::detail
