#pragma once

// Launchers' defaults that work against training, and that only the user can change.
namespace fulmen::detail {

/// SLURM then signals both torchrun's agent and the ranks.
bool under_srun_torchrun();

/// Says once, on rank 0, what to change in the launcher's command. `requeue_signal` may be 0.
void advise_on_launch(int requeue_signal);

}  // namespace fulmen::detail
