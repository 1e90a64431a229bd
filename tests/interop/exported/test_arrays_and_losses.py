"""The `fulmen` command and NumPy's files, against PyTorch and NumPy."""

import itertools
import shutil
from pathlib import Path

import fulmen_export
import numpy
import pytest
import torch
from command import failure, fulmen, logged
from jobs import FULMEN, Job
from torch import nn
from torch.nn import functional

LOSSES = {
    "mse": (1, lambda x: x.sum(1), lambda out, y: functional.mse_loss(out[:, 0], y.float())),
    "l1": (4, lambda x: x[:, :4], lambda out, y: functional.l1_loss(out, y.float())),
    "cross_entropy": (
        3,
        lambda x: x[:, :3].argmax(1).int(),
        lambda out, y: functional.cross_entropy(out, y.long()),
    ),
    "bce_with_logits": (
        1,
        lambda x: x[:, :1] > 0,
        lambda out, y: functional.binary_cross_entropy_with_logits(out, y.float()),
    ),
}


def save(model, *example):
    shapes = [{0: torch.export.Dim.DYNAMIC}] * len(example)
    torch.export.save(torch.export.export(model, example, dynamic_shapes=shapes), "net.pt2")


@pytest.mark.parametrize("loss", LOSSES)
def test_two_ranks_train_as_a_pytorch_loop_does(loss):
    width, target, criterion = LOSSES[loss]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, width))
    save(model, torch.randn(2, 5))
    x = torch.randn(50, 5, dtype=torch.float64)
    y = target(x)
    numpy.savez_compressed("data.npz", x=x, y=y)
    Path("config.yaml").write_text(
        f"model: {{loss: {loss}}}\noptimizer: {{name: Adam, lr: 0.03}}\n"
        "scheduler: {name: StepLR, gamma: 0.5}\n"
        "data: {train: data.npz, val: data.npz, predict: data.npz, batch_size: 8, shuffle: false}\n"
    )
    fulmen("fit", "--config", "config.yaml", "--trainer.devices=2", "--trainer.max_epochs=3").succeed()

    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(3):
        for rows in torch.arange(50).split(16):
            optimizer.zero_grad()
            criterion(model(x[rows].float()), y[rows]).backward()
            optimizer.step()
        scheduler.step()
    checkpoint = next(Path("runs").glob("*/checkpoints/epoch*.ckpt"))
    torch.testing.assert_close(
        torch.load(checkpoint)["state_dict"], dict(model.state_dict()), atol=1e-5, rtol=0
    )
    output = model(x.float()).detach()
    assert logged("val_loss")[-1] == pytest.approx(criterion(output, y).item(), abs=1e-5)
    if loss in ("cross_entropy", "bce_with_logits"):
        guess = output.argmax(1) if loss == "cross_entropy" else output > 0
        assert logged("val_acc")[-1] == pytest.approx((guess == y).float().mean().item())

    fulmen("predict", "--config", "config.yaml", f"--ckpt_path={checkpoint}", "--trainer.devices=2").succeed()
    numpy.testing.assert_allclose(numpy.load("predictions.npz")["output"], output, atol=1e-5)


@pytest.mark.parametrize(("steps", "one_hot"), [(3, False), (3, True), (4, False)])
def test_the_classes_of_a_sequence_are_found_or_asked_for(steps, one_hot):
    model, x, y = nn.Linear(5, 4), torch.randn(6, steps, 5), torch.randint(4, (6, steps))
    save(model, x)
    numpy.savez("data.npz", x=x, y=functional.one_hot(y, 4) if one_hot else y, names=["unused text"])
    command = ["fit", "--model.loss=cross_entropy", "--data.train=data.npz", "--data.val=data.npz"]
    command += ["--trainer.max_epochs=1", "--optimizer.lr=0"]
    if steps == 4:
        assert "--model.class_dim" in failure(*command)
        shutil.rmtree("runs", ignore_errors=True)
        command.append("--model.class_dim=-1")
    fulmen(*command).succeed()
    assert logged("val_loss")[-1] == pytest.approx(functional.cross_entropy(model(x).mT, y).item(), abs=1e-5)


