"""From a raw file to readable predictions, against scikit-learn, pandas and PyTorch."""

import json
from pathlib import Path

import fulmen_export
import numpy
import pandas
import pyarrow.feather
import pytest
import torch
from jobs import FULMEN, Job, listed_runs
from PIL import Image
from sklearn import datasets, metrics
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn import functional

RANDOM = numpy.random.default_rng(0)
CLASSIFY = ["--data.train=train.csv", "--data.target=kind", "--model.loss=cross_entropy"]
PREPARED = [*CLASSIFY, "--data.prepare", "--model.mlp=[8]", "--trainer.run_name=run"]


def fulmen(*words, epochs=2):
    return Job(
        FULMEN,
        words[0],
        "--trainer.accelerator=cpu",
        "--seed=0",
        f"--trainer.max_epochs={epochs}",
        *words[1:],
    )


def failure(*words):
    job = fulmen(*words)
    assert job.finish() != 0
    return job.err


def checkpoint(run="run"):
    path = Path("runs", run, listed_runs()[run]["best"]["path"])
    return path, torch.load(path)


def people(rows=200):
    frame = pandas.DataFrame(
        {
            "age": RANDOM.normal(40, 10, rows).round(1),
            "town": RANDOM.choice(["north", "south, far", None], rows),
            "income": RANDOM.normal(5e4, 1e4, rows).round(),
        }
    )
    frame["kind"] = numpy.where(frame.age > 40, "old", numpy.where(frame.town == "north", "=cold", "young"))
    frame.loc[::7, "age"] = None
    frame.to_csv("train.csv", index=False)
    return frame


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_preparation_is_fitted_on_the_training_part_and_travels_with_the_weights(strategy):
    frame = people()
    ranks = ["--trainer.devices=2", f"--trainer.strategy={strategy}"]
    split = [
        "--data.val_fraction=0.25",
        "--data.split=ordered",
        "--callbacks.ModelCheckpoint.save_weights_only",
    ]
    fulmen("fit", *PREPARED, *split, *ranks).succeed()
    path, saved = checkpoint()
    Path("train.csv").unlink()
    new = frame[["income", "town", "age"]].assign(id=[f"{i:03}" for i in range(200)])
    new.loc[3, "town"] = "unseen"
    new.loc[5] = None
    new.to_csv("new.csv", index=False)
    for output in ("p.csv", "p.csv", "p.parquet"):
        fulmen(
            "predict",
            f"--ckpt_path={path}",
            "--data.predict=new.csv",
            "--data.keep=id",
            f"--output={output}",
            *ranks,
        ).succeed()

    def scaled(name):
        return ((new[name] - frame[name][:150].mean()) / frame[name][:150].std(ddof=0)).fillna(0)

    towns = [new.town.fillna("") == town for town in ("", "north", "south, far")]
    x = torch.tensor(
        numpy.stack([scaled("age"), new.age.isna(), *towns, scaled("income")], 1, dtype="float32")
    )
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    model.load_state_dict(saved["state_dict"])
    right = model(x).softmax(1).detach().numpy()
    tables = (
        ("'=cold", pandas.read_csv("p.csv", dtype={"id": str})),
        ("=cold", pandas.read_parquet("p.parquet")),
    )
    for cold, table in tables:
        assert list(table) == [
            "id",
            "prediction",
            "probability_=cold",
            "probability_old",
            "probability_young",
        ]
        assert list(table.id.fillna("")) == list(new.id.fillna(""))
        assert list(table.prediction) == [(cold, "old", "young")[best] for best in right.argmax(1)]
        numpy.testing.assert_allclose(table.iloc[:, 2:], right, atol=1e-6)


def test_the_checkpoint_rules_and_its_split_stays_sound():
    frame = people()
    fulmen("fit", *PREPARED, "--data.val_fraction=0.2").succeed()
    run = ["--trainer.run_name=run", "--data.test=train.csv", "--data.train=train.csv", "--ckpt_path=last"]
    for setting in (
        "data.classes=[old,young]",
        "data.inputs=[age]",
        "data.prepare=false",
        "model.mlp=[9]",
        "data.val_fraction=0.5",
    ):
        assert "the checkpoint's weights were trained with" in failure("validate", *run, f"--{setting}")
    score = listed_runs()["run"]["metrics"]["val_loss"]
    printed = fulmen("validate", *run, "--trainer.enable_progress_bar=false").succeed().out
    assert float(printed.split("val_loss")[1].split()[0]) == pytest.approx(score, rel=1e-4)
    frame[1:].to_csv("train.csv", index=False)
    for command in ("fit", "validate"):
        assert "would validate on samples that have been trained on" in failure(command, *run)
    assert "would see its answer" in failure("fit", *PREPARED, "--data.inputs=[age,KIND]")
    assert "--data.prepare" in failure("fit", *CLASSIFY, "--model.mlp=[8]")


