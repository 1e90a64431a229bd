// Ranks of even and of odd number train apart, and each group saves cpp-PARITY.ckpt.
#include <fulmen/distributed/mpi.h>

extern "C" void train_in_cpp(const fulmen::Communicator& ranks, const char* file);

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm group = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &group);
  train_in_cpp(fulmen::mpi_communicator(group), rank % 2 == 0 ? "cpp-0.ckpt" : "cpp-1.ckpt");
  return MPI_Finalize();
}