def test_a_single_sample_never_reaches_the_statistics_of_a_norm():
    class Squeezed(nn.Sequential):
        def forward(self, x):
            return super().forward(x).squeeze()

    model, x = Squeezed(nn.BatchNorm1d(3), nn.Linear(3, 2)), torch.randn(5, 3)
    fulmen_export.export(model, x, "net.pt2")
    numpy.savez("data.npz", x=x, y=x[:, :2])
    data = ["--data.train=data.npz", "--data.predict=data.npz", "--data.batch_size=4", "--model.loss=mse"]
    assert "set drop_last" in failure("fit", *data, "--trainer.max_epochs=1")
    fulmen("predict", *data).succeed()
    numpy.testing.assert_allclose(
        numpy.load("predictions.npz")["output"], model.eval()(x).detach(), atol=1e-6
    )


def test_a_frozen_backbone_trains_in_evaluation_mode_when_asked():
    model, x = nn.Sequential(nn.BatchNorm1d(3).eval(), nn.Linear(3, 3)), torch.randn(4, 3)
    save(model, x)
    numpy.savez("data.npz", x=x, y=x)
    command = [
        "fit",
        "--data.train=data.npz",
        "--data.val=data.npz",
        "--model.loss=mse",
        "--trainer.max_epochs=2",
    ]
    assert "--model.stay_in_eval" in failure(*command)
    fulmen(*command, "--model.stay_in_eval").succeed()
    state = torch.load(next(Path("runs").glob("*/checkpoints/epoch*.ckpt")))["state_dict"]
    assert not state["0.running_mean"].any()
    assert not state["1.weight"].equal(model[1].weight)


def test_inputs_that_were_mixed_up_are_named():
    class Difference(nn.Module):
        def forward(self, a, b):
            return a - b

    example = torch.ones(2, 3)
    save(Difference(), example, example)
    numpy.savez("data.npz", a=3 * example, b=example)
    predict = ["predict", "--data.predict=data.npz", "--data.inputs=[b,a]"]
    assert 'one tensor was the example for "a" and "b"' in failure(*predict)
    fulmen_export.export(Difference(), (example, example), "net.pt2")
    messages = fulmen(*predict).succeed().err
    assert (numpy.load("predictions.npz")["output"] == -2).all()
    assert "takes a, b in that order, and gets b, a" in messages


class Echo(nn.Module):
    def forward(self, *arrays):
        return arrays


def test_every_kind_of_array_is_read_and_written():
    kinds = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
    values = numpy.arange(24).reshape(2, 3, 4)
    arrays = {
        f"a{i}": numpy.asarray(values * (1 + 2j if "c" in kind else 1), order=order).astype(ends + kind)
        for i, (kind, ends, order) in enumerate(itertools.product(kinds, "<>", "CF"))
    }
    native = [torch.tensor(array.astype(array.dtype.newbyteorder("="))) for array in arrays.values()]
    torch.export.save(torch.export.export(Echo(), tuple(native)), "net.pt2")
    numpy.savez("plain.npz", **arrays)
    numpy.savez_compressed("packed.npz", **arrays)
    Path("folder").mkdir()
    for (name, array), version in zip(arrays.items(), itertools.cycle([(1, 0), (2, 0), (3, 0)])):
        with open(f"folder/{name}.npy", "wb") as file:
            numpy.lib.format.write_array(file, array, version)
    for source in ("plain.npz", "packed.npz", "folder"):
        fulmen("predict", f"--data.predict={source}", f"--data.inputs=[{','.join(arrays)}]").succeed()
        written = numpy.load("predictions.npz")
        for i, array in enumerate(native):
            numpy.testing.assert_array_equal(written[f"output_{i}" if i else "output"], array, strict=True)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (numpy.array([{}, None]), "it is an object array"),
        (numpy.array(["a"]), "it is an array of text"),
        (numpy.zeros(2, "M8[s]"), "it is an array of dates or times"),
        (numpy.zeros(2, [("a", "f4")]), "it is a structured array"),
    ],
)
def test_other_arrays_are_refused_by_name(array, message):
    numpy.savez("data.npz", x=numpy.ones(2), labels=array)
    job = Job(FULMEN, "inspect", "data.npz")
    assert job.finish() == 1
    assert f'its array "labels": {message}' in job.err


def test_inspect_lists_a_missing_operator():
    @torch.library.custom_op("mine::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)

    class Custom(nn.Linear):
        def forward(self, x):
            return twice(super().forward(x))

    save(Custom(3, 2), torch.ones(2, 3))
    text = Job(FULMEN, "inspect", "net.pt2").succeed().out
    for part in ("float32[?, 3]", "weight", "float32[2, 3]", "mine.twice.default"):
        assert part in text
