"""A Lightning program with tied weights, batch norm and a weighted loss. It takes its options as JSON."""

import json
import sys

import fulmen as L
import torch
from torch.utils.data import DataLoader, TensorDataset


class Tied(L.LightningModule):
    def __init__(self, dropout):
        super().__init__()
        self.table, self.norm = torch.nn.Embedding(10, 8), torch.nn.BatchNorm1d(8)
        self.drop, self.head = torch.nn.Dropout(dropout), torch.nn.Linear(8, 10, bias=False)
        self.head.weight = self.table.weight

    def loss(self, x, y):
        return torch.nn.functional.cross_entropy(self.head(self.drop(self.norm(self.table(x)))), y)

    def training_step(self, batch):
        loss = self.loss(*batch)
        self.trainer.set_loss_weight(int((batch[1] != -100).sum()))
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(*batch))

    def on_train_start(self):
        print(f"DEVICE {self.device} {torch.get_float32_matmul_precision()}\n", end="", flush=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def samples():
    x = torch.arange(64) * 7 % 10
    return x, torch.where(torch.arange(64) % 5 == 0, -100, x * 3 % 10)


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    (torch.manual_seed if options.pop("seeds_with_torch", False) else L.seed_everything)(0)
    model = Tied(options.pop("dropout", 0))
    loader = DataLoader(TensorDataset(*samples()), options.pop("batch_size", 8))
    quiet = {"enable_model_summary": False, "enable_progress_bar": False, "max_epochs": 1}
    trainer = L.Trainer(callbacks=[L.callbacks.DeviceStatsMonitor()], log_every_n_steps=1, **quiet | options)
    trainer.fit(model, loader, loader, ckpt_path="last")
    assert model.head.weight is model.table.weight and model.device.type == "cpu"
    if trainer.is_global_zero:
        torch.save(model.state_dict(), "weights.pt")
