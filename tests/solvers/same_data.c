/* Ranks of even and of odd number train apart, and each group saves c-PARITY.ckpt. */
#include <stdio.h>
#include <stdlib.h>

#include <fulmen/c/mpi.h>

static void check(int status) {
  if (status == FULMEN_OK) return;
  fprintf(stderr, "%s\n", fulmen_last_error());
  exit(1);
}

static void fill(float* values, int samples, int width, int round) {
  for (int i = 0; i < samples * width; ++i) {
    values[i] = (float)(((7 * (i % width)) + (13 * (i / width)) + (5 * round)) % 17 - 8) / 8;
  }
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm group = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &group);
  fulmen_trainer* trainer = NULL;
  if (fulmen_create_mpi(&trainer, "config.yaml", MPI_COMM_NULL, NULL) != FULMEN_REFUSED) return 1;
  check(fulmen_create_mpi(&trainer, "config.yaml", group, NULL));

  const int samples = 6 + (rank / 2);
  float x[16 * 4];
  float y[16 * 8];
  const int64_t x_shape[] = {samples, 4};
  const int64_t y_shape[] = {samples, 8};
  const fulmen_array input = {x, FULMEN_FLOAT32, 2, x_shape, NULL};
  const fulmen_array target = {y, FULMEN_FLOAT32, 2, y_shape, NULL};
  for (int round = 0; round < 20; ++round) {
    fill(x, samples, 4, round);
    fill(y, samples, 8, round);
    check(fulmen_step(trainer, &input, 1, &target, 1, NULL));
  }
  check(fulmen_save(trainer, rank % 2 == 0 ? "c-0.ckpt" : "c-1.ckpt"));
  check(fulmen_finish(trainer));
  fulmen_destroy(trainer);
  return MPI_Finalize();
}
