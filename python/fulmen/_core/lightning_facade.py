"""The private parts of Lightning's Trainer that Lightning's own LightningModule and callbacks reach for."""

import contextlib
import math
import os
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from .batches import move_data_to_device
from .from_lightning import as_built_in
from .hyperparameters import read_checkpoint
from .overrides import data_hook, lightning_classes
from .strategy import Strategy

if TYPE_CHECKING:
    from ..trainer import Trainer


class _Results:
    """Lightning's `log` has checked the value and filled in the defaults."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer

    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        for unused in ("metric_attribute", "rank_zero_only", "sync_dist", "sync_dist_fn"):
            del options[unused]  # Values are always reduced by name, over whichever ranks have logged them.
        self._trainer.require_call("log").logs.log(name, value, **options)


class _Loop:
    """Shows a few values of one of Lightning's loops, and refuses all else."""

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"Trainer: fit_loop has no {name}, as the loop runs in C++; use the Trainer's own attributes"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(
            f"Trainer: {name} of fit_loop cannot be changed; make a new Trainer, and go on from a ckpt_path"
        )


class _Profiler:
    @contextlib.contextmanager
    def profile(self, action_name: str) -> Iterator[str]:
        """Names a region for PyTorch's profiler, and so for ChromeTrace."""
        with torch.profiler.record_function(action_name):
            yield action_name


class StrategyFacade(Strategy):
    """Beside the collectives, the parts of Lightning's Strategy that programs use."""

    @property
    def checkpoint_io(self) -> Any:
        return self._trainer.checkpoint_reader

    @property
    def lightning_module(self) -> Any:
        return self._trainer.lightning_module

    model = lightning_module

    @property
    def optimizers(self) -> list[Any]:
        return self._trainer.optimizers

    def connect(self, model: Any) -> None:
        self._trainer.connect(model)

    def batch_to_device(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        move = data_hook(self._trainer.datamodule, self.lightning_module, "transfer_batch_to_device")
        device = device or self.root_device
        return move(batch, device, dataloader_idx) if move else move_data_to_device(batch, device)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        if reader := self._trainer.checkpoint_reader:
            return reader.load_checkpoint(checkpoint_path, weights_only=weights_only)
        return read_checkpoint(checkpoint_path, weights_only, mmap=True)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            with contextlib.suppress(FileNotFoundError):
                os.remove(filepath)


def _epoch_loop(trainer: "Trainer") -> _Loop:
    call, every = trainer.running_call, trainer.check_val_every_n_epoch
    batch_idx = call.engine.batch_idx() if call else 0
    is_due = trainer.enable_validation and (every is None or (trainer.current_epoch + 1) % every == 0)
    has_loaders = call is not None and call.data.has_loaders("val_dataloader")
    return _Loop(
        _batches_that_stepped=trainer.global_step,
        _should_check_val_epoch=lambda: is_due,
        batch_idx=batch_idx,
        batch_progress=_Loop(is_last_batch=batch_idx + 1 >= trainer.num_training_batches),
        global_step=trainer.global_step,
        val_loop=_Loop(
            _data_source=_Loop(is_defined=lambda: has_loaders),
            _has_run=call is not None and call.model.has_validated,
        ),
    )


class LightningFacade:
    _accelerator_connector = types.SimpleNamespace(is_distributed=False)
    profiler = _Profiler()
    received_sigterm = False
    """The engine saves and stops by itself, so a hook never has to."""

    @property
    def progress_bar_callback(self: Any) -> Any:
        """A bar of Lightning's that runs as it is."""
        bars = (callback for callback in self.callbacks if "ProgressBar" in lightning_classes(callback))
        return next((bar for bar in bars if as_built_in(bar) is None), None)

    @property
    def _logger_connector(self: Any) -> Any:
        return types.SimpleNamespace(
            should_reset_tensors=lambda fx: False, should_update_logs=self.is_row_due
        )

    @property
    def _results(self: Any) -> _Results:
        return _Results(self)

    @property
    def precision_plugin(self: Any) -> Any:
        return types.SimpleNamespace(clip_gradients=self.strategy.clip_gradients, precision=self.precision)

    @property
    def predict_loop(self: Any) -> Any:
        return self.require_call("predict_loop").model.predictions

    @property
    def val_check_batch(self: Any) -> float:
        """The training batches from one validation to the next."""
        interval, batches = self.val_check_interval, self.num_training_batches
        if isinstance(interval, int):
            return interval
        return (
            max(int(batches * interval), 1)
            if isinstance(interval, float) and batches < math.inf
            else math.inf
        )

    @property
    def fit_loop(self: Any) -> Any:
        return _Loop(epoch_loop=_epoch_loop(self), max_epochs=self.max_epochs, max_steps=self.max_steps)
