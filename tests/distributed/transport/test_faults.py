"""Nothing hangs: a fault ends the job within ten seconds, with its cause first and no process left."""

import os
import random
import signal

import pytest
from jobs import STRATEGIES, scenario, wait_until

CAUSES = {
    "throw": "rank {rank} failed in {hook}: the simulator blew up",
    "abort": "rank {rank} was killed by SIGABRT",
    "kill": "rank {rank} was killed by SIGKILL",
    "exit": "rank {rank} exited",
    "barrier": 'rank {rank} is in barrier "alone"',
    "save": "rank {rank} is in save_checkpoint",
}
HOOKS = """setup on_fit_start on_train_start on_train_epoch_start on_train_batch_start training_step
on_before_backward on_after_backward on_before_optimizer_step on_train_batch_end on_validation_start
validation_step on_validation_end on_train_epoch_end on_train_end teardown on_save_checkpoint""".split()  # noqa: SIM905


def expect_failure(job, cause):
    assert job.finish(10) != 0
    said = [line for line in job.err.splitlines() if not line.startswith("fulmen: fit stopped")]
    assert cause in said[0], job.err


def check_fault(strategy, devices, kind, rank, hook, step, accelerator="cpu"):
    if accelerator == "pretend":
        job = scenario("special", "pretend", strategy, devices, hook, kind, rank, step)
    else:
        fault = f"{{hook: {hook}, kind: {kind}, rank: {rank}, step: {step}}}"
        job = scenario("fit", model__fault=fault, trainer__devices=devices, trainer__strategy=strategy)
    job.await_lines("FAULT")
    cause = CAUSES[kind].format(rank=rank, hook=hook)
    if (strategy, rank) == ("ddp", 0) and kind in ("abort", "kill"):
        cause = "rank 0 died"  # Only its parent can know how.
    expect_failure(job, cause)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", CAUSES)
@pytest.mark.parametrize("rank", [0, 1])
def test_each_fault(strategy, kind, rank):
    check_fault(strategy, 2, kind, rank, "on_train_batch_end", 2)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FULMEN_FAULT_ROUNDS", 20))))
@pytest.mark.parametrize("accelerator", ["cpu", "pretend"])
@pytest.mark.slow
def test_random_fault(seed, accelerator):
    pick = random.Random(seed).choice
    devices = pick([2, 3])
    hook = pick(HOOKS)
    # Collectives throw in these two, which other tests cover.
    kind = pick(list(CAUSES)[:4] if hook in ("validation_step", "on_save_checkpoint") else list(CAUSES))
    step = 0 if hook in HOOKS[:3] else pick(range(6))
    check_fault(pick(STRATEGIES), devices, kind, pick(range(devices)), hook, step, accelerator)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("kind", "cause"), [("structure", "where rank 1 has extra"), ("unused", '"extra" got no gradient')]
)
def test_unfit_models(strategy, kind, cause):
    job = scenario(model__fault=f"{{kind: {kind}, rank: 1}}", trainer__devices=2, trainer__strategy=strategy)
    job.await_lines("PID")
    expect_failure(job, cause)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_first_process_killed_while_the_others_are_busy(strategy):
    job = scenario(model__pause="1h", trainer__devices=3, trainer__strategy=strategy)
    job.await_lines("TRAINING", 3)
    job.process.kill()
    expect_failure(job, "died")


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", ["throw", "kill"])
@pytest.mark.slow
def test_failure_while_rank_zero_is_busy(strategy, kind):
    fault = f"{{hook: training_step, kind: {kind}, rank: 1}}"
    job = scenario(model__pause="1h", model__fault=fault, trainer__devices=2, trainer__strategy=strategy)
    job.await_lines("FAULT")
    expect_failure(job, CAUSES[kind].format(rank=1, hook="training_step"))


@pytest.mark.parametrize(
    ("kind", "cause"), [("throw", "blew up"), ("exit", "rank 1 exited with status 0 before")]
)
def test_failure_before_joining(kind, cause):
    job = scenario("special", "before_joining", kind)
    job.await_lines("FAULT")
    expect_failure(job, cause)
    assert "rank 1" in job.err


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_has_left_main(rank):
    job = scenario("special", "leaver", rank)
    job.await_lines("WEIGHTS", 2)
    expect_failure(job, f"rank {rank} has left main")
    assert "or use ddp_spawn" in job.err


def test_another_ranks_exit_status_counts():
    job = scenario("special", "late_failure")
    job.await_lines("WEIGHTS", 2)
    expect_failure(job, "rank 1 exited with status 3")


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.slow
def test_a_stopped_rank_is_named_and_times_out(strategy, rank):
    job = scenario(
        model__fault=f"{{hook: training_step, kind: stop, rank: {rank}, step: 1}}",
        trainer__devices=3,
        trainer__strategy=strategy,
        trainer__timeout=6,
    )
    job.await_lines("FAULT")
    assert job.finish(16) != 0
    warning, error = job.err.splitlines()[:2]
    assert "warning" in warning and f"for rank {rank}" in warning
    assert "past the timeout" in error and f"for rank {rank}" in error


@pytest.mark.slow
def test_a_rank_that_was_only_slow_is_left_alone():
    fault = "{hook: training_step, kind: stop, rank: 1, step: 1}"
    job = scenario(model__fault=fault, trainer__devices=2, trainer__timeout=8)
    pid = int(job.await_lines("PID", 2)[1][1])
    wait_until(lambda: "warning" in job.err)
    os.kill(pid, signal.SIGCONT)
    assert job.succeed().lines("RESULT")
