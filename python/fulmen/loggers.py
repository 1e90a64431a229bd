"""The engine's loggers, and the base class of your own."""

import abc
import argparse
import importlib.util
import os
from collections.abc import Callable, Mapping
from typing import Any

from . import _engine
from ._core.plain import readable
from ._core.settings import given_options
from .utilities import rank_zero_only

__all__ = ["CSVLogger", "Logger", "MLFlowLogger", "SVGLogger", "TensorBoardLogger"]


class Logger(abc.ABC):
    """The Trainer calls it on rank 0."""

    @property
    def name(self) -> str | None:
        return None

    @property
    def version(self) -> int | str | None:
        return None

    @property
    def save_dir(self) -> str | None:
        return None

    @abc.abstractmethod
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """One row, which includes "epoch". `step` counts optimizer steps from 0."""

    @abc.abstractmethod
    def log_hyperparams(self, params: Mapping[str, Any] | argparse.Namespace) -> None:
        """At the start of a fit."""

    def log_graph(self, model: Any, input_array: Any = None) -> None:  # noqa: B027
        """At the start of a fit."""

    def save(self) -> None:  # noqa: B027
        """After each row, and before each checkpoint."""

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:  # noqa: B027
        """At the end of a call, when that callback's files are on the disk."""

    def finalize(self, status: str) -> None:
        """At the end of a call, with "success" or "failed"."""
        self.save()


class _Nothing:
    """Stands for an experiment on the ranks that write none."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


class BuiltInLogger(Logger):
    """One that runs in the engine.

    Your code may call it too: during a call, before the first, or after one.
    """

    kind: str

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = given_options(options)
        self.built_in = _engine.BuiltIn(self.kind, self._options)
        self._log_dir: str | None = None
        self._is_in_call = False
        self._latest_step = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"built_in": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, built_in=_engine.BuiltIn(self.kind, state["_options"]))

    def enter_folder(self, log_dir: str) -> None:
        self._log_dir, self._is_in_call = log_dir, True

    def end_call(self, has_forked: bool) -> None:
        self._is_in_call = False
        if has_forked:  # Rank 0 has written them.
            self.built_in.drop_waiting_rows()

    def _write_between_calls(self) -> None:
        if self._log_dir is not None and not self._is_in_call:
            self.built_in.append_to(self._log_dir)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._latest_step = self._latest_step + 1 if step is None else step
        self.built_in.log_metrics({name: float(value) for name, value in metrics.items()}, self._latest_step)
        self._write_between_calls()

    @rank_zero_only
    def log_hyperparams(
        self, params: Mapping[str, Any] | argparse.Namespace, metrics: Mapping[str, Any] | None = None
    ) -> None:
        self.built_in.log_hyperparams(readable(params))
        self._write_between_calls()
        if metrics:
            self.log_metrics(metrics, 0)


class FileLogger(BuiltInLogger):
    """It writes in the run's folder, which it sets to "save_dir/name/version" if it has a `save_dir`."""

    def __init__(
        self,
        save_dir: str | os.PathLike[str] | None = None,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
    ) -> None:
        if prefix:
            raise _engine.Error(f"{self.kind}: prefix={prefix!r} is not supported; put it in the names")
        if save_dir is None and version is not None:
            raise _engine.Error(f"{self.kind}: version={version!r} needs a save_dir")
        super().__init__({})
        self._save_dir = None if save_dir is None else os.fspath(save_dir)
        self._name, self._version = name, version

    @property
    def save_dir(self) -> str | None:
        return self._save_dir

    @property
    def root_dir(self) -> str:
        """The folder of all versions."""
        if self.save_dir is None:
            return os.path.dirname(self.log_dir)
        return os.path.join(self.save_dir, self._name or "")

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def version(self) -> int | str | None:
        """The engine chooses one when a call starts, unless you have."""
        return self._version

    @property
    def log_dir(self) -> str:
        if self._log_dir is not None:
            return self._log_dir
        if self.save_dir is None or self._version is None:
            raise _engine.Error(
                f"{self.kind}: the run's folder is chosen when a call starts; "
                "ask in a hook, or give a version"
            )
        name = f"version_{self._version}" if isinstance(self._version, int) else self._version
        return os.path.join(self.root_dir, name)


class _CSVExperiment:
    """What Lightning's CSVLogger has as its `experiment`."""

    def __init__(self, logger: "CSVLogger") -> None:
        self._logger = logger
        self.log_metrics, self.log_hparams = logger.log_metrics, logger.log_hyperparams
        self.save = logger.save
        self.metrics: list[Any] = []  # No row waits to be written.

    @property
    def log_dir(self) -> str:
        return self._logger.log_dir

    @property
    def metrics_file_path(self) -> str:
        return os.path.join(self.log_dir, "metrics.csv")


class CSVLogger(FileLogger):
    """Writes "metrics.csv" and "hparams.yaml".

    Each row is written at once, whatever `flush_logs_every_n_steps` says.
    """

    kind = "CSVLogger"

    def __init__(self, *args: Any, flush_logs_every_n_steps: int = 100, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    @property
    def experiment(self) -> Any:
        return _CSVExperiment(self)


class SVGLogger(FileLogger):
    """Keeps the curves in "metrics.svg" up to date."""

    kind = "SVGLogger"


class TensorBoardLogger(FileLogger):
    """Writes an event file. It needs the package tensorboard only for `experiment`."""

    kind = "TensorBoardLogger"
    _experiment: Any = None

    def __init__(
        self,
        save_dir: str | os.PathLike[str] | None = None,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        log_graph: bool = False,
        default_hp_metric: bool = True,
        prefix: str = "",
        sub_dir: None = None,
    ) -> None:
        if log_graph or sub_dir:
            raise _engine.Error(
                "TensorBoardLogger: log_graph and sub_dir are not supported; use experiment.add_graph"
            )
        super().__init__(save_dir, name, version, prefix)

    @property
    def experiment(self) -> Any:
        """A SummaryWriter in the run's folder, for images and the like.

        On other ranks than 0 it does nothing.
        """
        if rank_zero_only.rank != 0:
            return _Nothing()
        if self._experiment is None:
            from torch.utils.tensorboard import SummaryWriter

            self._experiment = SummaryWriter(self.log_dir)  # type: ignore[no-untyped-call]
        return self._experiment

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_experiment": None}

    def close_experiment(self) -> None:
        if self._experiment is not None:
            self._experiment.close()
            self._experiment = None


class MLFlowLogger(BuiltInLogger):
    """Sends metrics and hyperparameters to an MLflow server. docs/loggers.md has its options."""

    kind = "MLFlowLogger"

    def __init__(
        self,
        experiment_name: str = "lightning_logs",
        run_name: str | None = None,
        tracking_uri: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            {
                "experiment_name": experiment_name,
                "run_name": run_name,
                "tracking_uri": tracking_uri,
                **options,
            }
        )


def default_loggers() -> list[Logger]:
    """As in Lightning, `trainer.logger` has an `experiment` if tensorboard is installed."""
    return [TensorBoardLogger() if importlib.util.find_spec("tensorboard") else CSVLogger()]
