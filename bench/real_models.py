"""Six models as people train them, each with a batch. A model takes its batch's tensors, and gives the loss.

real_models.py MODEL... exports them to the current folder, and counts their operations.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
import vision  # noqa: F401
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

Subject = tuple[nn.Module, list[Tensor]]


class Classifier(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.net(images), labels)


def classifier(name: str, batch_size: int, side: int) -> Subject:
    from torchvision import models

    batch = [torch.randn(batch_size, 3, side, side), torch.randint(100, (batch_size,))]
    return Classifier(getattr(models, name)(num_classes=100)), batch


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)),
            *(nn.GroupNorm(8, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1)),
        )
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x) + self.skip(x)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128)) -> None:
        super().__init__()
        self.first = nn.Conv2d(3, widths[0], 3, padding=1)
        self.down = nn.ModuleList(map(ResidualBlock, (widths[0], *widths), widths))
        self.up = nn.ModuleList(ResidualBlock(a + b, a) for a, b in zip(widths, widths[1:], strict=False))
        self.last = nn.Sequential(
            nn.GroupNorm(8, widths[0]), nn.SiLU(), nn.Conv2d(widths[0], 3, 3, padding=1)
        )

    def forward(self, noisy: Tensor, noise: Tensor) -> Tensor:
        x, skipped = self.first(noisy), list[Tensor]()
        for block in self.down:
            x = block(functional.max_pool2d(x, 2) if skipped else x)
            skipped.append(x)
        for block, skip in zip(reversed(self.up), reversed(skipped[:-1]), strict=True):
            x = block(torch.cat([functional.interpolate(x, scale_factor=2.0), skip], 1))
        return functional.mse_loss(self.last(x), noise)


def mlp(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.LayerNorm(width))


class MeshNet(nn.Module):
    """It encodes nodes and edges, passes messages along the edges, and decodes the nodes."""

    def __init__(self, width: int = 64, rounds: int = 4) -> None:
        super().__init__()
        self.of_nodes, self.of_edges, self.last = mlp(6, width), mlp(3, width), nn.Linear(width, 2)
        self.messages = nn.ModuleList(mlp(3 * width, width) for _ in range(rounds))
        self.updates = nn.ModuleList(mlp(2 * width, width) for _ in range(rounds))

    def forward(self, nodes: Tensor, edges: Tensor, ends: Tensor, target: Tensor) -> Tensor:
        nodes, edges, (senders, receivers) = self.of_nodes(nodes), self.of_edges(edges), ends
        for message, update in zip(self.messages, self.updates, strict=True):
            edges = edges + message(torch.cat([edges, nodes[senders], nodes.index_select(0, receivers)], 1))
            received = torch.zeros_like(nodes).index_add(0, receivers, edges)
            nodes = nodes + update(torch.cat([nodes, received], 1))
        return functional.mse_loss(self.last(nodes), target)


def mesh(side: int = 45) -> Subject:
    """A grid of triangles, whose edges go both ways."""
    grid = torch.arange(side * side).view(side, side)
    pairs = [(grid[1:], grid[:-1]), (grid[:, 1:], grid[:, :-1]), (grid[1:, 1:], grid[:-1, :-1])]
    ends = torch.cat([torch.stack([a.flatten(), b.flatten()]) for a, b in pairs], 1)
    ends = torch.cat([ends, ends.flip(0)], 1)
    return MeshNet(), [torch.randn(side**2, 6), torch.randn(ends.size(1), 3), ends, torch.randn(side**2, 2)]


class LanguageModel(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        return self.net(input_ids=ids, labels=labels).loss


def language_model(family: str, task: str, **sizes: Any) -> Subject:
    import transformers

    config = getattr(transformers, f"{family}Config")(
        hidden_size=256, num_attention_heads=4, num_hidden_layers=4, use_cache=False, vocab_size=8000, **sizes
    )
    ids = torch.randint(config.vocab_size, (4, 128))
    return LanguageModel(getattr(transformers, f"{family}For{task}")(config)), [ids, ids.clone()]


MODELS: dict[str, Callable[[], Subject]] = {
    "resnet": lambda: classifier("resnet18", 8, 64),
    "mobilenet": lambda: classifier("mobilenet_v2", 8, 96),
    "unet": lambda: (UNet(), [torch.randn(4, 3, 48, 48), torch.randn(4, 3, 48, 48)]),
    "mesh": mesh,
    "bert": lambda: language_model("Bert", "MaskedLM", intermediate_size=1024),
    "llama": lambda: language_model("Llama", "CausalLM", intermediate_size=688),
}


def make(name: str) -> Subject:
    torch.manual_seed(0)
    model, batch = MODELS[name]()
    return model.train(), batch


def convolution_backward_flops(
    gradient: Any, images: Any, weight: Any, *rest: Any, out_shape: Any = None
) -> int:
    """PyTorch's own count for the weight's gradient ignores the groups."""
    return 2 * gradient.numel() * weight[1:].numel() * sum(rest[-1][:2])


def prepare(name: str) -> None:
    model, batch = make(name)
    torch.export.save(torch.export.export(model, tuple(batch)), f"{name}.pt2")
    torch.save(batch, f"{name}.pt")
    numpy.savez(f"{name}.npz", *batch, **model.state_dict())
    formulas = {torch.ops.aten.convolution_backward: convolution_backward_flops}
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        model(*batch).backward()
    Path(f"{name}.flops").write_text(str(counter.get_total_flops()))


if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        prepare(wanted)
