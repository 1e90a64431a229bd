"""Searches that train a little, and then leave the model as it was."""

import dataclasses
from collections.abc import MutableMapping
from typing import Any

from . import _engine
from ._core.call import Call
from ._core.states import Progress, TrainerFn
from .trainer import Trainer

__all__ = ["LRFinder", "Tuner"]


@dataclasses.dataclass
class LRFinder:
    """What `Tuner.lr_find` has measured."""

    results: dict[str, list[float]]
    """The rates under "lr", and the smoothed losses under "loss"."""

    def suggestion(self, skip_begin: int = 10, skip_end: int = 1) -> float | None:
        """The rate at which the loss falls fastest, or None if it does not fall among the steps left."""
        rates, losses = self.results["lr"], self.results["loss"]
        places = range(max(skip_begin, 1), len(losses) - max(skip_end, 1))
        slopes = ((losses[place + 1] - losses[place - 1], rates[place]) for place in places)
        return min(((slope, rate) for slope, rate in slopes if slope < 0), default=(0, None))[1]

    def plot(self, suggest: bool = False, show: bool = False, ax: Any = None) -> Any:
        """Draws the loss against the rate with Matplotlib, and returns the figure."""
        from matplotlib import pyplot

        ax = ax or pyplot.subplots()[1]
        ax.plot(self.results["lr"], self.results["loss"])
        ax.set(xscale="log", xlabel="Learning rate", ylabel="Loss")
        if suggest and (suggestion := self.suggestion()) is not None:
            ax.axvline(suggestion, color="red")
        if show:
            pyplot.show()
        return ax.figure


def _holders(name: str, *owners: Any) -> list[Any]:
    """The owners that have that attribute, and their `hparams` that have that entry."""
    in_hparams = [owner.hparams for owner in owners if name in getattr(owner, "hparams", ())]
    return [owner for owner in owners if hasattr(owner, name)] + in_hparams


def _set(holders: list[Any], name: str, value: Any) -> None:
    for holder in holders:
        holder.update({name: value}) if isinstance(holder, MutableMapping) else setattr(holder, name, value)


class Tuner:
    """It takes the Trainer's devices, precision and clipping, but none of its callbacks or loggers."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def _make_call(self, model: Any, loader: Any, datamodule: Any, method: str) -> Call:
        if method != "fit":
            raise _engine.Error(f"Tuner: method={method!r} is not supported; use 'fit'")
        return self._trainer.make_call(TrainerFn.FITTING, model, {"train_dataloader": loader}, datamodule)

    def stand_in_for(self, finder: Any, model: Any, loader: Any, datamodule: Any) -> None:
        """Does the work of the callback that Lightning's own Tuner has added, and gives it the result."""

        def arguments(names: str) -> dict[str, Any]:
            return {name: getattr(finder, f"_{name}") for name in names.split()}

        self._trainer.callbacks = [callback for callback in self._trainer.callbacks if callback is not finder]
        if hasattr(finder, "optimal_lr"):
            options = arguments("attr_name early_stop_threshold max_lr min_lr mode update_attr")
            finder.optimal_lr = self.lr_find(
                model, loader, datamodule=datamodule, num_training=finder._num_training_steps, **options
            )
        else:
            options = arguments("batch_arg_name init_val margin max_trials max_val mode steps_per_trial")
            finder.optimal_batch_size = self.scale_batch_size(model, loader, datamodule=datamodule, **options)

    def lr_find(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: None = None,
        datamodule: Any = None,
        method: str = "fit",
        min_lr: float = 1e-8,
        max_lr: float = 1,
        num_training: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = True,
        attr_name: str = "",
    ) -> LRFinder:
        """Trains at a growing rate.

        With `update_attr`, the model's `lr` or `learning_rate` becomes the suggestion.
        """
        if mode != "exponential":
            raise _engine.Error(f"lr_find: mode={mode!r} is not supported; use 'exponential'")
        names = [attr_name] if attr_name else ["lr", "learning_rate"]
        name = next((name for name in names if _holders(name, model)), "")
        if update_attr and not name:
            raise _engine.Error(
                f"lr_find: the model has no {' or '.join(names)} to set; give attr_name, or update_attr=False"
            )
        call = self._make_call(model, train_dataloaders, datamodule, method)
        with self._trainer.running(call):
            rates, losses = call.engine.lr_find(
                self._trainer.engine, call, min_lr, max_lr, num_training, early_stop_threshold
            )
            self._trainer.progress = Progress()
        finder = LRFinder({"lr": rates, "loss": losses})
        if update_attr and (suggestion := finder.suggestion()) is not None:
            _set(_holders(name, model), name, suggestion)
        return finder

    def scale_batch_size(
        self,
        model: Any,
        train_dataloaders: None = None,
        val_dataloaders: None = None,
        dataloaders: None = None,
        datamodule: Any = None,
        method: str = "fit",
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
    ) -> int:
        """Sets `batch_size`, in the model or the data module, to the largest that fits in memory, and returns
        it.
        """
        if mode not in ("power", "binsearch"):
            raise _engine.Error(f"scale_batch_size: mode is {mode!r}; it must be 'power' or 'binsearch'")
        call = self._make_call(model, train_dataloaders, datamodule, method)
        holders = _holders(batch_arg_name, model, self._trainer.datamodule)
        if call.data.given or not holders:
            raise _engine.Error(
                f"scale_batch_size needs a train_dataloader hook that reads {batch_arg_name}, an "
                "attribute of the model or of the data module"
            )
        with self._trainer.running(call):
            size = call.engine.scale_batch_size(
                self._trainer.engine,
                call,
                lambda size: _set(holders, batch_arg_name, size),
                lambda: self._trainer.progress.num_training_batches > 1,
                mode == "binsearch",
                init_val,
                min(max_val, init_val << max_trials),
                steps_per_trial,
            )
            has_met_a_limit = size < max_val and self._trainer.progress.num_training_batches > 1
            self._trainer.progress = Progress()
        size = max(int(size * (1 - margin)), 1) if mode == "binsearch" and has_met_a_limit else size
        _set(holders, batch_arg_name, size)
        return size
