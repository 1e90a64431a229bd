#pragma once

#include <mpi.h>

#include <fulmen/distributed/job.h>

// Your program compiles this with its own MPI. Fulmen links none.
namespace fulmen {

/// For `TrainerOptions::communicator`. Every rank of `comm` must then make a Trainer.
inline Communicator mpi_communicator(MPI_Comm comm) {
  int running = 0;
  MPI_Initialized(&running);
  if (running == 0) throw Error("mpi_communicator: MPI is not running; call MPI_Init first");
  if (comm == MPI_COMM_NULL) {
    throw Error("mpi_communicator: it is MPI_COMM_NULL; make a Trainer only on the ranks that train");
  }
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &size);
  const auto all_gather = [comm](const void* own, void* all, std::size_t bytes) {
    const int count = static_cast<int>(bytes);
    const int status = MPI_Allgather(own, count, MPI_BYTE, all, count, MPI_BYTE, comm);
    if (status != MPI_SUCCESS) throw JobError("MPI_Allgather has failed with the code ", status);
  };
  return {.all_gather = all_gather, .rank = rank, .world_size = size};
}

}  // namespace fulmen
