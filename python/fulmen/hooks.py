"""The hooks of a LightningModule and of a LightningDataModule. docs/reference/hooks.md has their order."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import _engine
from ._core.batches import move_data_to_device


class DataHooks:
    prepare_data_per_node = True
    """Whether `prepare_data` runs once on each machine, or once in all."""

    def prepare_data(self) -> None:
        """Runs on one rank while the others wait: the place for downloads."""

    def setup(self, stage: str) -> None:
        """Runs on every rank at the start of each call. `stage` is "fit", "validate", "test" or "predict"."""

    def teardown(self, stage: str) -> None:
        """At the end of each call."""

    def train_dataloader(self) -> Any:
        """A loader, or a list or a dictionary of them, whose batches then come in that form."""
        raise _engine.Error(f"{type(self).__name__} has no train_dataloader; override it")

    def val_dataloader(self) -> Any:
        """A loader, or a list of them, which are gone through one after another."""
        raise _engine.Error(f"{type(self).__name__} has no val_dataloader; override it")

    def test_dataloader(self) -> Any:
        raise _engine.Error(f"{type(self).__name__} has no test_dataloader; override it")

    def predict_dataloader(self) -> Any:
        raise _engine.Error(f"{type(self).__name__} has no predict_dataloader; override it")

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Returns the batch, changed as you like while it is still on the CPU."""
        return batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Override it for a batch whose tensors lie in objects of your own."""
        return move_data_to_device(batch, device)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Returns the batch, changed as you like on the device."""
        return batch


class ModelHooks(torch.nn.Module):
    def configure_model(self) -> None:
        """Runs after `setup` in each call, and in `load_from_checkpoint`: a place to build layers."""

    def on_validation_model_zero_grad(self) -> None:
        """Before each validation of a fit."""
        self.zero_grad()

    def on_validation_model_eval(self) -> None:
        """Sets the modes for validation."""
        self.eval()

    def on_validation_model_train(self) -> None:
        """Follows validation, when each layer is back in the mode that it had."""
        self.train()

    def on_test_model_eval(self) -> None:
        """Sets the modes for the test."""
        self.eval()

    def on_test_model_train(self) -> None:
        """Follows the test, when each layer is back in the mode that it had."""
        self.train()

    def on_predict_model_eval(self) -> None:
        """Sets the modes for prediction."""
        self.eval()

    def on_fit_start(self) -> None:
        """After `configure_optimizers`."""

    def on_fit_end(self) -> None:
        """When the fit is over."""

    def on_train_start(self) -> None:
        """Before training."""

    def on_train_epoch_start(self) -> None:
        """Before each epoch, but not for one that a resume enters in the middle."""

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Before `training_step`."""

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """After each batch, with what `training_step` has returned."""

    def on_train_epoch_end(self) -> None:
        """`trainer.callback_metrics` has the epoch's values."""

    def on_train_end(self) -> None:
        """After training."""

    def on_validation_start(self) -> None:
        """Before validation."""

    def on_validation_epoch_start(self) -> None:
        """Once for all loaders."""

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Before `validation_step`."""

    def on_validation_batch_end(
        self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """After each batch, with what `validation_step` has returned."""

    def on_validation_epoch_end(self) -> None:
        """`trainer.callback_metrics` has the epoch's values."""

    def on_validation_end(self) -> None:
        """After validation."""

    def on_test_start(self) -> None:
        """Before the test."""

    def on_test_epoch_start(self) -> None:
        """Once for all loaders."""

    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Before `test_step`."""

    def on_test_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """After each batch, with what `test_step` has returned."""

    def on_test_epoch_end(self) -> None:
        """`trainer.callback_metrics` has the epoch's values."""

    def on_test_end(self) -> None:
        """After the test."""

    def on_predict_start(self) -> None:
        """Before prediction."""

    def on_predict_epoch_start(self) -> None:
        """Once for all loaders."""

    def on_predict_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Before `predict_step`."""

    def on_predict_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """After each batch, with what `predict_step` has returned."""

    def on_predict_epoch_end(self) -> None:
        """After the last batch."""

    def on_predict_end(self) -> None:
        """After prediction."""

    def on_before_zero_grad(self, optimizer: Optimizer) -> None:
        """After `training_step`, at the first batch of an accumulation group."""

    def on_before_backward(self, loss: Tensor) -> None:
        """Before each backward pass."""

    def on_after_backward(self) -> None:
        """After it. At the end of an accumulation group, the gradients are those of all ranks."""

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Before the gradients are clipped."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """May change what is saved. Its tensors are the live ones: replace them, and do not write to them."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """May read and change a checkpoint that is being loaded."""
