/* Sixteen pendulums swing, and a surrogate learns where each will be half a second later. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <fulmen/c/fulmen.h>

enum { pendulums = 16 };

static void check(int status) {
  if (status == FULMEN_OK) return;
  fprintf(stderr, "%s\n", fulmen_last_error());
  exit(1);
}

/* A state is an angle and its rate of change. */
static void release(double states[pendulums][2]) {
  for (int i = 0; i < pendulums; ++i) {
    states[i][0] = (4.0 * rand() / RAND_MAX) - 2;
    states[i][1] = 0;
  }
}

static void swing(double states[pendulums][2]) {
  for (int i = 0; i < pendulums; ++i) {
    for (int tick = 0; tick < 500; ++tick) {
      states[i][1] -= 0.001 * sin(states[i][0]);
      states[i][0] += 0.001 * states[i][1];
    }
  }
}

int main(void) {
  double before[pendulums][2];
  double now[pendulums][2];
  double guess[pendulums][2];
  const int64_t shape[] = {pendulums, 2};
  const fulmen_array input = {before, FULMEN_FLOAT64, 2, shape, NULL};
  const fulmen_array target = {now, FULMEN_FLOAT64, 2, shape, NULL};
  const fulmen_array output = {guess, FULMEN_FLOAT64, 2, shape, NULL};

  fulmen_trainer* trainer = NULL;
  check(fulmen_create(&trainer, "pendulum.yaml", NULL, NULL));
  for (int stop = 0, round = 0; !stop; ++round) {
    if (round % 20 == 0) release(now);
    memcpy(before, now, sizeof now);
    swing(now);
    check(fulmen_step(trainer, &input, 1, &target, 1, NULL));
    check(fulmen_should_stop(trainer, &stop));
  }

  release(now);
  memcpy(before, now, sizeof now);
  swing(now);
  check(fulmen_predict(trainer, &input, 1, &output, 1));
  double worst = 0;
  for (int i = 0; i < pendulums; ++i) worst = fmax(worst, fabs(guess[i][0] - now[i][0]));
  check(fulmen_finish(trainer));
  fulmen_destroy(trainer);
  printf("surrogate misses an angle by at most %g\n", worst);
  return 0;
}
