"""run.json, and `fulmen runs`."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from jobs import FULMEN, ROOT, STRATEGIES, Job, listed_runs, scenario, wait_until


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.slow
def test_each_way_that_a_run_ends_is_listed(strategy):
    def start(name, *words, **settings):
        return scenario(
            *words, trainer__run_name=name, trainer__devices=2, trainer__strategy=strategy, **settings
        )

    start("done").succeed()
    start("threw", model__fault="{hook: training_step, kind: throw, rank: 1, step: 7}").finish()
    start("never", model__fault="{hook: setup, kind: throw}").finish()
    start("stopped", model__fault="{hook: training_step, kind: term, step: 2}").finish()
    live = start("live", "fit", trainer__max_epochs=-1, model__pause=0.05)
    live.await_lines("TRAINING", 2)
    wait_until(lambda: json.loads(Path("runs/live/run.json").read_text())["metrics"])

    runs = listed_runs()
    statuses = {
        "done": "finished",
        "live": "running",
        "never": "failed",
        "stopped": "interrupted",
        "threw": "failed",
    }
    assert {name: run["status"] for name, run in runs.items()} == statuses
    done = runs["done"]
    assert (done["stop_reason"], done["global_step"], done["ranks"]) == ("max_epochs", 18, 2)
    assert done["hyperparameters"] == {"lr": 0.01, "note": 'no: "x"\n', "width": 8}
    assert set(done["metrics"]) == {"test_loss", "train_loss", "val_loss"}
    assert (
        done["best"]["score"] == done["metrics"]["val_loss"]
        and Path("runs/done", done["best"]["path"]).exists()
    )
    assert done["started"] <= done["updated"] and done["versions"]["torch"].startswith("2.")
    assert "the simulator blew up" in runs["threw"]["message"] and runs["threw"]["global_step"] == 7
    assert "SIGTERM" in runs["stopped"]["message"]

    os.killpg(live.process.pid, signal.SIGKILL)
    live.finish()
    assert listed_runs()["live"]["status"] == "dead"
    start("stopped", ckpt_path="last").succeed()
    resumed = listed_runs()["stopped"]
    assert (resumed["status"], resumed["started"]) == ("finished", runs["stopped"]["started"])
    assert resumed["metrics"] == done["metrics"]


def test_the_table_has_what_differs_and_sorts():
    for name, rate in {"b": 0.001, "c": 0.1, "a,\x1b[2J損": 0.01}.items():
        scenario("fit", trainer__run_name=name, model__lr=rate).succeed()
    shutil.copytree(ROOT / "tests/fixtures/format-1", "runs/old/version_9")
    table = Job(FULMEN, "runs", "--sort=val_loss").succeed().out
    statuses = {
        line.replace("損", "xx").index("finished") for line in table.splitlines() if "finished" in line
    }
    assert statuses == {table.index("status")}, "a wide character takes two columns"
    lines = [line.split() for line in table.splitlines()]
    assert lines[0][:5] == ["name", "status", "step", "best", "lr"] and "val_loss" in lines[0]
    assert "a,?[2J損" in [line[0] for line in lines]

    ascending = listed_runs("--sort=val_loss")
    losses = [run["metrics"]["val_loss"] for run in ascending.values()]
    assert losses == sorted(losses) and [line[0] for line in lines[1:]] == [
        n.replace("\x1b", "?") for n in ascending
    ]
    assert list(listed_runs("--sort=-lr")) == ["c", "a,\x1b[2J損", "b", "old/version_9"]
    assert (
        ascending["old/version_9"]["status"] == "unknown" and "rmse" in ascending["old/version_9"]["metrics"]
    )
    assert list(listed_runs("runs/b")) == ["b"]
    shutil.rmtree("runs/old")
    scenario("test", ckpt_path="last").succeed()
    assert listed_runs()["version_0"]["hyperparameters"] == {}
    assert "width" not in Job(FULMEN, "runs").succeed().out


def test_damaged_records_and_mistakes_are_named():
    scenario("fit").succeed()
    whole = listed_runs()["version_0"]
    record = Path("runs/version_0/run.json")
    text = record.read_text()
    record.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert listed_runs()["version_0"] == whole
    for damaged in (text[:50], "", "[1]", "[" * 100_000, '{"status": 1}'):
        record.write_text(damaged)
        job = Job(FULMEN, "runs", "--json").succeed()
        assert "run.json" in job.err and json.loads(job.out)[0]["metrics"] == whole["metrics"]
    for words, status, cause in [
        (["runs", "nowhere"], 1, "is not a folder"),
        (["runs", "--sort=val_los"], 1, "val_loss"),
        (["runs", "--srot"], 2, "--srot"),
        (["report", "runs/version_0/checkpoints"], 1, "there are no runs"),
        (["report", "--output=runs"], 1, "it is a folder"),
    ]:
        job = Job(FULMEN, *words)
        assert job.finish() == status and cause in job.err, job.err
