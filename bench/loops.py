"""loops.py LOOP MODEL:STEPS...: the counterparts of loops.cpp, on the weights and data that it wrote."""

import resource
import sys
import time
from collections.abc import Iterable, Iterator

import lightning
import torch
from torch import nn

BATCH_SIZE = 64
WARM_UP = 10
Batch = list[torch.Tensor]


def make_layers(name: str) -> nn.Sequential:
    if name == "tiny":
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))
    if name == "mlp":
        return nn.Sequential(
            nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
        )
    blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((1, 16), (16, 32))]
    return nn.Sequential(
        *blocks[0], *blocks[1], nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
    )


class Subject(lightning.LightningModule):
    def __init__(self, name: str, tuned: bool) -> None:
        super().__init__()
        self.layers = make_layers(name)
        self.load_state_dict(torch.load(f"{name}.pt"))
        self.tuned, self.steps, self.start = tuned, 0, 0.0

    def loss(self, batch: Batch) -> torch.Tensor:
        if self.steps == WARM_UP:
            self.start = time.perf_counter()
        self.steps += 1
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def training_step(self, batch: Batch) -> torch.Tensor:
        loss = self.loss(batch)
        if not self.tuned:
            self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), fused=self.tuned or None)


def gathered(data: Batch, layout: torch.memory_format) -> Iterator[Batch]:
    for rows in torch.arange(len(data[0])).split(BATCH_SIZE):
        yield [data[0].index_select(0, rows).to(memory_format=layout), data[1].index_select(0, rows)]


def train(loop: str, name: str, steps: int, whole: Batch) -> None:
    ranks = 2 if loop == "lightning_2" else 1
    data = [tensor[: steps * BATCH_SIZE * ranks] for tensor in whole]
    loader: Iterable[Batch] = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), BATCH_SIZE)
    model = Subject(name, tuned=loop == "lightning_tuned")
    if loop == "pytorch":
        optimizer = model.configure_optimizers()
        for batch in loader:
            optimizer.zero_grad()
            model.loss(batch).backward()
            optimizer.step()
    else:
        if model.tuned:
            layout = torch.channels_last if name == "cnn" else torch.preserve_format
            loader = gathered(data, layout)
            model.to(memory_format=layout)
        lightning.Trainer(accelerator="cpu", barebones=model.tuned, devices=ranks, max_epochs=1).fit(
            model, loader
        )
    rate = (steps - WARM_UP) / (time.perf_counter() - model.start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if model.global_rank == 0:
        with torch.no_grad():
            print(
                f"\nRESULT {rate} {model.loss([tensor[-1000:] for tensor in whole]).item()} {peak}",
                flush=True,
            )


if __name__ == "__main__":
    images_and_labels = torch.load("data.pt")
    for task in sys.argv[2:]:
        model_name, count = task.split(":")
        train(sys.argv[1], model_name, int(count), images_and_labels)
