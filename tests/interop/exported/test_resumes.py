"""What the `fulmen` command makes of a model that has been exported again."""

import fulmen_export
import numpy
import pytest
import torch
from command import failure, fulmen, saved
from torch import nn

FIT = ["--model.loss=mse", "--data.train=data.npz", "--trainer.run_name=version_0", "--ckpt_path=last"]


def network(activation=nn.ReLU, dropout=0.1):
    torch.manual_seed(0)
    numpy.savez("data.npz", x=torch.randn(8, 5), y=torch.randn(8, 1))
    return nn.Sequential(
        nn.Linear(5, 8), nn.BatchNorm1d(8), activation(), nn.Dropout(dropout), nn.Linear(8, 1)
    )


def export(model, rows=2):
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    torch.export.save(torch.export.export(model, (torch.randn(rows, 5),), dynamic_shapes=shapes), "net.pt2")


def test_another_graph_is_refused_and_another_export_of_the_same_is_not():
    export(network())
    fulmen("fit", *FIT, "--trainer.max_epochs=1").succeed()
    export(network(nn.Tanh))
    for command in ("fit", "test"):
        error = failure(command, *FIT, "--data.test=data.npz", "--trainer.max_epochs=2")
        assert "from another model" in error and "relu 1" in error and "tanh 1" in error
    export(network(lambda: nn.ReLU(inplace=True), dropout=0.5), rows=3)
    fulmen("fit", *FIT, "--trainer.max_epochs=2").succeed()
    fulmen_export.export(network(), (torch.randn(2, 5),), "net.pt2")
    fulmen("fit", *FIT, "--trainer.max_epochs=3").succeed()
    assert saved()["global_step"] == 3


@pytest.mark.parametrize("frozen_first", [True, False])
def test_a_backbone_trains_as_the_latest_export_says(frozen_first):
    model = network()
    before = model[0].weight
    for epochs, frozen in ((1, frozen_first), (2, not frozen_first)):
        model[0].requires_grad_(not frozen)
        export(model)
        fulmen("fit", *FIT, f"--trainer.max_epochs={epochs}").succeed()
        after = saved()["state_dict"]["0.weight"]
        assert torch.equal(after, before) == frozen
        before = after


class Wired(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.run = nn.Linear(5, 5), nn.Linear(5, 5), forward

    def forward(self, x):
        return self.run(self.a, self.b, x).sum(1)


def test_other_wiring_or_arguments_make_another_model():
    leaky = nn.functional.leaky_relu
    first, *others = (
        lambda a, b, x: b(leaky(a(x), 0.1)) * 2 + x,
        lambda a, b, x: a(leaky(b(x), 0.1)) * 2 + x,
        lambda a, b, x: b(leaky(a(x), 0.3)) * 2 + x,
        lambda a, b, x: b(leaky(a(x), 0.1)) * 100 + x,
        lambda a, b, x: b(leaky(h := a(x), 0.1)) * 2 + h,
    )
    network()
    export(Wired(first))
    fulmen("fit", *FIT, "--trainer.max_epochs=1").succeed()
    for other in others:
        export(Wired(other))
        assert "from another model" in failure("fit", *FIT, "--trainer.max_epochs=2")
