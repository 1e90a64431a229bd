"""Records torchmetrics' values, and Lightning's weight averaging and mixed precision, in toolbox.safetensors.

Run it in the environment of tests/interop/environment.yml.
"""

from pathlib import Path

import lightning
import torch
import torchmetrics.functional as metrics
from lightning.pytorch.callbacks import EMAWeightAveraging, WeightAveraging
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
INPUTS = {
    k: v for k, v in load_file(HERE / "training.safetensors").items() if k.startswith(("data/", "initial/"))
}
Tensors = dict[str, torch.Tensor]


def record_metrics() -> Tensors:
    torch.manual_seed(0)
    inputs = {
        "multiclass_target": torch.randint(5, (103,)),
        "binary_target": torch.randint(2, (103,)),
        "truth": torch.randn(103, 2),
    }
    hints = torch.nn.functional.one_hot(inputs["multiclass_target"])
    inputs["multiclass_scores"] = (torch.randn(103, 5) + hints).softmax(1)
    # Rounded, so that there are ties.
    inputs["binary_scores"] = (torch.randn(103) + inputs["binary_target"]).sigmoid().round(decimals=1)
    inputs["prediction"] = inputs["truth"] + 0.5 * torch.randn(103, 2)

    values = {}
    for task, classes in (("multiclass", 5), ("binary", None)):
        given = (inputs[f"{task}_scores"], inputs[f"{task}_target"], task)
        for name in ("accuracy", "confusion_matrix", "auroc"):
            values[f"{task}/{name}"] = getattr(metrics, name)(*given, num_classes=classes)
        for average in ("macro", "micro", "weighted"):
            for name, function in (
                ("precision", metrics.precision),
                ("recall", metrics.recall),
                ("f1", metrics.f1_score),
            ):
                values[f"{task}/{name}_{average}"] = function(*given, num_classes=classes, average=average)
    given = (inputs["multiclass_scores"], inputs["multiclass_target"], "multiclass")
    values["multiclass/top_2"] = metrics.accuracy(*given, num_classes=5, top_k=2)
    values["mae"] = metrics.mean_absolute_error(inputs["prediction"], inputs["truth"])
    values["rmse"] = metrics.mean_squared_error(inputs["prediction"], inputs["truth"], squared=False)
    values["r2"] = metrics.r2_score(inputs["prediction"], inputs["truth"])
    return {f"input/{k}": v for k, v in inputs.items()} | {f"metric/{k}": v for k, v in values.items()}


class Mlp(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.fc1, self.fc2 = torch.nn.Linear(4, 8), torch.nn.Linear(8, 3)
        self.load_state_dict({name: INPUTS[f"initial/{name}"] for name in self.state_dict()})

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.fc2(self.fc1(batch[0]).tanh()), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


class EpochAveraging(WeightAveraging):
    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        return epoch_idx is not None


def record_training(name: str, callbacks: list[lightning.Callback], precision: str = "32-true") -> Tensors:
    data = torch.utils.data.TensorDataset(INPUTS["data/x"], INPUTS["data/y"])
    model = Mlp()
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=callbacks,
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
        max_epochs=4,
        precision=precision,
    )
    trainer.fit(model, torch.utils.data.DataLoader(data, 12), torch.utils.data.DataLoader(data, 24))
    weights = {f"final/{name}/{k}": v for k, v in model.state_dict().items()}
    return weights | {f"val_loss/{name}": trainer.callback_metrics["val_loss"]}


if __name__ == "__main__":
    torch.set_num_threads(1)
    save_file(
        INPUTS
        | record_metrics()
        | record_training("equal", [WeightAveraging()])
        | record_training("ema", [EMAWeightAveraging(decay=0.8)])
        | record_training(
            "ema_sparse", [EMAWeightAveraging(decay=0.5, update_every_n_steps=2, update_starting_at_step=3)]
        )
        | record_training("swa", [EpochAveraging()])
        | record_training("bf16_mixed", [], "bf16-mixed"),
        HERE / "toolbox.safetensors",
    )
