"""The Python package, where `import torch` has loaded torch_tpu."""

import csv
import json
import sys
from pathlib import Path

import lightning_program
import pytest
import torch
from on_tpu import failure_of, on_tpu


def fit(env=None, **options):
    return on_tpu(sys.executable, lightning_program.__file__, json.dumps(options), env=env)


def plain_loop():
    torch.manual_seed(0)
    model = lightning_program.Tied(dropout=0)
    optimizer = model.configure_optimizers()
    for batch in zip(*(part.split(8) for part in lightning_program.samples()), strict=True):
        optimizer.zero_grad()
        model.loss(*batch).backward()
        optimizer.step()
    return model.state_dict()


def test_auto_takes_the_tpu_and_a_step_is_one_program():
    job = fit(devices=1, seeds_with_torch=True).succeed()
    assert job.lines("DEVICE") == [["tpu:0", "highest"]]
    torch.testing.assert_close(torch.load("weights.pt"), plain_loop(), atol=1e-5, rtol=0)
    with next(Path().rglob("metrics.csv")).open() as file:
        programs = [float(row["device/programs"]) for row in csv.DictReader(file) if row["device/programs"]]
    assert [count - programs[0] for count in programs] == list(range(8))


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_chips_equal_one_process(strategy):
    job = fit(accelerator="tpu", batch_size=4, devices=2, strategy=strategy).succeed()
    assert job.lines("DEVICE") == [["tpu:0", "highest"]] * 2
    torch.testing.assert_close(torch.load("weights.pt"), plain_loop(), atol=1e-5, rtol=0)


def test_a_resume_with_dropout_is_exact():
    for root, steps in [("whole", 8), ("parts", 3), ("parts", 8)]:
        fit(default_root_dir=root, devices=1, dropout=0.3, max_steps=steps).succeed()
        Path("weights.pt").rename(f"{root}.pt")
    torch.testing.assert_close(torch.load("parts.pt"), torch.load("whole.pt"), atol=0, rtol=0)


def test_seeding_with_torch_before_several_chips_is_refused():
    assert "call fulmen.seed_everything in its place" in failure_of(fit(devices=2, seeds_with_torch=True))


def test_a_runtime_that_python_has_not_loaded_is_named():
    off = {"TORCH_DEVICE_BACKEND_AUTOLOAD": 0}
    assert "leave TORCH_DEVICE_BACKEND_AUTOLOAD unset" in failure_of(fit(accelerator="tpu", env=off))
    assert "habana_frameworks'; install Intel's" in failure_of(fit(accelerator="hpu", env=off))
