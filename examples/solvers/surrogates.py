"""Writes the untrained surrogates of heat.f90 and pendulum.c to the current folder."""

import fulmen_export
import torch
from torch import nn


def export(name: str, inputs: int, outputs: int) -> None:
    net = nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, outputs))
    fulmen_export.export(net, (torch.ones(2, inputs),), name)


torch.manual_seed(0)
export("heat.pt2", 9, 1)
export("pendulum.pt2", 2, 2)
