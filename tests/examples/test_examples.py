"""The examples learn what they set out to learn."""

import gzip
import os
import re
import shutil
from pathlib import Path

import pytest
from jobs import BUILD, FULMEN, ROOT, Job

FASHION = BUILD / "examples/fashion_mnist"
DATA = ROOT / "examples/fashion_mnist/data"


def example(name, *arguments, cwd=None):
    return Job(BUILD / "examples" / name, *arguments, cwd=cwd, env={"OMP_NUM_THREADS": 1}).succeed(280).out


def test_the_quickstart():
    job = Job(FASHION).succeed()
    assert float(re.search(r"Test accuracy: ([\d.]+)%", job.out)[1]) >= 80
    folder = Path(re.search(r"Run folder: (.*)", job.out)[1])
    assert {"checkpoints", "config.yaml", "hparams.yaml", "metrics.csv", "metrics.svg"} <= set(
        os.listdir(folder)
    )
    assert "\033" not in job.out and "\r" not in job.out and job.out.count("Epoch ") >= 3
    again = Job(FASHION, "test", "--ckpt_path=best").succeed()
    assert re.search(r"Test accuracy.*", again.out)[0] in job.out
    listing = Job(FULMEN, "inspect", folder / "checkpoints/last.ckpt").succeed().out
    assert "features.0.weight: float32[16, 1, 3, 3]" in listing


@pytest.mark.parametrize("packed", [True, False])
def test_truncated_data_is_named(packed):
    shutil.copytree(DATA, "data")
    images = Path("data/train-images-idx3-ubyte.gz")
    if not packed:
        images.with_suffix("").write_bytes(gzip.decompress(images.read_bytes()))
        images.unlink()
        images = images.with_suffix("")
        Job(FASHION, "fit", "--data.dir=data", "--trainer.devices=1", "--trainer.fast_dev_run").succeed()
    images.write_bytes(images.read_bytes()[:-5])
    job = Job(FASHION, "--data.dir", "data")
    assert job.finish() == 1 and job.err.count(f'{images}" is truncated') == 1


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
