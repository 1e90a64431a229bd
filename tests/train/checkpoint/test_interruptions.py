"""However a run is interrupted, the same command ends as if nothing had happened."""

import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
from jobs import STRATEGIES, scenario, wait_until

KILLS = int(os.environ.get("FULMEN_KILLS", 24))


def run_state(name):
    folder = Path("runs", name)
    return (folder / "metrics.csv").read_text(), sorted(
        path.name for path in folder.glob("checkpoints/*epoch*")
    )


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_sixty_four_sharded_ranks_resume_after_a_kill():
    def start(name, **more):
        return scenario(
            "fit",
            callbacks__ModelCheckpoint="{every_n_train_steps: 2, save_last: true}",
            callbacks__ModelCheckpoint__monitor="minimize(train_loss)",
            ckpt_path="last",
            data__count=64 * 4 * 3,
            trainer__devices=64,
            trainer__max_epochs=2,
            trainer__run_name=name,
            trainer__shard="optimizer",
            trainer__strategy="ddp_spawn",
            **more,
        )

    whole = start("whole").succeed(300)
    killed = start("parts", model__fault="{hook: on_after_backward, kind: kill, rank: 41, step: 5}")
    assert killed.finish(300) == 1 and "rank 41 was killed by SIGKILL" in killed.err
    resumed = start("parts").succeed(300)
    assert [step for _, step in resumed.lines("TRAINING")] == ["4"] * 64
    assert resumed.weights() == whole.weights() and run_state("parts") == run_state("whole")


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.slow
def test_kills_at_random_moments(devices):
    def start(name):
        # It saves at every step, so most kills fall within a save.
        return scenario(
            "fit",
            callbacks__ModelCheckpoint="{every_n_train_steps: 1, save_last: true, save_top_k: 2}",
            callbacks__ModelCheckpoint__monitor="minimize(train_loss)",
            ckpt_path="last",
            data__count=48 * devices,
            model__width=4096,
            trainer__devices=devices,
            trainer__max_epochs=8,
            trainer__run_name=name,
            trainer__strategy="ddp_spawn" if devices > 1 else "ddp",
        )

    whole = start("whole")
    whole.await_lines("PID")
    began = time.monotonic()
    whole.await_lines("WEIGHTS")
    duration = time.monotonic() - began
    whole.succeed()

    chance = random.Random(devices)
    kills = runs = 0
    while kills < KILLS // 2:
        job = start(f"run{runs}")
        job.await_lines("PID")
        time.sleep(chance.uniform(0, duration / 4))
        os.killpg(job.process.pid, signal.SIGKILL)
        kills += job.finish() == -signal.SIGKILL
        ended = job.lines("WEIGHTS") or kills == KILLS // 2
        job.kill()
        if ended:
            assert start(f"run{runs}").succeed().weights() == whole.weights()
            assert run_state(f"run{runs}") == run_state("whole")
            runs += 1
    print(f"{kills} kills in {runs} runs")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("devices", "strategy"), [(1, "ddp"), *((2, name) for name in STRATEGIES)])
def test_a_signal_saves_and_then_takes_effect(number, devices, strategy):
    common = {"ckpt_path": "last", "trainer__devices": devices, "trainer__strategy": strategy}
    whole = scenario(trainer__run_name="whole", **common).succeed()
    job = scenario(model__pause=0.3, trainer__run_name="parts", **common)
    job.await_lines("TRAINING", devices)
    # A terminal signals the whole group, and a service manager the first process.
    (os.killpg if number == signal.SIGINT else os.kill)(job.process.pid, number)
    assert job.finish(10) == -number
    assert "interrupted.ckpt" in job.err and "error" not in job.err
    rest = scenario(trainer__run_name="parts", **common).succeed()
    assert "interrupted.ckpt" in rest.err
    assert (rest.weights(), rest.lines("RESULT")) == (whole.weights(), whole.lines("RESULT"))
    assert run_state("parts") == run_state("whole")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_second_interrupt_kills_at_once(strategy):
    job = scenario(model__pause="1h", trainer__devices=2, trainer__strategy=strategy)
    job.await_lines("TRAINING", 2)
    time.sleep(0.5)

    def interrupt():
        os.killpg(job.process.pid, signal.SIGINT)
        time.sleep(0.3)
        return job.process.poll() is not None

    assert not interrupt()
    wait_until(interrupt, 5)
    assert job.finish(5) == -signal.SIGINT


def test_two_live_jobs_cannot_share_a_folder():
    scenario(model__pause="1h", trainer__run_name="mine").await_lines("TRAINING")
    second = scenario(trainer__run_name="mine")
    assert second.finish() == 1 and "another job is writing to the run folder" in second.err


def test_slurms_warning_without_scontrol_keeps_the_checkpoint():
    os.mkdir("bin")
    for symbolizer in filter(None, map(shutil.which, ("llvm-symbolizer", "addr2line"))):
        Path("bin", Path(symbolizer).name).symlink_to(symbolizer)  # tests/lsan.supp needs one.
    slurm = {"SLURM_JOB_ID": 77, "PATH": Path("bin").absolute()}
    fault = {"model__fault": "{hook: training_step, kind: usr1, once: struck, step: 5}"}
    job = scenario(env=slurm, **fault)
    assert job.finish() == -signal.SIGUSR1
    assert "scontrol requeue 77" in job.err
    other = scenario(env=slurm | {"SLURM_JOB_ID": 78, "SLURM_RESTART_COUNT": 1}, **fault).succeed()
    again = scenario(env=slurm | {"SLURM_RESTART_COUNT": 1}, **fault).succeed()
    assert (other.lines("TRAINING"), again.lines("TRAINING")) == ([["0", "0"]], [["0", "6"]])
    assert again.weights() == other.weights()
    assert sorted(os.listdir("runs")) == ["slurm_77", "slurm_78"]
