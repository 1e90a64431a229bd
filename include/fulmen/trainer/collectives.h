#pragma once

#include <string_view>
#include <vector>

#include <fulmen/core/convert.h>
#include <fulmen/core/metrics.h>

namespace fulmen {

namespace detail {
class Group;
struct Placement;
}  // namespace detail

/// Rank queries and collectives: those of `Context` in hooks, and of `Trainer` outside them. Every rank must
/// make the same collective calls in the same order; if they differ, all throw a `JobError`.
class Collectives {
 public:
  /// This process's number in the job, from 0.
  int rank() const;
  /// The ranks in the job.
  int world_size() const;
  /// This process's number on its machine.
  int local_rank() const;
  /// Its machine's number.
  int node_rank() const;
  /// Whether this is rank 0, which prints and writes the files.
  bool is_global_zero() const { return rank() == 0; }

  /// Waits until every rank has called it with the same name.
  void barrier(std::string_view name = {});

  /// The `value` of rank `root`. It may be anything that `to_value` converts.
  template <class T>
  T broadcast(T value, int root = 0) {
    const Value received = broadcast_value(rank() == root ? to_value(value) : Value(), root);
    if (rank() != root) from_value(received, value);
    return value;
  }

  /// Every rank's `value`, by rank. Tensors may differ in shape; they come back on the CPU, without
  /// gradients.
  template <class T>
  std::vector<T> all_gather(const T& value) {
    return from_value<std::vector<T>>(gather_values(to_value(value)));
  }

  /// The reduction of every rank's value, element by element. It has no gradient.
  at::Tensor all_reduce(const at::Tensor& tensor, Reduce reduce = Reduce::sum);
  double all_reduce(double value, Reduce reduce = Reduce::sum);

 protected:
  Collectives() = default;
  Collectives(const Collectives&) = default;
  Collectives& operator=(const Collectives&) = default;
  ~Collectives() = default;

 private:
  virtual const detail::Placement& place() const = 0;
  /// The group, for a collective called `name`. Throws where none is allowed.
  virtual detail::Group& group_for(std::string_view name) = 0;

  Value broadcast_value(const Value& value, int root);
  Value gather_values(const Value& value);
};

}  // namespace fulmen
