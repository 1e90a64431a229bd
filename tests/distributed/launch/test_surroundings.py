"""What a program is started with: a scheduler's variables, low limits, closed streams."""

import os
import re
import signal
from pathlib import Path

import pytest
from jobs import SCENARIO, STRATEGIES, Job, flags, free_port, scenario, wait_until


def from_shell(line, env=None, **settings):
    """Runs the scenario as the "$@" of a shell's line."""
    return Job("bash", "-c", line, "bash", SCENARIO, *flags(**settings), env=env)


def test_a_step_that_inherits_a_terminals_variable_is_one_job():
    step = {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_PTY_PORT": 1, "MASTER_PORT": free_port()}
    first, second = [
        from_shell('SLURM_TASK_PID=$$ "$@"; exit', env=step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank})
        for rank in (0, 1)
    ]
    assert first.succeed().weights() == second.succeed().weights()
    assert "2 ranks on 1 node" in first.err and os.listdir("runs") == ["version_0"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_too_few_open_files_for_twelve_ranks(strategy):
    job = from_shell('ulimit -n 32; exec "$@"', trainer__devices=12, trainer__strategy=strategy)
    assert job.finish(10) == 1 and "`ulimit -n` is 32" in job.err


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.slow
def test_every_limit_on_open_files_is_enough_or_is_named(strategy):
    for limit in range(20, 64):
        settings = {"trainer__devices": 3, "trainer__max_epochs": 1, "trainer__strategy": strategy}
        job = from_shell(f'ulimit -n {limit}; exec "$@"', **settings)
        if job.finish(30) == 0:
            return
        assert f"`ulimit -n` is {limit}" in job.err.partition("fulmen: error: ")[2].partition("\n")[0], (
            job.err
        )
    pytest.fail("no limit was enough")


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.slow
def test_a_soft_limit_on_open_files_is_raised(strategy):
    settings = {"trainer__devices": 8, "trainer__max_epochs": 1, "trainer__strategy": strategy}
    assert from_shell('ulimit -Sn 24; exec "$@"', **settings).succeed().weights()


def test_each_rank_of_a_launcher_names_the_limit():
    env = {"RANK": 5, "WORLD_SIZE": 12, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job = from_shell('ulimit -n 32; exec "$@"', env=env)
    assert job.finish(10) == 1 and "`ulimit -n` is 32" in job.err


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_wait_for_another_node(strategy, number):
    env = {"NODE_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job = scenario(env=env, trainer__devices=2, trainer__num_nodes=2, trainer__strategy=strategy)
    wait_until(lambda: len(job.processes()) >= 2)
    job.process.send_signal(number)
    assert job.finish(10) == -number


@pytest.mark.parametrize("closed", ["<&- >&- 2>&-", ">&- 2>&-", "2>&-", "<&-"])
@pytest.mark.parametrize(("devices", "strategy"), [(1, "ddp"), *((2, name) for name in STRATEGIES)])
@pytest.mark.slow
def test_nothing_is_printed_into_files_when_streams_are_closed(closed, devices, strategy):
    settings = {
        "trainer__devices": devices,
        "trainer__enable_progress_bar": True,
        "trainer__strategy": strategy,
    }
    scenario(trainer__run_name="open", **settings).succeed()
    from_shell(f'exec "$@" {closed}', trainer__run_name="closed", **settings).succeed()
    assert Path("runs/closed/metrics.csv").read_text() == Path("runs/open/metrics.csv").read_text()
    printed = re.compile(rb"fit stopped|Epoch \d|PID \d|WEIGHTS \d")
    files = [path for path in Path("runs/closed").rglob("*") if path.is_file()]
    assert [path for path in files if printed.search(path.read_bytes())] == []


@pytest.mark.parametrize("flag", ["trainer.default_root_dir", "config"])
def test_the_command_line_refuses_a_url(flag):
    job = scenario(f"--{flag}=s3://bucket/x")
    assert job.finish(20) == 2 and '"s3://bucket/x" is a URL' in job.err and os.listdir() == []
