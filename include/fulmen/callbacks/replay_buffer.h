#pragma once

#include <cstdint>
#include <mutex>
#include <tuple>
#include <vector>

#include <fulmen/data/batch.h>
#include <fulmen/trainer/callback.h>

namespace fulmen {

struct ReplayBufferOptions {
  /// The samples that each rank keeps. Past that, a new one takes the place of the oldest.
  Count capacity = 10'000;
};

/// What all replay buffers have, whatever their batches.
class ReplayBufferBase : public Callback {
 public:
  using Options = ReplayBufferOptions;

  /// The samples that it holds.
  std::int64_t size() const;

  void setup(Context& ctx) override;
  std::string state_key() const override { return "ReplayBuffer"; }

 protected:
  explicit ReplayBufferBase(const Options& options);
  void add_rows(Value batch);
  Value sample_rows(std::int64_t count);

 private:
  Value save_rows() const;
  void load_rows(const Value& saved);
  void allocate(Value layout);

  const std::int64_t capacity_;
  mutable std::mutex mutex_;
  /// A batch without samples, and a ring of `capacity_` rows for each of its tensors.
  Value layout_;
  std::vector<at::Tensor> rings_;
  std::int64_t size_ = 0;
  std::int64_t next_ = 0;
  std::uint64_t seed_ = 0;
  std::uint64_t draws_ = 0;
};

/// Keeps a rank's latest samples in the CPU's memory, and draws batches from them. Checkpoints hold it. Any
/// thread may call it.
///
///     auto& replay = trainer.add<fulmen::ReplayBuffer<>>({.capacity = 50'000});
///     replay.add(simulator.next_batch());
///     stepper.step(replay.sample(64));
template <class Batch = torch::data::Example<>>
class ReplayBuffer : public ReplayBufferBase {
 public:
  explicit ReplayBuffer(const Options& options = {}) : ReplayBufferBase(options) {}

  /// Copies the samples of `batch`, whose tensors have a row for each. All else in it must stay the same.
  void add(const Batch& batch) { add_rows(to_value(parts_of(batch))); }

  /// Each of the `count` samples is any of those that it holds, with equal chances. The draws follow from the
  /// fit's seed, the rank and the number of earlier draws. Throws if it is empty.
  Batch sample(Count count) {
    Batch batch{};
    auto parts = parts_of(batch);
    from_value(sample_rows(count), parts);
    return batch;
  }

 private:
  template <class AnyBatch>
  static auto parts_of(AnyBatch& batch) {
    if constexpr (detail::ExampleLike<Batch>) {
      return std::tie(batch.data, batch.target);
    } else {
      return std::tie(batch);
    }
  }
};

}  // namespace fulmen
