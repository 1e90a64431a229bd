"""The `fulmen` command, on a model and arrays from tests/fixtures."""

import csv
import re
import shutil
import signal
import struct
import zipfile
from pathlib import Path

import pytest
from jobs import FULMEN, ROOT, STRATEGIES, Job, listed_runs, wait_until

DATA = ROOT / "tests/fixtures/exported"
# The target is what the model gave in evaluation, after a step in training.
FIT = [
    f"--model.file={DATA}/block.pt2",
    "--model.derive_evaluation",
    "--model.loss=mse",
    f"--data.train={DATA}/block.npz",
    "--data.target=eval",
]
FIT += [
    "--data.batch_size=2",
    "--optimizer.lr=0.01",
    "--seed=0",
    "--trainer.accelerator=cpu",
    "--trainer.max_epochs=1",
]


def npz(path, **columns):
    with zipfile.ZipFile(path, "w") as archive:
        for name, (shape, values) in columns.items():
            header = repr({"descr": "<f8", "fortran_order": False, "shape": shape}).encode()
            body = struct.pack(f"<{len(values)}d", *values)
            archive.writestr(f"{name}.npy", b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + body)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.slow
def test_a_killed_fit_on_two_ranks_predicts_what_a_whole_one_does(strategy):
    def command(stage, root):
        flags = [
            f"--trainer.default_root_dir={root}",
            f"--trainer.strategy={strategy}",
            "--trainer.devices=2",
        ]
        flags += ["--trainer.max_epochs=150", "--scheduler.name=OneCycleLR", "--scheduler.max_lr=0.02"]
        flags += [f"--data.predict={DATA}/block.npz", f"--output={root}.npz", "--ckpt_path=last"]
        return Job(FULMEN, stage, *FIT, *flags)

    killed = command("fit", "killed")
    wait_until(lambda: list(Path("killed").glob("*/checkpoints/*.ckpt")) or killed.process.poll() is not None)
    killed.process.send_signal(signal.SIGKILL)
    killed.finish()
    for root in ("killed", "whole"):
        command("fit", root).succeed()
        command("predict", root).succeed()
    assert Path("killed.npz").read_bytes() == Path("whole.npz").read_bytes()
    assert "float32[7, 8]" in Job(FULMEN, "inspect", "whole.npz").succeed().out


def test_the_version_is_the_changelogs_newest_and_runs_record_it():
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1]
    printed = re.fullmatch(r"fulmen (\S+) \(LibTorch (\S+)\)\n", Job(FULMEN, "--version").succeed().out)
    assert printed[1].rpartition(".")[0] == newest
    assert f"  version: {printed[1]}\n" in (ROOT / "packaging/conda/recipe.yaml").read_text()
    Job(FULMEN, "fit", *FIT).succeed()
    versions = listed_runs()["version_0"]["versions"]
    assert (versions["fulmen"], versions["torch"]) == printed.groups()


def test_a_table_gives_what_its_arrays_do():
    rows = [[(row * 7 + column * 3) % 11 / 4 for column in range(4)] for row in range(20)]
    labels = [row % 8 for row in range(20)]
    npz("own.npz", x=((20, 4), sum(rows, [])), y=((20,), labels))
    lines = [f"class {label};" + ";".join(map(str, row)) for label, row in zip(labels, rows, strict=True)]
    Path("own.csv").write_text("\n".join(["y;a;b;c;d", *lines]).replace(".", ","))
    flags = [
        *FIT,
        "--model.loss=cross_entropy",
        "--data.target=y",
        "--data.val_fraction=0.2",
        "--data.table.decimal_point=,",
    ]
    for kind in ("npz", "csv"):
        Job(FULMEN, "fit", *flags, f"--data.train=own.{kind}", f"--trainer.run_name={kind}").succeed()
    arrays, table = (Path("runs", kind, "metrics.csv").read_text() for kind in ("npz", "csv"))
    assert "val_acc" in table
    assert table == arrays


@pytest.mark.parametrize(("precision", "kind"), [("fp64", "float64"), ("bf16_true", "bfloat16")])
def test_the_arrays_follow_the_precision(precision, kind):
    Job(FULMEN, "fit", *FIT, f"--trainer.precision={precision}").succeed()
    (saved,) = Path("runs").glob("*/checkpoints/*.ckpt")
    assert f" {kind}[8" in Job(FULMEN, "inspect", saved).succeed().out


