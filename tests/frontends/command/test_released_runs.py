"""Runs that release 0.2 has left half done go on as that release's own unbroken runs did."""

import csv
import re
import shutil
from pathlib import Path

import pytest
from jobs import BUILD, FULMEN, ROOT, Job, listed_runs

RELEASE = ROOT / "tests/fixtures/release-0.2"
FIT = [FULMEN, "fit", "--config=table.yaml"]


def cells(path, without_epoch_means=False):
    with open(path) as file:
        rows = [row for row in csv.DictReader(file) if not (without_epoch_means and row["train_loss_epoch"])]
    return {(i, name): float(cell) for i, row in enumerate(rows) for name, cell in row.items() if cell}


def resume(case, *command):
    for folder in ("inputs", case):
        shutil.copytree(RELEASE / folder, ".", dirs_exist_ok=True)
    job = Job(*command, env={"OMP_NUM_THREADS": 1}).succeed()
    unbroken = RELEASE / "unbroken" / case
    logs = sorted(path.relative_to(unbroken) for path in unbroken.rglob("metrics.csv"))
    assert logs and logs == sorted(Path("runs").rglob("metrics.csv"))
    for log in logs:
        is_new_trial = case == "sweep" and not (RELEASE / case / log).exists()
        # They were written on another processor.
        assert cells(log, is_new_trial) == pytest.approx(cells(unbroken / log), rel=1e-4)
    return job


def resumed_step(text):
    return int(re.search(r"resuming from .*, at step (\d+)", text)[1])


def expect_finished(steps):
    run = listed_runs()["stored"]
    assert (run["status"], run["global_step"]) == ("finished", steps)
    assert Path("runs/stored", run["best"]["path"]).exists()


def test_a_table_with_a_validation_fraction():
    assert resumed_step(resume("table", *FIT).err) == 16
    expect_finished(8 * 8)
    assert len(list(Path("runs/stored/checkpoints").glob("epoch*"))) == 2


def test_a_sharded_run():
    assert resumed_step(resume("sharded", *FIT, "--config=sharded.yaml").err) == 7
    expect_finished(8 * 3)


def test_a_solvers_run():
    assert resumed_step(resume("solver", BUILD / "tests/released_solver").err) == 15
    expect_finished(40)


def test_a_run_keeps_the_defaults_that_it_began_with():
    shutil.copytree(ROOT / "tests/fixtures/release-0.2-defaults", ".", dirs_exist_ok=True)
    for epochs in (3, 5):  # The second leg starts from a checkpoint of this release.
        job = Job(FULMEN, "fit", "--config=config.yaml", f"--trainer.max_epochs={epochs}").succeed()
        assert "resuming from" in job.err and "hyperparameter" not in job.err
    assert cells("runs/stored/metrics.csv") == pytest.approx(cells("unbroken.csv"), rel=1e-4)


def test_a_sweep():
    job = resume("sweep", FULMEN, "sweep", "sweep.yaml", "--config=table.yaml", "--trainer.run_name=")
    assert "The best is trial_001" in job.out
    assert "trial_000" not in job.err, "it had ended its rung"
    assert resumed_step(Path("runs/sweep/logs/trial_001.log").read_text()) == 8


def test_a_remote_copy_on_an_empty_disk():
    job = resume("remote", *FIT, f"--trainer.remote_dir={Path('remote').absolute().as_uri()}")
    assert "fetching" in job.err and resumed_step(job.err) == 16
    expect_finished(8 * 8)
    for name in ("checkpoints/last.ckpt", "metrics.csv"):
        assert Path("remote/stored", name).read_bytes() == Path("runs/stored", name).read_bytes()


def test_an_unnamed_last_tells_a_stored_run_by_its_checkpoint():
    for folder in ("inputs", "table"):
        shutil.copytree(RELEASE / folder, ".", dirs_exist_ok=True)
    fit = [*FIT, "--trainer.run_name=", "--trainer.max_epochs=3"]
    assert "starts afresh" in Job(*fit, "--optimizer.lr=0.123", "--model.derive_evaluation").succeed().err
    assert resumed_step(Job(*fit).succeed().err) == 16
