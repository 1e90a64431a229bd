"""The sweep command, in a program that is made with cli::run."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from jobs import FULMEN, ROOT, Job, listed_runs, scenario, wait_until

MONITOR = "monitor: minimize(val_loss)\n"
TWELVE = """
grid: {model.width: [4, 16]}
random:
  model.lr: log_uniform(0.001, 0.1)
  model: {dropout: [0, 0.3]}
trials: 6
halving: {factor: 3, min_epochs: 1}
parallel: 2
"""


def sweep(text, *words, cwd=".", **settings):
    os.makedirs(cwd, exist_ok=True)
    Path(cwd, "sweep.yaml").write_text(text)
    return scenario("sweep", "sweep.yaml", *words, cwd=cwd, env={"OMP_NUM_THREADS": 1}, **settings)


def table(job):
    return {line.split()[0]: line.split()[1:] for line in job.out.split("\n\n")[0].splitlines()[1:]}


@pytest.mark.slow
def test_a_sweep_that_is_killed_twice_ends_with_the_same_table():
    def start(folder):
        return sweep(MONITOR + TWELVE, cwd=folder, trainer__max_epochs=12, model__pause=0.002)

    whole = start("whole").succeed()
    assert sorted(row[1] for row in table(whole).values()) == ["12"] * 8 + ["144"] + ["36"] * 3
    winner = next(name for name, row in table(whole).items() if row[0] == "finished")
    for trial in ("trial_005", winner):
        log = Path(f"killed/runs/sweep/logs/{trial}.log")
        # The second kill comes in the last rung.
        sign = "TRAINING 0 36" if Path("killed").exists() else "TRAINING"
        job = start("killed")
        wait_until(lambda: log.exists() and sign in log.read_text())  # noqa: B023
        os.killpg(job.process.pid, signal.SIGKILL)
        assert job.finish() == -signal.SIGKILL and not job.out
    last = start("killed").succeed()
    assert last.out.replace("/killed/", "/whole/") == whole.out and last.err.count("starting") == 1
    again = start("killed").succeed()
    assert again.out == last.out and "starting" not in again.err

    # The winner has come through its rungs as if nothing had stopped it.
    name, *settings, checkpoint = whole.out.split("The best is ")[1].splitlines()
    flags = ["--" + line.strip().replace(": ", "=") for line in settings]
    scenario("fit", *flags, env={"OMP_NUM_THREADS": 1}, trainer__max_epochs=12).succeed()
    logged = Path("runs/version_0/metrics.csv").read_text()
    assert Path("killed/runs/sweep", name.split(",")[0], "metrics.csv").read_text() == logged
    assert float(name.split()[-1]) == listed_runs()["version_0"]["best"]["score"]
    assert Path(checkpoint.split(": ")[1]).exists()
    config = f"--config=whole/runs/sweep/{winner}/config.yaml"
    assert "resuming" not in scenario("fit", config, trainer__run_name="anew").succeed().err
    scenario("test", config, ckpt_path="best").succeed()


@pytest.mark.slow
def test_trials_on_two_ranks_fail_alone_and_resume_within_an_epoch():
    plan = """
grid:
  model.fault.kind: [none, throw, abort, kill]
  data.batch_size: [2]
