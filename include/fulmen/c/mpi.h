/* Your program compiles this with its own MPI. Fulmen links none. */
#ifndef FULMEN_C_MPI_H
#define FULMEN_C_MPI_H

#include <mpi.h>

#include <fulmen/c/fulmen.h>

static inline int fulmen_mpi_all_gather(void* comm, const void* own, void* all, size_t bytes) {
  return MPI_Allgather(own, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, *(MPI_Comm*)comm);
}

/** `fulmen_create` on the ranks of `comm`, all of which must call it. */
static inline int fulmen_create_mpi(fulmen_trainer** trainer, const char* config, MPI_Comm comm,
                                    const fulmen_model* model) {
  int running = 0;
  int rank = 0;
  int size = 0; /* This has `fulmen_create` say what is wrong. */
  MPI_Initialized(&running);
  if (running && comm != MPI_COMM_NULL) {
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
  }
  const fulmen_communicator ranks = {rank, size, fulmen_mpi_all_gather, &comm};
  return fulmen_create(trainer, config, &ranks, model);
}

#endif
