"""The `fulmen` command on net.pt2, and what it leaves."""

import csv
from pathlib import Path

import torch
from jobs import FULMEN, Job


def fulmen(*words):
    return Job(FULMEN, *words, "--model.file=net.pt2", "--trainer.accelerator=cpu", "--seed=0")


def failure(*words):
    job = fulmen(*words)
    assert job.finish() == 1
    return job.err


def newest_run():
    return max(Path("runs").glob("version_*"), key=lambda folder: int(folder.name.partition("_")[2]))


def logged(column):
    with (newest_run() / "metrics.csv").open() as file:
        return [float(row[column]) for row in csv.DictReader(file) if row[column]]


def saved():
    """The latest checkpoint. The best one may lie beside it."""
    files = newest_run().glob("checkpoints/epoch*.ckpt")
    return max(map(torch.load, files), key=lambda checkpoint: checkpoint["global_step"])
