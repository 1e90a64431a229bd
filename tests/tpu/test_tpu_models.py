"""Exported models, trained by the command on the pretend TPU, against PyTorch's own loop on the CPU."""

from vision import datasets  # noqa: F401 (transformers imports torchvision)

# isort: split
import csv
from pathlib import Path

import fulmen_export
import numpy
import pytest
import timm
import torch
import transformers
from jobs import FULMEN, flags
from on_tpu import on_tpu

BATCH, RATE, STEPS = 8, 0.001, 50


def resnet():
    model = timm.create_model("resnet18", num_classes=5, channels=(8, 8, 16, 16), act_layer="silu")
    x, y = torch.randn(BATCH * STEPS, 3, 64, 64), torch.randint(5, (BATCH * STEPS,))
    fulmen_export.export(model, (x[:BATCH],), "net.pt2")
    return model, x, y, "cross_entropy", lambda x, y: torch.nn.functional.cross_entropy(model(x), y)


class Llama(transformers.LlamaForCausalLM):
    def forward(self, x, labels):
        """Without a mask it would call cumsum, which XLA's CPU runtime is too old to take from TorchTPU."""
        return super().forward(x, attention_mask=torch.ones_like(x), labels=labels).loss


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_key_value_heads=2, use_cache=False, vocab_size=50, **sizes)
    model = Llama(config)
    x = torch.randint(50, (BATCH * STEPS, 16))
    y = x.masked_fill(torch.rand(x.shape) < 0.3, -100)  # So the loss's weight differs in each step.
    fulmen_export.export(model, (x[:BATCH], y[:BATCH]), "net.pt2")
    return model, x, y, "output", model


def logged(column):
    with Path("runs/version_0/metrics.csv").open() as file:
        return [float(row[column]) for row in csv.DictReader(file) if row[column]]


@pytest.mark.parametrize(("make", "chips"), [(resnet, 1), (llama, 1), (llama, 2)])
def test_a_model_trains_as_on_the_cpu(make, chips):
    torch.manual_seed(0)
    model, x, y, loss_name, loss_of = make()
    numpy.savez("train.npz", x=x, y=y)
    numpy.savez("val.npz", x=x[:BATCH], y=y[:BATCH])
    data = flags(
        data__batch_size=BATCH // chips, data__shuffle="false", data__train="train.npz", data__val="val.npz"
    )
    recipe = flags(model__file="net.pt2", model__loss=loss_name, optimizer__lr=RATE, optimizer__name="SGD")
    trainer = flags(trainer__accelerator="tpu", trainer__devices=chips, trainer__log_every_n_steps=1)
    trainer += [
        "--callbacks.DeviceStatsMonitor={}",
        "--trainer.max_epochs=1",
        "--trainer.num_sanity_val_steps=0",
    ]
    job = on_tpu(FULMEN, "fit", *data, *recipe, *trainer)

    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for batch in zip(x.split(BATCH), y.split(BATCH), strict=True):
        optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    model.eval()

    job.succeed(280)
    assert "fulmen: warning" not in job.err and "not a leaf" not in job.err
    assert logged("train_loss") == pytest.approx(losses, abs=1e-5)
    assert logged("val_loss") == pytest.approx([loss_of(x[:BATCH], y[:BATCH]).item()], abs=1e-5)
    weights = torch.load(next(Path("runs/version_0/checkpoints").glob("epoch*.ckpt")))["state_dict"]
    torch.testing.assert_close(weights, dict(model.state_dict()), atol=1e-5, rtol=0)

    programs, compiles = (numpy.diff(logged(f"device/{name}")) for name in ("programs", "compiles"))
    gap = max((weights[name] - value).abs().max().item() for name, value in model.state_dict().items())
    print(f"weights within {gap:.1e}; after step 1, {programs.sum()} programs and {compiles.sum()} compiles")
    # On two chips, the gradients, the buffers, the logged means and the logged maxima each take a collective.
    assert list(programs[3:]) == [1 if chips == 1 else 9] * (STEPS - 4)
    assert not compiles[3:].any()
