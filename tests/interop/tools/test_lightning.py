"""Fulmen's files in PyTorch and Lightning, and theirs in Fulmen."""

import argparse
import csv
from pathlib import Path

import lightning
import pytest
import torch
import yaml
from jobs import BUILD, ROOT, Job, scenario
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from safetensors.torch import load_file, save_file

X = torch.arange(48 * 4.0).view(-1, 4).sin()
LOADER = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, X[:, 1:].cos()), 4)
PLAIN = {
    "callbacks__EarlyStopping__monitor": "minimize(val_loss)",
    "data__shuffle": False,
    "model__dropout": 0,
}


class Subject(lightning.LightningModule):
    """The model of scenario.cpp."""

    def __init__(self, lr=0.01, width=8, note=""):
        super().__init__()
        self.save_hyperparameters()
        self.fc1, self.fc2 = torch.nn.Linear(4, width), torch.nn.Linear(width, 3)
        self.losses = []

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.fc2(self.fc1(batch[0]).tanh()), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


def make_trainer(folder):
    callbacks = [
        ModelCheckpoint(folder, "{epoch}", monitor="val_loss", save_top_k=-1),
        EarlyStopping("val_loss"),
    ]
    return lightning.Trainer(
        accelerator="cpu", callbacks=callbacks, enable_progress_bar=False, logger=False, max_epochs=3
    )


def logged_losses():
    with open("runs/version_0/metrics.csv") as file:
        return [float(row["train_loss"]) for row in csv.DictReader(file) if row["train_loss"]]


SHARDED = {"data__batch_size": 2, "trainer__devices": 2, "trainer__shard": "optimizer"}


@pytest.mark.parametrize("ranks", [{}, SHARDED])
def test_lightning_continues_ours(ranks):
    job = scenario(
        callbacks__ModelCheckpoint="{filename: '{epoch}', save_top_k: -1}", **PLAIN, **ranks
    ).succeed()
    path = Path("runs/version_0/checkpoints/epoch=0.ckpt")
    assert torch.load(path, weights_only=True)["fulmen"]["version"] == 2
    model = Subject()
    trainer = make_trainer(path.parent)
    trainer.fit(model, LOADER, LOADER, ckpt_path=path)
    assert model.losses == pytest.approx(logged_losses()[12:], abs=1e-6)
    assert trainer.global_step == 36 and len(trainer.checkpoint_callback.best_k_models) == 3

    loaded = Subject.load_from_checkpoint(path.with_stem("epoch=2"))
    assert dict(loaded.hparams) == yaml.safe_load(Path("runs/version_0/hparams.yaml").read_text())
    score = make_trainer("unused").validate(loaded, LOADER, verbose=False)[0]["val_loss"]
    assert score == pytest.approx(float(job.lines("RESULT")[0][1]), abs=1e-6)


@pytest.mark.parametrize("ranks", [{}, SHARDED])
def test_we_continue_lightnings(ranks):
    model = Subject()
    make_trainer("theirs").fit(model, LOADER, LOADER)
    scenario(ckpt_path="theirs/epoch=0.ckpt", **PLAIN, **ranks).succeed()
    assert logged_losses() == pytest.approx(model.losses[12:], abs=1e-6)


def test_the_fixture_opens():
    assert (
        torch.load(ROOT / "tests/fixtures/format-1/checkpoints/last.ckpt", weights_only=True)["global_step"]
        == 20
    )


class Trap:
    def __reduce__(self):
        return (Path.touch, (Path("ran"),))


@pytest.mark.parametrize("form", ["zip", "legacy", "protocol 5", "safetensors", "saved on a GPU"])
def test_weights_from_python(form, monkeypatch):
    grid = torch.arange(24).view(2, 3, 4)
    weights = dict(Subject().named_parameters()) | {
        "empty": torch.ones(0, 2),
        "scalar": torch.tensor(1.5, dtype=torch.bfloat16),
        "fortran": grid.permute(2, 1, 0),
        "slice": grid[1, :, 1::2],
        "flags": grid > 5,
        "conjugated": torch.tensor([1 + 2j]).conj(),
        "negated": torch.tensor([1 + 2j]).conj().imag,
    }
    if form == "safetensors":
        save_file({name: tensor.detach().contiguous().clone() for name, tensor in weights.items()}, "weights")
    else:
        if form == "saved on a GPU":
            monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
        contents = {"trap": Trap(), "args": argparse.Namespace(a=1), "state_dict": weights}
        contents["hyper_parameters"] = {"scaler": torch.nn.Linear(2, 2)}
        contents["data_scaler"] = {"means": X.mean(0).numpy()}
        protocol = 5 if form == "protocol 5" else 2
        torch.save(
            contents, "weights", pickle_protocol=protocol, _use_new_zipfile_serialization=form != "legacy"
        )
    Job(BUILD / "tests/convert", "weights", "copy.pt").succeed()
    Job(BUILD / "tests/convert", "weights", "copy.safetensors").succeed()
    for copy in (torch.load("copy.pt", weights_only=True), load_file("copy.safetensors")):
        torch.testing.assert_close(copy, weights, atol=0, rtol=0)
    assert not Path("ran").exists()


def test_narrow_types_reach_python():
    narrow = ROOT / "tests/fixtures/reading/narrow.safetensors"
    Job(BUILD / "tests/convert", narrow, "copy.pt").succeed()
    Job(BUILD / "tests/convert", narrow, "copy.safetensors").succeed()
    for copy in (torch.load("copy.pt", weights_only=True), load_file("copy.safetensors")):
        for name, tensor in load_file(narrow).items():
            assert copy[name].dtype == tensor.dtype
            assert copy[name].view(torch.uint8).equal(tensor.view(torch.uint8))
