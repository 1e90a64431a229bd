"""real_loops.py LOOP MODEL STEPS: the counterparts of real_loops.cpp.

LOOP is pytorch, torch_compile or lightning.
"""

import itertools
import os
import sys
from collections.abc import Callable

import real_models  # First, as it prepares the import of torchvision, which Lightning makes.

# isort: split
import lightning as L
import torch
from turns import Timer


class Subject(L.LightningModule):
    def __init__(self, net: torch.nn.Module, timer: Timer) -> None:
        super().__init__()
        self.net, self.timer, self.loss = net, timer, torch.zeros(())

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        self.timer.begin_step(self.loss.item)
        loss = self.net(*batch)
        self.log("train_loss", loss, batch_size=1, prog_bar=True)
        self.loss = loss.detach()
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4)


def tuned_loop(net: torch.nn.Module, batch: list[torch.Tensor], compiles: bool, timer: Timer) -> None:
    """With channels last and the fused AdamW."""
    net.to(memory_format=torch.channels_last)
    batch = [x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in batch]
    optimizer = torch.optim.AdamW(net.parameters(), 1e-4, fused=True)
    loss_of: Callable[..., torch.Tensor] = torch.compile(net, dynamic=False) if compiles else net
    loss = torch.zeros(())
    while True:
        timer.begin_step(loss.item)
        optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()


def main(loop: str, name: str, steps: str) -> None:
    net, batch = real_models.make(name)
    timer = Timer(int(steps))
    torch.manual_seed(0)
    if loop == "lightning":
        trainer = L.Trainer(accelerator="cpu", default_root_dir=str(os.getpid()), max_steps=1_000_000)
        trainer.fit(Subject(net, timer), itertools.repeat(batch))
    else:
        tuned_loop(net, batch, loop == "torch_compile", timer)


if __name__ == "__main__":
    main(*sys.argv[1:])