def test_a_fit_from_saved_weights_takes_on_what_theirs_has_settled():
    frame = people()
    fulmen("fit", *PREPARED, "--model.activation=tanh", "--model.freeze=0").succeed()
    path, first = checkpoint()
    start = ["--data.train=train.csv", f"--model.weights={path}"]
    assert "trained on all their data" in failure("fit", *start, "--data.val_fraction=0.2")
    fulmen(
        "fit", "--data.train=train.csv", f"--ckpt_path={path}", "--trainer.run_name=more", epochs=3
    ).succeed()
    assert checkpoint("more")[1]["state_dict"]["0.weight"].equal(first["state_dict"]["0.weight"])

    frame.assign(kind=frame.kind == "old").to_csv("other.csv", index=False)
    head = [
        "--data.train=other.csv",
        "--model.strict_loading=false",
        "--model.freeze=0",
        "--trainer.run_name=head",
    ]
    fulmen("fit", *start, *head, "--model.loss=bce_with_logits").succeed()
    saved = checkpoint("head")[1]
    assert saved["hyper_parameters"]["activation"] == "tanh" and saved["state_dict"]["2.weight"].shape == (
        1,
        8,
    )
    assert saved["state_dict"]["0.weight"].equal(first["state_dict"]["0.weight"])
    assert saved["fulmen"]["schemas"]["FileData"]["classes"] == ["false", "true"]


def test_a_regression_reports_in_the_users_units():
    frame = pandas.DataFrame(RANDOM.normal(size=(300, 2)) * [1, 1e3] + [0, 1e9], columns=["t", "u"])
    frame = frame.assign(T=frame.t * 50 + 1e6, V=(frame.u - 1e9) * 1e-6).rename_axis("row")
    frame.set_index(frame.index * 7 % 300).to_parquet("train.parquet")
    pyarrow.feather.write_feather(frame.reset_index(drop=True), "same.feather", version=1)
    data = [
        "--data.train=train.parquet",
        "--data.val=same.feather",
        "--data.target=[T,V]",
        "--trainer.run_name=run",
    ]
    model = ["--model.mlp=[]", "--model.loss=mse", "--model.standardize", "--model.metrics=[r2,mae]"]
    assert "columns t, u\n" in fulmen("fit", *data, *model, "--optimizer.lr=0.03", epochs=20).succeed().err
    fulmen("predict", *data, "--data.predict=same.feather", "--output=p.csv", "--ckpt_path=last").succeed()
    predicted, logged = pandas.read_csv("p.csv"), listed_runs()["run"]["metrics"]
    assert list(predicted) == ["prediction_T", "prediction_V"] and logged["val_r2"] > 0.99
    right = frame[["T", "V"]]
    assert logged["val_loss"] == pytest.approx(metrics.mean_squared_error(right, predicted), rel=1e-3)
    assert logged["val_mae"] == pytest.approx(metrics.mean_absolute_error(right, predicted), rel=1e-3)


