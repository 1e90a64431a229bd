"""export.py block | kinds: exports that model, and saves what PyTorch computes with it."""

import sys
from pathlib import Path

import numpy
import torch
from torch import nn

HERE = Path(__file__).parent


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(4, 8), nn.BatchNorm1d(2), nn.Dropout(0.25)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.drop(self.norm(self.linear(x).tanh().view(-1, 2, 4)).flatten(1))


class Kinds(nn.Module):
    """It has one of each kind of tensor, of region and of output."""

    def __init__(self) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.table.weight
        self.head.bias.requires_grad_(False)
        self.register_buffer("scale", torch.tensor([1.0, 2, 3, 4]), persistent=False)

    def forward(self, x: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None, int]:
        y = (
            self.table(ids).view(x.shape[0], -1, 2, 4).sum((1, 2)) * self.scale
            + x
            + torch.ones(4, dtype=x.dtype)
        )
        with torch.no_grad():
            size = y.norm(dim=1, keepdim=True)
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (y / size,))
        scores = self.head(y).masked_fill(torch.arange(5) == 0, torch.finfo(x.dtype).min)
        return scores.softmax(1), size, None, ids.shape[1] // 2


def main(name: str) -> None:
    torch.manual_seed(0)
    batch, pairs = torch.export.Dim("batch"), torch.export.Dim("pairs", max=8)
    model = Block() if name == "block" else Kinds()
    count = 1 if name == "block" else 2
    example = (torch.randn(3, 4), torch.randint(5, (3, 4)))[:count]
    program = torch.export.export(
        model, example, dynamic_shapes=({0: batch}, {0: batch, 1: 2 * pairs})[:count]
    )
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # It has this file's path.
    torch.export.save(program, HERE / f"{name}.pt2")

    inputs = (torch.randn(7, 4), torch.randint(5, (7, 6)))[:count]
    arrays = dict(zip(("x", "ids"), inputs, strict=False))
    for mode in ("train", "eval"):
        torch.manual_seed(1)
        result = model.train(mode == "train")(*inputs)
        arrays[mode] = result if name == "block" else result[0]
    arrays["gradient"] = torch.autograd.grad(arrays["train"].sin().sum(), next(model.parameters()))[0]
    numpy.savez_compressed(HERE / f"{name}.npz", **{key: value.detach() for key, value in arrays.items()})


if __name__ == "__main__":
    main(sys.argv[1])
