"""Trains a drawn model in a drawn way, with the `fulmen` command and with a plain loop in PyTorch.

FULMEN_SEEDS says how many seeds to try, and FULMEN_FIRST_SEED where to start.
"""

import os
from pathlib import Path

import fulmen_export
import numpy
import pytest
import torch
from command import fulmen, logged, saved
from drawn import OPTIMIZERS, SCHEDULERS, draw_architecture, draw_training
from jobs import flags
from torch.nn import functional

EPOCHS = 2
FIRST = int(os.environ.get("FULMEN_FIRST_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("FULMEN_SEEDS", 40)))
FILES = {}


def in_type(model, dtype):
    """`Module.to` would part a transposed tie, and drop or leave out the complex weights."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
        elif tensor.is_complex() and dtype == torch.double:
            tensor.data = tensor.data.to(torch.cdouble)
    for module in model.modules():
        if hasattr(module, "decoder"):
            module.decoder.weight.data = module.encoder.weight.data.t()
    return model


def rates_of(training, steps_of_an_epoch):
    """The rate of each step: a line from a hundredth, and then PyTorch's scheduler from its start."""
    optimizer = torch.optim.SGD([torch.zeros(())], OPTIMIZERS[training.optimizer]["lr"])
    kind = getattr(torch.optim.lr_scheduler, training.scheduler, None)
    scheduler = kind(optimizer, **SCHEDULERS[training.scheduler]) if kind else None
    for step in range(EPOCHS * steps_of_an_epoch):
        rate = optimizer.param_groups[0]["lr"]
        if step < training.warmup_steps:
            yield rate * (0.01 + 0.99 * step / training.warmup_steps)
            continue
        yield rate
        optimizer.step()
        if scheduler and (training.interval == "step" or (step + 1) % steps_of_an_epoch == 0):
            scheduler.step()


def in_pytorch(architecture, training, precision, x, y):
    """Returns the weights and buffers, and the logs."""
    dtype = {"fp64": torch.double, "bf16_true": torch.bfloat16}.get(precision, torch.float)
    model = in_type(architecture.build(), dtype)

    def loss_of(rows):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16_mixed"):
            scores = model(x[rows].to(dtype))
        scores = scores.to(torch.promote_types(dtype, torch.float))
        if architecture.loss == "mse":
            return functional.mse_loss(scores, y[rows].to(scores.dtype))
        return functional.cross_entropy(scores, y[rows])

    def count(rows):
        return len(rows) if architecture.loss == "mse" else (y[rows] != -100).sum().item()

    def step(group):
        optimizer.zero_grad()
        for rows in group.split(whole_batch):
            loss = loss_of(rows)
            (loss * count(rows) / count(group)).backward()
        if training.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), training.clip)
        for weight in model.parameters():
            weight.grad = weight.grad.contiguous()  # LBFGS needs that.
        losses.append(loss.item())
        return loss

    whole_batch = training.batch_size * training.ranks
    groups = torch.arange(len(x)).split(whole_batch * training.accumulate)
    optimizer = getattr(torch.optim, training.optimizer)(model.parameters(), **OPTIMIZERS[training.optimizer])
    rates = rates_of(training, len(groups))
    logs = {"train_loss": [], "val_loss": []}
    for _ in range(EPOCHS):
        model.train()
        for group in groups:
            optimizer.param_groups[0]["lr"], losses = next(rates), []
            optimizer.step(lambda group=group: step(group))
            logs["train_loss"].append(losses[0])
        model.eval()
        logs["val_loss"].append(loss_of(torch.arange(len(x))).item())
    counts = {name: buffer for name, buffer in model.named_buffers() if name.endswith("steps")}
    return dict(model.state_dict()) | counts, logs


def in_fulmen(architecture, training, x, y):
    if architecture not in FILES:
        example = architecture.data(3, 0)[: 2 if architecture.loss == "output" else 1]
        fulmen_export.export(architecture.build(), example, "net.pt2")
        FILES[architecture] = Path("net.pt2").read_bytes()
    Path("net.pt2").write_bytes(FILES[architecture])
    numpy.savez("data.npz", x=x, y=y)
    scheduler = {name.lower(): value for name, value in SCHEDULERS[training.scheduler].items()}
    if training.scheduler != "none":
        scheduler |= {"interval": training.interval, "warmup_steps": training.warmup_steps}
    settings = flags(
        data__batch_size=training.batch_size,
        data__shuffle=False,
        data__train="data.npz",
        data__val="data.npz",
        model__loss=architecture.loss,
        model__recompute="[blocks.*]" if training.recompute else "[]",
        optimizer__name=training.optimizer,
        scheduler__name=training.scheduler,
        trainer__accumulate_grad_batches=training.accumulate,
        trainer__channels_last=training.channels_last,
        trainer__compile=training.compile,
        trainer__devices=training.ranks,
        trainer__gradient_clip_val=training.clip or "null",
        trainer__log_every_n_steps=1,
        trainer__max_epochs=EPOCHS,
        trainer__precision=training.precision,
        trainer__shard="optimizer" if training.shard else "none",
        trainer__strategy="ddp_spawn",
        **{f"optimizer__{name}": value for name, value in OPTIMIZERS[training.optimizer].items()},
        **{f"scheduler__{name}": value for name, value in scheduler.items()},
    )
    fulmen("fit", *settings).succeed()
    checkpoint = saved()
    state = checkpoint["state_dict"] | checkpoint["fulmen"].get("local_buffers", {})
    return state, {name: logged(name) for name in ("train_loss", "val_loss")}


def errors(result, right):
    """The largest difference of the weights and buffers, and that of the logs, over 1 + the value."""

    def largest(got, wanted):
        assert got.keys() == wanted.keys()
        pairs = [
            (
                torch.as_tensor(got[name], dtype=torch.cdouble),
                torch.as_tensor(wanted[name], dtype=torch.cdouble),
            )
            for name in got
        ]
        assert all(a.shape == b.shape for a, b in pairs)
        return torch.cat([((a - b).abs() / (1 + b.abs())).flatten() for a, b in pairs]).max()

    return torch.stack([largest(got, wanted) for got, wanted in zip(result, right, strict=True)])


@pytest.mark.parametrize("seed", SEEDS)
def test_weights_buffers_and_logs_are_pytorchs(seed):
    # An export takes longer than a fit, so ten seeds share an architecture.
    architecture = draw_architecture(seed % 12 + seed // 120 * 12)
    training = draw_training(seed, architecture)
    x, y = architecture.data(training.samples, seed)
    y[:: training.batch_size * training.ranks, 0, 0] = 1  # PyTorch's loss is NaN for a batch with no label.

    # Fulmen may be a few times as far from float64's result as PyTorch is in the same precision.
    exact = in_pytorch(architecture, training, "fp64", x, y)
    rounding = errors(in_pytorch(architecture, training, training.precision, x, y), exact)
    floor = {"fp64": 1e-8, "fp32": 1e-5}.get(training.precision, 1e-2)
    error = errors(in_fulmen(architecture, training, x, y), exact)
    print("errors", training.precision, *error.tolist())
    assert (error <= 5 * rounding + floor).all(), (
        f"{error} for {rounding} in PyTorch: {architecture}, {training}"
    )
