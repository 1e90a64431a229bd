#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <fulmen/core/metrics.h>

#include "core/files.h"
#include "distributed/lifeline.h"
#include "distributed/placement.h"

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace fulmen::detail {

enum class Patience : std::uint8_t {
  until_timeout,
  /// For as long as every rank shows signs of life.
  while_rank_zero_works,
};

/// The ranks of a job, and their collectives. A single process is a group of one.
///
/// Every collective opens with one exchange of the same small size, which carries its name. So ranks that
/// call different things still meet, and all throw a `JobError` that says who called what.
class Group {
 public:
  Group();
  /// Meets the other ranks. Only rank 0 has a `door`.
  Group(Placement place, const JobSettings& settings, Descriptor door, const Supervision& supervision);
  ~Group();

  const Placement& place() const { return place_; }
  int rank() const { return place_.rank; }
  int size() const { return place_.world_size; }
  void set_timeout(std::chrono::milliseconds timeout);

  /// Gives tensors on `device` a backend of their own. Where `make` gives none, they go by way of the CPU.
  using MakeBackend =
      std::function<c10::intrusive_ptr<c10d::Backend>(const c10::intrusive_ptr<c10d::Store>&)>;
  void connect_device(const at::Device& device, const MakeBackend& make);

  /// Every rank's `payload`, by rank.
  std::vector<std::string> exchange(std::string_view name, std::string_view payload = {},
                                    Patience patience = Patience::until_timeout);

  /// These work in place. The ranks must have agreed on shapes and types, in an exchange just before.
  void all_reduce(const at::Tensor& tensor, Reduce reduce);
  void broadcast(const at::Tensor& tensor, int root);

  /// Starts summing a contiguous tensor with no exchange before it. One must come before `finish_sums`.
  void start_sum(const at::Tensor& tensor);
  void finish_sums();

  /// Makes the other ranks throw at their next collective, with `what` after this rank's name. If they do not
  /// come within seconds, the job ends.
  void announce_failure(const std::string& what) noexcept;

  /// Whether the ranks can still meet.
  bool sound() const;

  /// See `Lifeline`.
  void engage(bool engaged);
  void leave();

 private:
  class Links;

  at::Tensor stage(const at::Tensor& tensor) const;

  Placement place_;
  std::unique_ptr<Links> links_;
};

}  // namespace fulmen::detail
