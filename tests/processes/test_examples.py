"""The examples learn what they set out to learn."""

import os
import re
from pathlib import Path

from jobs import BUILD, Job


def example(name, *arguments, cwd=None):
    return Job(BUILD / "examples" / name, *arguments, cwd=cwd, env={"OMP_NUM_THREADS": 1}).succeed(280).out


def test_ppo_balances_the_pole_and_resumes_exactly():
    os.mkdir("whole")
    result = example("ppo", cwd="whole").splitlines()[-1]
    assert float(result.split()[2]) >= 475
    example("ppo", 777)
    assert example("ppo").splitlines()[-1] == result
    assert Path("runs/ppo/metrics.csv").read_text() == Path("whole/runs/ppo/metrics.csv").read_text()


def test_gpt_learns_a_refrain():
    Path("text").write_text("the quick brown fox jumps over the lazy dog; " * 50)
    samples = re.findall(r"Step (\d+): (.*)", example("gpt", "text", 200))
    assert [step for step, _ in samples] == ["100", "200"] and "fox jumps over the lazy" in samples[-1][1]


def test_the_tutorial_learns_and_then_resumes():
    first, second = (Job(BUILD / "tests/docs/tutorial").succeed() for _ in range(2))
    assert float(re.search(r"Test error: (.*)", first.out)[1]) < 0.1
    assert "resuming from" in second.err and second.out.splitlines()[-1] == first.out.splitlines()[-1]


def test_gan_approaches_the_data():
    before, after = re.search(r"went from (\S+) to (\S+)", example("gan")).groups()
    assert float(after) < float(before) / 3


def test_pruning_keeps_accuracy_at_ninety_percent():
    rows = re.findall(r"\d+ +([\d.]+)% +([\d.]+)%", example("pruning"))
    assert rows[0][0] == "0.0" and rows[-1][0] == "90.0" and float(rows[-1][1]) > 75
