"""What a seed draws for test_against_pytorch.py: a small model, and a way to train it."""

import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

# Between blocks, a sample is 4 channels of 4 by 4.


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4, 4, 3, dtype=torch.cfloat) / 4)

    def forward(self, h):
        modes = torch.fft.rfft2(h if h.dtype == torch.double else h.float())
        return h + torch.fft.irfft2(torch.einsum("bixy,ioxy->boxy", modes, self.weight), (4, 4)).to(h.dtype)


class Twice(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first = self.second = layer

    def forward(self, h):
        return self.second(self.first(h).tanh())


class TransposedTie(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 3), nn.Linear(3, 4)
        self.decoder.weight = nn.Parameter(self.encoder.weight.detach().t())

    def forward(self, h):
        return h + self.decoder(self.encoder(h).tanh())


class MaskedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(16, 16)
        self.register_buffer("hidden", torch.ones(4, 4).triu(1).bool(), persistent=False)

    def forward(self, h):
        rows = h.flatten(2)
        scores = self.query(rows) @ rows.mT / 8
        weights = scores.masked_fill(self.hidden, torch.finfo(scores.dtype).min).softmax(-1)
        return h + (weights @ rows).view(h.shape)


class WritesThroughAView(nn.Conv2d):
    def forward(self, h):
        h = super().forward(h)
        h.view(h.shape[0], -1)[:, :10] = 0
        h.flatten(2)[:, 2] *= 2
        return h


class Scatters(nn.Conv2d):
    def forward(self, h):
        h = super().forward(h)
        return torch.zeros(h.shape, dtype=h.dtype).index_add(1, torch.tensor([0, 0, 2, 3]), h)


class RampsUp(nn.Module):
    """It keeps a count that Python does not save, and is another function in evaluation."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()), persistent=False)

    def forward(self, h):
        if not self.training:
            return 0.5 * h + self.steps / 8
        self.steps += 1
        return h * (1 + self.steps / 8)


class StraightThrough(nn.Module):
    def forward(self, h):
        return h + (h.sin() - h).detach()


BLOCKS = {
    "batch norm": lambda: nn.BatchNorm2d(4),
    "bare batch norm": lambda: nn.BatchNorm2d(4, affine=False, momentum=0.3),
    "batch norm twice": lambda: Twice(nn.BatchNorm2d(4)),
    "convolution": lambda: nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.GELU()),
    "fourier": Fourier,
    "group norm": lambda: nn.GroupNorm(2, 4),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "layer norm": lambda: nn.LayerNorm([4, 4]),
    "mask": MaskedAttention,
    "ramp": RampsUp,
    "scatter": lambda: Scatters(4, 4, 1),
    "straight through": StraightThrough,
    "tie": lambda: Twice(nn.Conv2d(4, 4, 1)),
    "transposed tie": TransposedTie,
    "write": lambda: WritesThroughAView(4, 4, 1),
}


class Net(nn.Module):
    """It gives three classes' scores at each of 4 by 4 places. With labels, it gives its own loss."""

    def __init__(self, blocks):
        super().__init__()
        self.stem, self.head = nn.Conv2d(2, 4, 1), nn.Conv2d(4, 3, 1)
        self.blocks = nn.Sequential(*(BLOCKS[name]() for name in blocks))

    def forward(self, x, y=None):
        scores = self.head(self.blocks(self.stem(x)))
        if y is None:
            return scores
        return {"size": scores.square().mean(), "loss": functional.cross_entropy(scores, y)}


@dataclass(frozen=True)
class Architecture:
    seed: int
    blocks: tuple[str, ...]
    loss: str

    def build(self):
        torch.manual_seed(self.seed)
        return Net(self.blocks)

    def data(self, samples, seed):
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(samples, 2, 4, 4, generator=generator) + torch.randn(
            samples, 1, 1, 1, generator=generator
        )
        if self.loss == "mse":
            return x, torch.randn(samples, 3, 4, 4, generator=generator)
        y = torch.randint(3, (samples, 4, 4), generator=generator)
        shares = torch.rand(samples, 1, 1, generator=generator)
        return x, y.masked_fill(torch.rand(y.shape, generator=generator) < 1.2 * shares, -100)


def draw_architecture(seed):
    dice = random.Random(f"architecture {seed}")
    blocks = dice.sample(sorted(BLOCKS), dice.randint(2, 4)) + ["fourier"] * (dice.random() < 0.3)
    return Architecture(seed, tuple(blocks), dice.choice(["mse", "cross_entropy", "output"]))


# With so large an eps, the rounding of a gradient that should be 0 does not become a whole step.
OPTIMIZERS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
    "Adam": {"lr": 0.02, "eps": 1e-2, "amsgrad": True},
    "AdamW": {"lr": 0.02, "eps": 1e-2, "weight_decay": 0.1},
    "RMSprop": {"lr": 0.005, "eps": 1e-2, "centered": True, "momentum": 0.5},
    "Adagrad": {"lr": 0.05, "eps": 1e-2, "initial_accumulator_value": 0.01, "lr_decay": 0.1},
    "LBFGS": {"lr": 0.3, "max_iter": 2, "max_eval": 9, "history_size": 3},
}
SCHEDULERS = {
    "none": {},
    "CosineAnnealingLR": {"T_max": 9},
    "ExponentialLR": {"gamma": 0.8},
    "LinearLR": {"start_factor": 0.5, "total_iters": 3},
    "StepLR": {"gamma": 0.5, "step_size": 2},
}


@dataclass
class Training:
    accumulate: int
    batch_size: int
    channels_last: bool
    clip: float | None
    compile: bool
    interval: str
    optimizer: str
    precision: str
    ranks: int
    recompute: bool
    samples: int
    scheduler: str
    shard: bool
    warmup_steps: int


def draw_training(seed, architecture):
    dice = random.Random(f"training {seed}")
    ranks, batch_size, accumulate = dice.randint(1, 3), dice.randint(1, 3), dice.choice([1, 1, 2, 3])
    drawn = Training(
        accumulate=accumulate,
        batch_size=batch_size,
        channels_last=dice.random() < 0.5,
        clip=dice.choice([None, None, 0.5]),
        compile=dice.random() < 0.3,
        interval=dice.choice(["epoch", "step"]),
        optimizer=dice.choice(sorted(OPTIMIZERS)),
        precision=dice.choice(["fp32", "fp32", "fp32", "fp64", "fp64", "bf16_mixed", "bf16_true"]),
        ranks=ranks,
        recompute=dice.random() < 0.2,
        samples=ranks * batch_size * accumulate + dice.randint(1, ranks * batch_size * accumulate),
        scheduler=dice.choice(sorted(SCHEDULERS)),
        shard=dice.random() < 0.4,
        warmup_steps=dice.choice([0, 0, 1, 3]),
    )
    if drawn.optimizer == "LBFGS":  # It runs each batch again, and magnifies rounding.
        drawn.accumulate, drawn.clip, drawn.precision, drawn.shard = 1, None, "fp64", False
        drawn.samples = min(drawn.samples, 2 * ranks * batch_size - 1)
    drawn.shard &= "transposed tie" not in architecture.blocks
    drawn.warmup_steps *= drawn.scheduler != "none"
    return drawn