halving: {factor: 2, min_steps: 5}
"""
    settings = {"trainer__devices": 2, "model__fault": "{hook: training_step, rank: 1, step: 3}"}
    job = sweep(MONITOR + plan, **settings).succeed()
    assert [row[0] for row in table(job).values()] == ["finished", "failed", "failed", "failed"]
    assert "the simulator blew up" in job.out and "SIGABRT" in job.out
    assert (
        job.err.count("trial_003 will resume") == 2
        and "starting" not in sweep(MONITOR + plan, **settings).succeed().err
    )
    trial = listed_runs()["sweep/trial_000"]
    assert trial["ranks"] == 2 and trial["hyperparameters"]["data.batch_size"] == 2
    whole = scenario("fit", env={"OMP_NUM_THREADS": 1}, trainer__devices=2, data__batch_size=2).succeed()
    assert Path("runs/sweep/logs/trial_000.log").read_text().count(whole.weights()) == 2


def test_failed_trials_are_tried_again_when_asked():
    plan, fault = MONITOR + "grid: {model.lr: [0.1]}", "{hook: setup, kind: throw, once: struck}"
    for _ in range(2):
        job = sweep(plan, model__fault=fault)
        assert job.finish() == 1 and "every trial has failed" in job.err
    assert (
        table(sweep(plan, "--sweep.retry_failed", model__fault=fault).succeed())["trial_000"][0] == "finished"
    )


@pytest.mark.slow
def test_a_task_takes_over_a_retry_that_a_later_task_has_begun():
    plan = MONITOR + "grid: {model.lr: [0.1, 0.2]}\nwritten: [model.fault]"
    settings = {"model__fault": "{hook: setup, kind: throw, once: struck}", "model__pause": 0.05}
    first = sweep(plan, **settings)
    wait_until(Path("runs/sweep/trial_001/run.json").exists)
    first.process.send_signal(signal.SIGSTOP)
    later = sweep(plan, "--sweep.retry_failed", **settings)
    wait_until(lambda: not list(Path("runs/sweep/.sweep").glob("trial_000-*.result")))
    later.process.kill()
    later.finish()
    first.process.send_signal(signal.SIGCONT)
    assert [row[0] for row in table(first.succeed()).values()] == ["finished"] * 2


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_trials_end_with_their_sweep(sent):
    job = sweep(MONITOR + "grid: {model.lr: [0.1]}", trainer__max_epochs=-1, trainer__devices=2)
    log = Path("runs/sweep/logs/trial_000.log")
    wait_until(lambda: log.exists() and log.read_text().count("TRAINING") == 2)
    job.process.send_signal(sent)
    assert job.finish(20) == -sent
    assert Path("runs/sweep/trial_000/checkpoints/interrupted.ckpt").exists() == (sent == signal.SIGTERM)


@pytest.mark.slow
def test_more_draws_add_trials_and_another_config_is_refused():
    plan = "\ufeffMonitor: Maximize(val_loss)\r\n\r\n"
    plan += "random:\r\n  model.width: int(1, 3)\r\n  model.lr: uniform(0, 1e-3)\r\n"
    first = table(sweep(plan + "trials: 2").succeed())
    more = sweep(plan + "trials: 3").succeed()
    rows = table(more)
    assert more.err.count("starting") == 1 and first.items() < rows.items()
    assert all(row[3] in "123" and 0 <= float(row[4]) <= 1e-3 for row in rows.values())
    assert f"The best is {max(rows, key=lambda name: float(rows[name][2]))}" in more.out
    for words, name in [
        (["--trainer.max_epochs=4"], "trainer.max_epochs"),
        (["--sweep.seed=1"], "trial_000"),
    ]:
        job = sweep(plan + "trials: 3", *words)
        assert job.finish() == 2 and f"began with {name}" in job.err


@pytest.mark.slow
def test_halving_takes_no_more_trials_and_no_other_rungs_later():
    plan = MONITOR + "random: {model.lr: [0.01, 0.1]}\ntrials: 2\nhalving: {factor: 2, min_epochs: 1}"
    own = {"callbacks__ModelCheckpoint": "{monitor: minimize(val_loss), save_top_k: 0}"}
    sweep(plan, **own).succeed()
    for flag in ("--sweep.trials=4", "--sweep.halving.min_epochs=2"):
        job = sweep(plan, flag, **own)
        assert job.finish() == 2 and "began with halving as 2 trials by a factor of 2" in job.err


@pytest.mark.slow
def test_a_trial_resumes_no_checkpoint_of_another_sweep():
    plan = MONITOR + "grid: {model.lr: [0.1]}"
    first = sweep(plan).succeed()
    shutil.rmtree("runs/sweep/.sweep")  # It is all that remote_dir does not bring to a new disk.
    other = sweep(plan.replace("0.1", "0.2"))
    assert other.finish() == 1 and "began with trial_000 as {model.lr: 0.1}" in other.out
    assert listed_runs()["sweep/trial_000"]["status"] == "finished"
    assert sweep(plan, "--sweep.retry_failed").succeed().out == first.out


@pytest.mark.slow
def test_a_config_that_is_edited_amid_a_sweep_stops_it_and_fails_no_trial():
    config, plan = Path("config.yaml"), MONITOR + "grid: {model.lr: [0.1, 0.2]}"
    for edited in ("seed: 2", "seed: ["):
        shutil.rmtree("runs", ignore_errors=True)
        config.write_text("seed: 1")
        job = sweep(plan, "--config=config.yaml", model__pause=0.03)
        wait_until(Path("runs/sweep/trial_000/run.json").exists)
        config.write_text(edited)
        assert job.finish() == 1 and "have changed while it ran" in job.err
    config.write_text("seed: 1")
    job = sweep(plan, "--config=config.yaml", model__pause=0.03).succeed()
    assert [row[0] for row in table(job).values()] == ["finished"] * 2 and job.err.count("starting") == 1


def test_a_file_that_a_setting_names_is_watched():
    plan, fault = MONITOR + "grid: {model.lr: [0.1]}", "{once: input.txt}"
    Path("input.txt").write_text("a")
    assert "warning" not in sweep(plan, model__fault=fault).succeed().err
    Path("input.txt").write_text("a")
    sweep(plan, model__fault=fault).succeed()
    Path("input.txt").write_text("b")
    changed = sweep(plan, model__fault=fault)
    assert changed.finish() == 2 and '"input.txt" has changed since' in changed.err
    sweep(plan + "\nwritten: [model.fault]", model__fault=fault).succeed()


def test_mistakes_are_named_before_any_trial_starts():
    for text, cause in [
        ("grid: {model.lr: [1]}", "there is no monitor"),
        (MONITOR, "nothing to try"),
        (MONITOR + "grid: {model.lrr: [1]}", 'did you mean "model.lr"'),
        (MONITOR + "grid: {model.lr: [1, fast]}", 'trial_001: model.lr is "fast"'),
        (MONITOR + "grid: {model.lr: 1}", "a list of values"),
        (MONITOR + "gird: {}", 'did you mean "grid"'),
        (MONITOR + "random: {model.lr: [1]}", "random and trials go together"),
        (MONITOR + "trials: 1\nrandom:\n  model.lr: log_uniform(0, 1)", "above 0"),
        (MONITOR + "trials: 1\nrandom: {model.lr: uniform(0, 1)}", "in quotes"),
        (MONITOR + "trials: 1e12\nrandom: {model.lr: [1]}", "limit of 10000"),
        (MONITOR + "grid: {model.lr: [1]}\nhalving: {factor: 2}", "min_epochs or min_steps"),
        (MONITOR + "grid: {model.lr: [1]}\nname: ../up", "the name of one folder"),
    ]:
        job = sweep(text)
        assert job.finish() == 2 and cause in job.err and not Path("runs").exists(), job.err


def test_trials_and_their_ranks_begin_in_the_folder_where_the_program_began():
    os.makedirs("ends in a blank /inner")
    Path("ends in a blank /inner/sweep.yaml").write_text(MONITOR + "grid: {model.width: [4, 16]}\n")
    job = scenario(
        "sweep",
        "sweep.yaml",
        cwd="ends in a blank ",
        env={"SCENARIO_ENTERS": "inner"},
        trainer__strategy="ddp",
        trainer__devices=2,
    ).succeed()
    assert [row[0] for row in table(job).values()] == ["finished", "finished"]
    assert os.listdir("ends in a blank ") == ["inner"]


def test_trials_that_share_a_dirpath_keep_their_own_files():
    plan = MONITOR + "grid: {model.lr: [0.1, 0.01, 0.001]}\nhalving: {factor: 3, min_epochs: 1}"
    saver = "{dirpath: saved, enable_version_counter: false, monitor: minimize(val_loss), filename: best}"
    alone = table(sweep(plan, cwd="alone").succeed())
    assert table(sweep(plan, callbacks__ModelCheckpoint=saver).succeed()) == alone
    assert len(list(Path("saved").rglob("best.ckpt"))) == 3
    assert {name: run["status"] for name, run in listed_runs("runs/sweep").items()} == {
        name: row[0] for name, row in alone.items()
    }
    assert sorted(row[0] for row in alone.values()) == ["finished", "pruned", "pruned"]


def test_a_trial_whose_folder_is_gone_is_trained_again():
    plan = MONITOR + "grid: {model.lr: [0.1, 0.01]}"
    first = sweep(plan).succeed()
    shutil.rmtree("runs/sweep/trial_001")
    again = sweep(plan).succeed()
    assert again.out == first.out and again.err.count("starting") == 1
    assert listed_runs("runs/sweep")["trial_001"]["status"] == "finished"


def test_neither_a_diverged_trial_nor_an_idle_setting_is_the_best():
    job = sweep(MONITOR + "grid: {model.lr: [1e30, 0.01], model.validation_pause: [0, 0.001]}").succeed()
    assert [row[0] for row in table(job).values()] == ["failed", "failed", "finished", "finished"]
    assert "model.lr: 0.01" in job.out and "model.validation_pause: any" in job.out
    assert listed_runs("runs/sweep")["trial_000"]["status"] == "failed"


@pytest.mark.parametrize(
    ("grid", "remedy"),
    [
        ("optimizer.lr: [0.1, 0.2]", "vary scheduler.max_lr"),
        ("model.loss: [mse, l1]", "a sweep for each loss"),
    ],
)
def test_a_sweep_that_could_name_no_true_winner_is_refused(grid, remedy):
    Path("sweep.yaml").write_text(f"{MONITOR}grid: {{{grid}}}")
    model = f"--model.file={ROOT}/tests/fixtures/exported/block.pt2"
    job = Job(FULMEN, "sweep", "sweep.yaml", model, "--scheduler={name: OneCycleLR, max_lr: 0.1}")
    assert job.finish() == 2 and remedy in job.err
