"""The `fulmen` command on tables, images and tokens, against PyTorch with its checkpoint."""

import csv
from pathlib import Path

import fulmen_export
import numpy
import pandas
import pytest
import torch
from jobs import FULMEN, Job
from PIL import Image
from torch import nn
from torch.nn import functional
from vision import datasets, v2

RANDOM = numpy.random.default_rng(0)


def save(model, example):
    fulmen_export.export(model, (example,), "net.pt2")


def fulmen(*words):
    common = ["--model.file=net.pt2", "--model.loss=cross_entropy", "--trainer.accelerator=cpu", "--seed=0"]
    return Job(FULMEN, *words, *common, "--optimizer.lr=0.05", "--ckpt_path=last").succeed()


def load_trained(model):
    model.load_state_dict(torch.load(next(Path("runs").glob("*/checkpoints/*.ckpt")))["state_dict"])


def logged(column):
    rows = [
        row
        for file in Path("runs").rglob("metrics.csv")
        for row in csv.DictReader(file.read_text().splitlines())
    ]
    return float([row[column] for row in rows if row.get(column)][-1])


def test_a_table_keeps_its_columns_and_classes_in_the_checkpoint():
    frame = pandas.DataFrame(RANDOM.normal(size=(300, 3)), columns=["c", "a", "b"])
    frame["kind"] = frame.idxmax(axis=1)
    frame.to_csv("train.csv")
    other = frame[frame.kind != "a"]
    other[["kind", "b", "a", "c"]].to_parquet("test.parquet")
    model = nn.Linear(3, 3)
    save(model, torch.zeros(2, 3))
    fit = [
        "--data.train=train.csv",
        "--data.val_fraction=0.2",
        "--trainer.devices=2",
        "--trainer.max_epochs=10",
    ]
    assert "are a, b, c" in fulmen("fit", *fit, "--data.target=kind").err
    assert logged("val_acc") > 0.85

    fulmen("test", "--data.test=test.parquet", "--data.target=kind")
    fulmen("predict", "--data.predict=test.parquet")
    load_trained(model)
    logits = model(torch.tensor(other[["c", "a", "b"]].to_numpy("float32"))).detach()
    target = torch.tensor(other.kind.map("abc".index).to_numpy())
    assert logged("test_loss") == pytest.approx(functional.cross_entropy(logits, target).item(), 1e-5)
    numpy.testing.assert_allclose(numpy.load("predictions.npz")["output"], logits, atol=1e-5)


def test_images_are_augmented_in_training_alone():
    for channel, name in enumerate(["red", "green", "blue"]):
        Path("images", name).mkdir(parents=True)
        for number in range(12):
            pixels = RANDOM.integers(0, 150, (20 + number, 30, 3), "uint8")
            pixels[..., channel] += 100
            Image.fromarray(pixels).save(f"images/{name}/{number}.jpg")
    model = nn.Sequential(nn.AvgPool2d(7), nn.Flatten(), nn.Linear(12, 3))
    save(model, torch.zeros(2, 3, 14, 14))
    data = ["--data.train=images", "--data.images.size=14", "--data.batch_size=4", "--data.num_workers=2"]
    fulmen("fit", *data, "--data.val=images", "--trainer.max_epochs=1")
    load_trained(model)
    steps = [v2.ToImage(), v2.Resize(16), v2.CenterCrop(14), v2.ToDtype(torch.float32, scale=True)]
    steps.append(v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    images, target = torch.utils.data.default_collate(list(datasets.ImageFolder("images", v2.Compose(steps))))
    logits = model(images).detach()
    assert logged("val_loss") == pytest.approx(functional.cross_entropy(logits, target).item(), 1e-4)
    assert logged("val_acc") == 1
    fulmen("predict", *data, "--data.predict=images/green")
    numpy.testing.assert_allclose(numpy.load("predictions.npz")["output"], logits[12:24], atol=1e-5)


def test_tokens_teach_the_next_one():
    (numpy.arange(2000, dtype="uint16") % 11).tofile("tokens.bin")
    model = nn.Embedding(11, 11)
    save(model, torch.zeros(2, 8, dtype=torch.long))
    data = [
        "--data.train=tokens.bin",
        "--data.tokens.length=8",
        "--data.tokens.dtype=uint16",
        "--data.val_fraction=0.1",
    ]
    fulmen("fit", *data, "--trainer.max_epochs=12")
    load_trained(model)
    assert model.weight.argmax(1).tolist() == [*range(1, 11), 0]
    assert logged("val_acc") == 1