class Reporting(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(2, 4), nn.Linear(4, 3)

    def forward(self, x):
        return {"size": x.abs().mean(), "logits": self.head(self.body(x))}


def test_the_options_of_a_fit_are_pytorchs():
    x, y = torch.randn(40, 2), torch.tensor([0, 2, 2, 2] * 10)
    pandas.DataFrame({"a": x[:, 0].double(), "b": x[:, 1].double(), "kind": y}).to_csv("train.csv")
    fulmen_export.export(Reporting(), (x,), "net.pt2")
    model = Reporting()
    torch.save(model.state_dict(), "start.pt")
    fulmen(
        "fit",
        *CLASSIFY,
        "--data.val=train.csv",
        "--data.batch_size=7",
        "--model.file=net.pt2",
        "--model.weights=start.pt",
        "--model.freeze=body.weight",
        "--model.class_weights=[3,1,0.5]",
        "--model.label_smoothing=0.1",
        "--model.metrics=[f1,confusion_matrix]",
        "--optimizer={name: SGD, lr: 0.1, weight_decay: 0.2}",
        "--optimizer.groups=[{params: '*.bias', lr: 0.5, weight_decay: 0}]",
        "--trainer.accumulate_grad_batches=6",
        "--trainer.run_name=run",
        epochs=1,
    ).succeed()

    def loss():
        return functional.cross_entropy(model(x)["logits"], y, torch.tensor([3, 1, 0.5]), label_smoothing=0.1)

    first = loss()
    first.backward()
    biases = {"params": [model.body.bias, model.head.bias], "lr": 0.5, "weight_decay": 0}
    torch.optim.SGD([{"params": [model.head.weight]}, biases], 0.1, weight_decay=0.2).step()
    torch.testing.assert_close(checkpoint()[1]["state_dict"], dict(model.state_dict()))
    guess, logged = model(x)["logits"].argmax(1), listed_runs()["run"]["metrics"]
    assert logged["train_loss_epoch"] == pytest.approx(first.item(), rel=1e-5)
    assert logged["val_loss"] == pytest.approx(loss().item(), rel=1e-5)
    assert logged["val_acc"] == pytest.approx(metrics.accuracy_score(y, guess))
    assert logged["val_f1"] == pytest.approx(metrics.f1_score(y, guess, average="macro"))
    assert "val_size" in logged
    matrix = json.loads(Path("runs/run/val_confusion_matrix.json").read_text())
    assert matrix["counts"] == metrics.confusion_matrix(y, guess, labels=[0, 1, 2]).tolist()
    fulmen("predict", "--config=runs/run/config.yaml", "--data.predict=train.csv", "--output=p.csv").succeed()
    assert list(pandas.read_csv("p.csv").prediction) == guess.tolist()

    Path("train.csv").write_text("a,b,kind\n1,2,ant\n1,2,bee\n1,2,cow\n1,2,dog\n")
    assert 'none for the label "dog"' in failure("fit", *CLASSIFY, "--model.file=net.pt2")


def test_images_keep_their_depth_their_scale_and_their_names():
    levels = numpy.arange(64, dtype="uint16").reshape(8, 8) * 64
    for name in ("scans/a/1.png", "scans/b/2.png"):
        Path(name).parent.mkdir(parents=True)
        Image.fromarray(levels).save(name)
    images = (
        "--data.images={size: 8, crop_fraction: 1, gray: true, mean: [0.03], std: [0.02], augment: false}"
    )
    fulmen(
        "fit",
        "--data.train=scans",
        images,
        "--model.mlp=[]",
        "--model.loss=cross_entropy",
        "--trainer.run_name=run",
    ).succeed()
    Image.new("L", (30_000, 1)).save("scans/strip.png")
    fulmen("predict", "--data.predict=scans", "--output=p.csv").succeed()
    table, weights = pandas.read_csv("p.csv", index_col="file"), checkpoint()[1]["state_dict"]
    x = torch.tensor((levels.flatten() / 65535 - 0.03) / 0.02, dtype=torch.float32)
    right = (weights["0.weight"] @ x + weights["0.bias"]).softmax(0)
    assert sorted(table.index) == ["a/1.png", "b/2.png", "strip.png"]
    assert table.probability_b["b/2.png"] == pytest.approx(right[1].item(), abs=1e-6)
    assert "trained with [0.03]" in failure("predict", "--data.predict=scans", "--data.images.mean=[0.5]")


@pytest.mark.parametrize("name", ["breast_cancer", "digits", "diabetes"])
def test_a_public_table_scores_as_with_scikit_learn(name):
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    train, test = train_test_split(frame, test_size=0.3, random_state=0)
    train.to_csv("train.csv", index=False)
    test.to_csv("test.csv", index=False)
    regresses = name == "diabetes"
    loss = ["--model.loss=mse", "--model.standardize"] if regresses else ["--model.loss=cross_entropy"]
    data = ["--data.train=train.csv", "--data.target=target", "--data.prepare", "--data.val_fraction=0.1"]
    fulmen("fit", *data, *loss, "--model.mlp=[100]", epochs=60).succeed()
    fulmen("predict", "--data.predict=test.csv", "--output=p.csv").succeed()
    ours = (metrics.r2_score if regresses else metrics.accuracy_score)(
        test.target, pandas.read_csv("p.csv").prediction
    )
    peer = MLPRegressor(max_iter=1000, random_state=0) if regresses else MLPClassifier(random_state=0)
    pipeline = make_pipeline(StandardScaler(), peer).fit(train.drop(columns="target"), train.target)
    theirs = pipeline.score(test.drop(columns="target"), test.target)
    print(name, ours, theirs)
    assert ours > theirs - 0.02