def test_the_saved_config_runs_again():
    Job(
        FULMEN, "fit", *FIT, "--optimizer.momentum=0.5", "--optimizer.name=sgd", "--scheduler.name=StepLR"
    ).succeed()
    saved = next(Path("runs").glob("*/config.yaml"))
    printed = Job(FULMEN, "--config", saved, "--print_config").succeed().out
    assert printed == saved.read_text().replace('run_name: ""', "run_name: version_0")
    assert "momentum: 0.5" in saved.read_text()
    tested = Job(
        FULMEN, "test", "--config", saved, f"--data.test={DATA}/block.npz", "--ckpt_path=last"
    ).succeed()
    assert "test_loss" in tested.out + tested.err


def test_a_resume_warns_only_if_the_optimizer_has_other_options():
    Job(FULMEN, "fit", *FIT).succeed()
    assert "lr: 0.01" in next(Path("runs").glob("*/hparams.yaml")).read_text()
    resume = [FULMEN, "fit", *FIT, "--ckpt_path=last", "--trainer.run_name=version_0"]
    assert "hyperparameter" not in Job(*resume, "--trainer.max_epochs=2").succeed().err
    changed = Job(*resume, "--trainer.max_epochs=3", "--optimizer.lr=0.5").succeed()
    assert 'the hyperparameter "optimizer" is' in changed.err


def test_a_later_name_replaces_a_scheduler_and_its_options():
    first = [
        "--scheduler.name=CosineAnnealingLR",
        "--scheduler.t_max=5",
        "--scheduler.frequency=3",
        "--print_config",
    ]
    replaced = Job(FULMEN, *first, "--scheduler.name=StepLR").succeed().out
    assert "frequency: 3" in replaced
    assert "t_max" not in replaced
    assert "frequency: 3" not in Job(FULMEN, *first, "--scheduler.name=none").succeed().out


def test_predictions_never_overwrite_the_data():
    npz("own.npz", x=((2, 4), range(8)))
    before = Path("own.npz").read_bytes()
    job = Job(FULMEN, "predict", *FIT, "--data.predict=own.npz", "--output=./own.npz")
    assert job.finish() == 1
    assert "would overwrite" in job.err
    assert Path("own.npz").read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--model.loss=hinge"], 2, "one of mse, l1, cross_entropy, bce_with_logits, output"),
        (["--optimizer.name=Adamm"], 2, "did you mean"),
        (["--optimizer.momentum=0.9"], 2, '"optimizer.momentum" is not known'),
        (["--scheduler.gamma=0.9"], 2, "scheduler has options but no name"),
        (["--model.file="], 1, "set --model.file"),
        (["--model.loss=null"], 1, "set --model.loss"),
        (["--data.train="], 1, "set --data.train"),
        (["--data.val_fraction=1"], 1, "val_fraction is 1"),
        (["--data.val_fraction=0.5", "--data.val=own.npz"], 1, "both data.val and data.val_fraction"),
        (["--data.train=tokens.bin"], 1, "set data.tokens.length"),
        (["--data.target=y"], 1, 'has no array "y" among (x, train, eval, gradient)'),
        (["--data.target=gradient"], 1, "each array needs a row for each sample"),
        (["--data.target=x"], 1, "gives float32[2, 8] for a target of float32[2, 4]"),
        (["--data.inputs=[eval]"], 1, 'the input "x" is float32[2, 8]'),
        ([f"--model.file={DATA}/kinds.pt2"], 1, "the model takes x, ids, and data.inputs names only x"),
        (["--model.loss=output"], 1, "the model's first output is float32[2, 8]"),
        (["--model.loss=cross_entropy"], 1, "or probabilities that sum to 1"),
        (["--model.loss=cross_entropy", "--model.class_dim=2"], 1, "model.class_dim is 2"),
        (["--model.loss=bce_with_logits"], 1, "needs values from 0 to 1"),
        (["--model.loss=cross_entropy", "--data.train=own.npz", "--data.target=nine"], 1, "has the class 9"),
        (
            ["--model.loss=cross_entropy", "--data.train=own.npz", "--data.target=half"],
            1,
            "int64 cannot hold",
        ),
    ],
)
def test_a_mistake_is_named(flags, status, message):
    npz("own.npz", x=((2, 4), range(8)), nine=((2,), [0, 9]), half=((2,), [0, 0.5]))
    job = Job(FULMEN, "fit", *FIT, *flags)
    assert job.finish() == status
    assert message in job.err


def step_of(run):
    return listed_runs()[run]["global_step"]


def test_a_second_experiment_leaves_the_first_alone():
    def fit(*words):
        return Job(FULMEN, "fit", *FIT, "--ckpt_path=last", *words).succeed().err

    fit()
    first = {path: path.read_bytes() for path in Path("runs/version_0/checkpoints").iterdir()}
    shutil.copy(DATA / "block.npz", "moved.npz")
    npz("other.npz", x=((7, 4), [0.5] * 28), eval=((7, 8), [1] * 56))
    for change in ("--optimizer.lr=0.1", "--seed=1", "--model.loss=l1", "--data.train=other.npz"):
        assert "starts afresh" in fit(change, "--trainer.max_epochs=2"), change
    assert first == {path: path.read_bytes() for path in Path("runs/version_0/checkpoints").iterdir()}
    assert "version_0" in fit("--trainer.max_epochs=3", "--data.train=moved.npz", "--data.num_workers=1")
    assert [step_of(f"version_{number}") for number in range(5)] == [12, 8, 8, 8, 8]


