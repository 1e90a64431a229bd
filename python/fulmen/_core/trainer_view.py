"""What a Trainer shows of its run: the engine's answers during a call, and its last ones between calls."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .. import _engine
from .plugins import Plugins, is_a
from .settings import Settings
from .states import Progress, RunningStage, TrainerFn, TrainerState, TrainerStatus

if TYPE_CHECKING:
    from .call import Call


class _CallbackMetrics(dict[str, torch.Tensor]):
    """A copy that passes new entries on, so that the callbacks can monitor them."""

    def __init__(self, metrics: dict[str, float], record: Callable[[str, Any], None]) -> None:
        super().__init__({name: torch.tensor(value) for name, value in metrics.items()})
        self._record = record

    def __setitem__(self, name: str, value: Any) -> None:
        self._record(name, value)
        super().__setitem__(name, value)

    def update(self, *others: Any, **entries: Any) -> None:  # type: ignore[override]
        for name, value in dict(*others, **entries).items():
            self[name] = value

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class TrainerView:
    callbacks: list[Any]
    engine: _engine.Trainer
    log_every_n_steps: int
    num_sanity_val_steps: float
    progress: Progress
    settings: Settings
    state: TrainerState
    _call: "Call | None"
    _connected: Any = None
    _plugins: Plugins

    @property
    def running_call(self) -> "Call | None":
        """There is one from the first hook of a call to its last."""
        return self._call if self._call and self._call.engine.is_running() else None

    def require_call(self, name: str) -> "Call":
        if (call := self.running_call) is None:
            raise _engine.Error(f"{name} works only in the steps and hooks of a Trainer's call")
        return call

    # Ranks

    @property
    def ranks(self) -> _engine.Call | _engine.Trainer:
        """Under ddp_spawn, the caller is a group of one."""
        return call.engine if (call := self.running_call) else self.engine

    @property
    def global_rank(self) -> int:
        return self.ranks.rank()

    @property
    def local_rank(self) -> int:
        return self.ranks.local_rank()

    @property
    def node_rank(self) -> int:
        return self.ranks.node_rank()

    @property
    def world_size(self) -> int:
        return self.ranks.world_size()

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    @property
    def num_nodes(self) -> int:
        return int(self.settings.options.get("num_nodes", 1))

    @property
    def num_devices(self) -> int:
        """The ranks on each machine."""
        devices = self.settings.options.get("devices")
        return devices if isinstance(devices, int) else self.world_size // self.num_nodes

    @property
    def device_ids(self) -> list[int]:
        devices = self.settings.options.get("devices")
        return list(map(int, devices) if isinstance(devices, list | tuple) else range(self.num_devices))

    # Progress

    @property
    def current_epoch(self) -> int:
        return call.engine.current_epoch() if (call := self.running_call) else self.progress.current_epoch

    @property
    def global_step(self) -> int:
        """The training steps so far that have updated weights."""
        return call.engine.global_step() if (call := self.running_call) else self.progress.global_step

    @property
    def estimated_stepping_batches(self) -> int:
        """The optimizer steps of the whole fit. It is known from `configure_optimizers` on."""
        call = self.require_call("estimated_stepping_batches")
        if not call.data.training:
            raise _engine.Error(
                "estimated_stepping_batches needs the training loader; ask in configure_optimizers or later"
            )
        return call.engine.estimated_stepping_batches()

    @property
    def num_training_batches(self) -> float:
        """The batches that each rank has in an epoch, or infinity if that is unknown."""
        call = self.running_call
        if call and call.data.training and not (self.validating or self.sanity_checking):
            return math.inf if (length := call.engine.num_batches()) is None else length
        return self.progress.num_training_batches

    def _evaluation_batches(self, *stages: TrainerFn) -> list[float]:
        call = self.running_call
        lengths = call.engine.num_evaluation_batches() if call and call.fn in stages else []
        return [math.inf if length is None else length for length in lengths]

    @property
    def num_val_batches(self) -> list[float]:
        """The same for each validation loader, during a call."""
        return self._evaluation_batches(TrainerFn.FITTING, TrainerFn.VALIDATING)

    @property
    def num_sanity_val_batches(self) -> list[float]:
        return [min(length, self.num_sanity_val_steps) for length in self.num_val_batches]

    @property
    def num_test_batches(self) -> list[float]:
        return self._evaluation_batches(TrainerFn.TESTING)

    @property
    def num_predict_batches(self) -> list[float]:
        return self._evaluation_batches(TrainerFn.PREDICTING)

    @property
    def enable_validation(self) -> bool:
        """Whether this fit validates. It is known from `on_fit_start` on."""
        return bool(self._call and self._call.fn is TrainerFn.FITTING and self._call.data.evaluation)

    @property
    def is_last_batch(self) -> bool:
        """Whether this training batch ends its epoch. For a loader without a length, that cannot be known."""
        if self.num_training_batches == math.inf:
            raise _engine.Error(
                "is_last_batch needs a training loader that has a length; use on_train_epoch_end"
            )
        return self.require_call("is_last_batch").engine.batch_idx() + 1 >= self.num_training_batches

    @property
    def is_stand_in(self) -> bool:
        """Whether this batch only stands in, as the samples have run out before this rank's turn."""
        call = self.running_call
        return call is not None and call.is_in_batch and call.engine.batch_size() == 0

    @property
    def training(self) -> bool:
        return self.state.stage is RunningStage.TRAINING

    @property
    def sanity_checking(self) -> bool:
        return self.state.stage is RunningStage.SANITY_CHECKING

    @property
    def validating(self) -> bool:
        return self.state.stage is RunningStage.VALIDATING

    @property
    def testing(self) -> bool:
        return self.state.stage is RunningStage.TESTING

    @property
    def predicting(self) -> bool:
        return self.state.stage is RunningStage.PREDICTING

    @property
    def evaluating(self) -> bool:
        return self.validating or self.testing

    @property
    def interrupted(self) -> bool:
        return self.state.status is TrainerStatus.INTERRUPTED

    # Steering

    @property
    def should_stop(self) -> bool:
        """Set it, on any rank, to end the fit on all at the next optimizer step."""
        return self.progress.should_stop

    @should_stop.setter
    def should_stop(self, stops: bool) -> None:
        self.progress.should_stop = bool(stops)
        if call := self.running_call:
            call.engine.request_stop() if stops else call.engine.withdraw_stop()

    @property
    def accumulate_grad_batches(self) -> int:
        """In a hook, you may set it for the rest of that fit, alike on every rank."""
        call = self.running_call
        return (
            call.engine.accumulate_grad_batches()
            if call
            else int(self.settings.options["accumulate_grad_batches"])
        )

    @accumulate_grad_batches.setter
    def accumulate_grad_batches(self, count: int) -> None:
        self.require_call("setting accumulate_grad_batches").engine.set_accumulate_grad_batches(count)

    # Metrics and files

    def _metrics(self) -> dict[str, float]:
        call = self.running_call
        return call.engine.callback_metrics() | call.logs.unreduced if call else self.progress.metrics

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        """The latest value of everything that was logged. What you put into it counts as logged."""
        return _CallbackMetrics(self._metrics(), self._record)

    def _record(self, name: str, value: Any) -> None:
        if call := self.running_call:
            call.logs.log(name, value, False, False, None, None, "mean", False, None, False, None)
        else:
            self.progress.metrics[name] = float(value)

    def log_row(self, values: dict[str, float]) -> None:
        """Gives all loggers a row at once, at the present step. The values become `callback_metrics` too."""
        for name, value in values.items():
            self._record(name, value)
        for logger in self._plugins.all_loggers() if self.is_global_zero else ():
            logger.log_metrics(values, self.global_step)

    @property
    def is_row_due(self) -> bool:
        """Before a training step: whether the loggers will get its values."""
        every = self.log_every_n_steps
        return bool(every) and (self.global_step + 1) % every == 0

    @property
    def logged_metrics(self) -> dict[str, torch.Tensor]:
        return self.callback_metrics

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        return (
            call.engine.progress_bar_metrics()
            if (call := self.running_call)
            else self.progress.progress_bar_metrics
        )

    @property
    def log_dir(self) -> str:
        """The run's folder. Before the first call, the root."""
        return self.progress.log_dir or str(self.settings.options["default_root_dir"])

    @property
    def precision(self) -> str:
        return self.settings.precision

    # The user's objects

    @property
    def lightning_module(self) -> Any:
        return self._call.module if self._call else self._connected

    @property
    def model(self) -> Any:
        return self.lightning_module

    def _loaders(self, hook: str) -> Any:
        return self._call.data.loaders.get(hook) if self._call else None

    @property
    def train_dataloader(self) -> Any:
        return self._loaders("train_dataloader")

    @property
    def val_dataloaders(self) -> Any:
        return self._loaders("val_dataloader")

    @property
    def test_dataloaders(self) -> Any:
        return self._loaders("test_dataloader")

    @property
    def predict_dataloaders(self) -> Any:
        return self._loaders("predict_dataloader")

    @property
    def loggers(self) -> list[Any]:
        return self._plugins.loggers

    @loggers.setter
    def loggers(self, loggers: list[Any] | None) -> None:
        self._plugins.set_loggers(loggers or False)

    @property
    def logger(self) -> Any:
        return next(iter(self.loggers), None)

    @logger.setter
    def logger(self, logger: Any) -> None:
        self._plugins.set_loggers(logger or False)

    def _callbacks_of(self, kind: str) -> list[Any]:
        self.publish_plugins()
        return [callback for callback in self.callbacks if is_a(callback, kind)]

    @property
    def checkpoint_callbacks(self) -> list[Any]:
        return self._callbacks_of("ModelCheckpoint")

    @property
    def checkpoint_callback(self) -> Any:
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callbacks(self) -> list[Any]:
        return self._callbacks_of("EarlyStopping")

    @property
    def early_stopping_callback(self) -> Any:
        return next(iter(self.early_stopping_callbacks), None)

    # For the sides

    def publish_plugins(self) -> None:
        self._plugins.publish(self.progress.log_dir)

    def plugins_in_python(self) -> list[Any]:
        return self._plugins.in_python(self.callbacks)

    def enter_folder(self, log_dir: str) -> None:
        self.progress.log_dir = log_dir
        self._plugins.enter_folder(log_dir)

    def note_progress(self) -> None:
        """At the end of a run, while the engine can still be asked."""
        progress = self.progress
        progress.current_epoch, progress.global_step = self.current_epoch, self.global_step
        progress.metrics, progress.progress_bar_metrics = self._metrics(), self.progress_bar_metrics
        progress.evaluation_loaders = len(self.require_call("the end of a run").data.evaluation)
        self._plugins.close_experiments()
