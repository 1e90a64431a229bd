#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include <fulmen/core/error.h>
#include <fulmen/core/options.h>

namespace fulmen {

/// How several ranks come to be. Ranks that `srun`, `torchrun` or `mpirun` started are taken as they are.
enum class Strategy : std::uint8_t {
  /// The program runs again for each further rank, from the start of `main`, and all ranks go on after `fit`.
  ddp,
  /// Each call forks the ranks, and hands their weights, state and results back to the caller.
  ddp_spawn,
};

/// What the ranks divide among themselves, to save memory. Results differ by rounding only.
enum class Shard : std::uint8_t {
  /// Every rank holds everything.
  none,
  /// Each rank keeps and steps its shard of the gradients and of the optimizers' state.
  optimizer,
};

/// Ranks that the program has already, and a way for them to introduce themselves. `mpi_communicator` in
/// fulmen/distributed/mpi.h makes one.
struct Communicator {
  /// Collective. Puts each rank's `bytes` bytes at `own` into `all`, by rank. Only the Trainer's constructor
  /// calls it.
  std::function<void(const void* own, void* all, std::size_t bytes)> all_gather = {};
  /// This process's rank, from 0.
  Count rank = 0;
  /// The number of ranks.
  Count world_size = 1;
};

/// Where a process stands, for a program that has ranks already, and knows the address of the first.
struct Rendezvous {
  /// The host of rank 0.
  std::string address = "127.0.0.1";
  /// The place among the ranks of this machine.
  std::optional<Count> local_rank = std::nullopt;
  /// Their number. By default it is all ranks if `address` is a loopback one, and else `devices` or 1.
  std::optional<Count> local_size = std::nullopt;
  /// A free port on that host. Required.
  Count port = 0;
  /// This process's rank, from 0.
  Count rank = 0;
  /// The number of ranks.
  Count world_size = 1;
};

/// Another rank has failed, died, left or called something else. The message names the rank and the cause.
class JobError : public Error {
 public:
  using Error::Error;
};

}  // namespace fulmen