def test_an_evaluation_takes_the_best_of_its_run():
    def score(*words):
        out = Job(FULMEN, "test", f"--data.test={DATA}/block.npz", *words).succeed().out
        return float(re.search(r"test_loss +(\S+)", out)[1])

    fit = [*FIT, f"--data.val={DATA}/block.npz", "--optimizer.lr=1", "--trainer.max_epochs=4"]
    untrained = score(*fit, "--trainer.logger=false")
    Job(FULMEN, "fit", *fit, "--trainer.run_name=mine").succeed()
    with open("runs/mine/metrics.csv") as file:
        scores = [float(row["val_loss"]) for row in csv.DictReader(file) if row["val_loss"]]
    best = pytest.approx(min(scores), rel=1e-3)
    assert best not in (scores[-1], untrained)
    shutil.move("runs/mine", "runs/moved")
    for words in (["--config=runs/moved/config.yaml"], [*FIT, "--trainer.run_name=moved"], fit):
        assert score(*words) == best, words
    assert score(*fit, "--trainer.run_name=moved", "--ckpt_path=none") == untrained
    assert listed_runs()["moved"]["metrics"]["test_loss"] == best


@pytest.mark.parametrize("name", ["", "mine"])
def test_a_saved_config_trains_its_run_again(name):
    unseeded = [word for word in FIT if word != "--seed=0"] + [
        "--ckpt_path=last",
        f"--trainer.run_name={name}",
    ]
    for epochs in (1, 2):
        Job(
            FULMEN, "fit", *unseeded, f"--trainer.max_epochs={epochs}", "--trainer.log_every_n_steps=1"
        ).succeed()
    (first,) = Path("runs").iterdir()
    logged = (first / "metrics.csv").read_text()
    Job(FULMEN, "fit", "--config", first / "config.yaml").succeed()
    assert [path.read_text() for path in Path("runs").glob("*/metrics.csv")] == [logged] * 2
    reseeded = Job(FULMEN, "fit", "--config", first / "config.yaml", "--ckpt_path=last", "--seed=5")
    assert reseeded.finish() == 1 and "a resume cannot change that to 5" in reseeded.err


def test_a_nan_in_the_data_fails_the_run():
    npz("bad.npz", x=((7, 4), [0.5] * 20 + [float("nan")] + [0.5] * 7), eval=((7, 8), [1] * 56))
    job = Job(FULMEN, "fit", *FIT, "--data.train=bad.npz", "--data.shuffle=false", "--data.allow_missing")
    assert job.finish() == 1 and "in step 3, at batch 2 of epoch 0" in job.err
    assert listed_runs()["version_0"]["status"] == "failed"


def test_an_output_replaces_only_an_earlier_one():
    Job(FULMEN, "fit", *FIT).succeed()
    shutil.copy(DATA / "block.npz", "data.npz")
    config = Path("runs/version_0/config.yaml")
    predict = [FULMEN, "predict", "--config", config, f"--data.predict={DATA}/block.npz"]
    for command in (predict, [FULMEN, "report"]):
        for precious in (config, next(Path("runs").rglob("*.ckpt")), Path("data.npz")):
            before = precious.read_bytes()
            job = Job(*command, f"--output={precious}")
            assert job.finish() == 1 and "would overwrite" in job.err and precious.read_bytes() == before
        for _ in range(2):
            Job(*command).succeed()


@pytest.mark.parametrize("words", ["runs --json", "runs", f"inspect {DATA}/block.npz", "--print_config"])
def test_output_to_a_full_disk_is_an_error(words):
    Path("runs/a").mkdir(parents=True)
    Path("runs/a/metrics.csv").write_text("epoch,step,loss\n0,0,1\n")
    job = Job("sh", "-c", f'exec "$0" {words} >/dev/full', FULMEN)
    assert job.finish() == 1 and "cannot write the output" in job.err


def test_any_name_is_listed_and_stays_text():
    for name in ("earlier", "\x1b[2Jx"):
        for _ in range(2):
            job = Job(FULMEN, "fit", *FIT, f"--trainer.run_name={name}", "--ckpt_path=last").succeed()
            assert "\x1b" not in job.out + job.err
    assert set(listed_runs()) == {"earlier", "\x1b[2Jx"}
    assert "\x1b" not in Job(FULMEN, "runs").succeed().out
