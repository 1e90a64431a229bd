"""The callbacks that run in the engine, with Lightning's arguments. docs/callbacks.md says what each does."""

import dataclasses
import datetime
import enum
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from .. import _engine
from .callback import Callback

if TYPE_CHECKING:
    from .._core.call import Call

Path = str | os.PathLike[str]


class _ChosenFolder(str):
    """A `dirpath` that the engine has chosen for one run, and that is no option of the next."""


@dataclasses.dataclass(eq=False)
class BuiltInCallback(Callback):
    """Each field goes to the engine under its name, unless a class says otherwise."""

    kind: ClassVar[str]
    _without_effect: ClassVar[Sequence[str]] = ()
    """Arguments that only say what Lightning prints, or where it keeps a copy."""
    _unsupported: ClassVar[Sequence[str]] = ()
    """Arguments that must be left as they are."""

    def __post_init__(self) -> None:
        self.arguments()

    def arguments(self) -> dict[str, Any]:
        """Those that take effect."""
        arguments = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name in self._without_effect:
                continue
            if value != field.default if field.name in self._unsupported else callable(value):
                remedy = "leave it out" if field.name in self._unsupported else "give a plain value"
                raise _engine.Error(f"{self.kind}: {field.name}={value!r} is not supported; {remedy}")
            if field.name not in self._unsupported:
                arguments[field.name] = None if isinstance(value, _ChosenFolder) else value
        return arguments

    def options(self, call: "Call") -> dict[str, Any]:
        return self.arguments()

    def companions(self) -> list[tuple[str, dict[str, Any]]]:
        """Further callbacks of the engine's that it takes to do its work, with their options."""
        return []

    def attributes(self, built_in: _engine.BuiltIn, log_dir: str | None) -> dict[str, Any]:
        """What the user's object is to show of the engine's."""
        return {}


def _with_monitor(kind: str, options: dict[str, Any]) -> dict[str, Any]:
    mode, name = options.pop("mode"), options["monitor"]
    if mode not in ("min", "max"):
        raise _engine.Error(f"{kind}: mode is {mode!r}; it must be 'min' or 'max'")
    return options | {"monitor": name and f"{mode}imize({name})"}


def refuse_other_file_names(checkpoint: Any) -> None:
    """Lightning's ModelCheckpoint has these constants, which programs set."""
    constants = {
        "CHECKPOINT_EQUALS_CHAR": "=",
        "CHECKPOINT_JOIN_CHAR": "-",
        "CHECKPOINT_NAME_LAST": "last",
        "FILE_EXTENSION": ".ckpt",
        "STARTING_VERSION": 1,
    }
    for name, fixed in constants.items():
        if (value := getattr(checkpoint, name, fixed)) != fixed:
            raise _engine.Error(f"ModelCheckpoint: {name}={value!r} is not supported; use filename")


def _score(value: Any) -> torch.Tensor | None:
    return None if value is None else torch.tensor(float(value))


@dataclasses.dataclass(eq=False)
class ModelCheckpoint(BuiltInCallback):
    """Saves checkpoints and keeps the best.

    `best_model_path`, `best_model_score` and `last_model_path` are the same on every rank.
    """

    dirpath: Path | None = None
    filename: str | None = None
    monitor: str | None = None
    verbose: bool = False
    save_last: bool | None = None
    save_top_k: int = 1
    save_on_exception: bool = False
    save_weights_only: bool = False
    mode: str = "min"
    auto_insert_metric_name: bool = True
    every_n_train_steps: int | None = None
    train_time_interval: datetime.timedelta | None = None
    every_n_epochs: int | None = None
    save_on_train_epoch_end: bool | None = None
    enable_version_counter: bool = True
    background: bool = True

    kind = "ModelCheckpoint"
    _without_effect = ("verbose",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.best_model_path = self.last_model_path = self.kth_best_model_path = ""
        self.best_model_score: torch.Tensor | None = None
        self.current_score: torch.Tensor | None = None
        self.kth_value: torch.Tensor | None = None
        self.best_k_models: dict[str, torch.Tensor] = {}

    def arguments(self) -> dict[str, Any]:
        refuse_other_file_names(self)
        if self.save_last not in (None, False, True):
            raise _engine.Error(f"ModelCheckpoint: save_last={self.save_last!r} is not supported; use True")
        if "://" in str(self.dirpath):
            raise _engine.Error(
                f"ModelCheckpoint: dirpath is the URL {self.dirpath}; use the Trainer's remote_dir"
            )
        return _with_monitor(self.kind, super().arguments())

    def options(self, call: "Call") -> dict[str, Any]:
        return {name: value for name, value in self.arguments().items() if name != "save_on_exception"}

    def companions(self) -> list[tuple[str, dict[str, Any]]]:
        folder = {"dirpath": self.arguments()["dirpath"]}
        return [("OnExceptionCheckpoint", folder)] if self.save_on_exception else []

    def attributes(self, built_in: _engine.BuiltIn, log_dir: str | None) -> dict[str, Any]:
        state = built_in.state()
        latest = max(state["kept"], key=lambda file: file["step"], default=None)
        chosen = state["dirpath"] or (log_dir and os.path.join(log_dir, "checkpoints"))
        return {
            "best_k_models": {path: _score(score) for path, score in state["best_k_models"].items()},
            "best_model_path": state["best_model_path"],
            "best_model_score": _score(state["best_model_score"]),
            "current_score": _score(latest["score"]) if latest and self.monitor else None,
            "dirpath": self.arguments()["dirpath"] or (chosen and _ChosenFolder(chosen)),
            "kth_best_model_path": state.get("kth_best_model_path", ""),
            "kth_value": _score(state.get("kth_value")),
            "last_model_path": state["last_model_path"],
        }


class EarlyStoppingReason(enum.Enum):
    """Why an `EarlyStopping` has asked to stop."""

    NOT_STOPPED = 0
    STOPPING_THRESHOLD = 1
    DIVERGENCE_THRESHOLD = 2
    PATIENCE_EXHAUSTED = 3
    NON_FINITE_METRIC = 4


@dataclasses.dataclass(eq=False)
class EarlyStopping(BuiltInCallback):
    """Stops a fit whose metric no longer improves."""

    monitor: str
    min_delta: float = 0.0
    patience: int = 3
    verbose: bool = False
    mode: str = "min"
    strict: bool = True
    check_finite: bool = True
    stopping_threshold: float | None = None
    divergence_threshold: float | None = None
    check_on_train_epoch_end: bool | None = None
    log_rank_zero_only: bool = False

    kind = "EarlyStopping"
    _without_effect = ("verbose", "log_rank_zero_only")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.wait_count = self.stopped_epoch = 0
        self.stopping_reason = EarlyStoppingReason.NOT_STOPPED
        self.stopping_reason_message: str | None = None
        self.best_score = torch.tensor(torch.inf if self.mode == "min" else -torch.inf)

    def arguments(self) -> dict[str, Any]:
        return _with_monitor(self.kind, super().arguments())

    def attributes(self, built_in: _engine.BuiltIn, log_dir: str | None) -> dict[str, Any]:
        state = built_in.state()
        return {
            "best_score": _score(state["best_score"]),
            "stopped_epoch": state["stopped_epoch"],
            "stopping_reason": type(self.stopping_reason)(state["stopping_reason"]),
            "stopping_reason_message": state["stopping_reason_message"] or None,
            "wait_count": state["wait_count"],
        }


@dataclasses.dataclass(eq=False)
class BackboneFinetuning(BuiltInCallback):
    """Freezes the submodule `backbone`, and later trains it at a rate that grows by `growth` each epoch."""

    unfreeze_backbone_at_epoch: int = 10
    lambda_func: None = None
    backbone_initial_ratio_lr: float = 0.1
    backbone_initial_lr: None = None
    should_align: bool = True
    initial_denom_lr: float = 10.0
    train_bn: bool = True
    verbose: bool = False
    rounding: int = 12
    backbone: str = "backbone"
    growth: float = 2

    kind = "BackboneFinetuning"
    _without_effect = ("verbose", "rounding")
    _unsupported = ("lambda_func", "backbone_initial_lr", "initial_denom_lr")


@dataclasses.dataclass(eq=False)
class ChromeTrace(BuiltInCallback):
    """Records the operators of a few batches, as "trace.json" in the run's folder."""

    skip_batches: int = 5
    trace_batches: int = 5

    kind = "ChromeTrace"


@dataclasses.dataclass(eq=False)
class DeviceStatsMonitor(BuiltInCallback):
    """Logs the accelerator's statistics as "device/NAME"."""

    cpu_stats: bool | None = None

    kind = "DeviceStatsMonitor"
    _without_effect = ("cpu_stats",)


@dataclasses.dataclass(eq=False)
class GradientAccumulationScheduler(BuiltInCallback):
    """`scheduling` has the batches to accumulate from each epoch on."""

    scheduling: dict[int, int]

    kind = "GradientAccumulationScheduler"


@dataclasses.dataclass(eq=False)
class ModelPruning(BuiltInCallback):
    """Prunes in rounds, and holds pruned weights at zero.

    `parameters_to_prune` has pairs of a layer and a name.
    """

    pruning_fn: str
    parameters_to_prune: Sequence[tuple[torch.nn.Module, str]] = ()
    parameter_names: Sequence[str] | None = None
    use_global_unstructured: bool = True
    amount: int | float = 0.5
    apply_pruning: bool = True
    make_pruning_permanent: bool = True
    use_lottery_ticket_hypothesis: bool = True
    resample_parameters: bool = False
    pruning_dim: int | None = None
    pruning_norm: int | None = None
    verbose: int = 0
    prune_on_train_epoch_end: bool = True

    kind = "ModelPruning"
    _unsupported = ("apply_pruning",)

    def options(self, call: "Call") -> dict[str, Any]:
        options = super().options(call) | {"verbose": bool(self.verbose)}
        if chosen := {id(getattr(layer, name)) for layer, name in options.pop("parameters_to_prune") or ()}:
            options["parameter_names"] = [
                name for name, own in call.module.named_parameters() if id(own) in chosen
            ]
        return options


@dataclasses.dataclass(eq=False)
class ModelSummary(BuiltInCallback):
    """Prints a table of the layers when a fit starts."""

    max_depth: int = 1

    kind = "ModelSummary"


@dataclasses.dataclass(eq=False)
class OnExceptionCheckpoint(BuiltInCallback):
    """Saves a checkpoint when an exception ends a fit. The resumed run does the failed step again."""

    dirpath: Path | None = None
    filename: str = "on_exception"

    kind = "OnExceptionCheckpoint"


@dataclasses.dataclass(eq=False)
class ProgressBar(BuiltInCallback):
    """Shows progress on rank 0, and a table after `validate` and `test`.

    A `refresh_rate` of 0 turns it off.
    """

    refresh_rate: int | None = None
    process_position: int = 0
    leave: bool = False

    kind = "ProgressBar"
    _without_effect = ("process_position", "leave")


@dataclasses.dataclass(eq=False)
class SpikeDetection(BuiltInCallback):
    """Raises on every rank if the loss spikes, before the weights change."""

    mode: str = "min"
    window: int = 10
    warmup: int = 1
    atol: float | None = None
    rtol: float | None = 2.0
    exclude_batches_path: None = None
    finite_only: bool = True

    kind = "SpikeDetection"
    _unsupported = ("mode", "exclude_batches_path", "finite_only")

    def options(self, call: "Call") -> dict[str, Any]:
        return super().options(call) | {"rtol": "null" if self.rtol is None else self.rtol}


@dataclasses.dataclass(eq=False)
class ThroughputMonitor(BuiltInCallback):
    """Logs samples and batches a second. The engine counts the samples itself."""

    batch_size_fn: Callable[[Any], int] | None = None
    length_fn: None = None

    kind = "ThroughputMonitor"
    _unsupported = ("length_fn",)
    _without_effect = ("batch_size_fn",)


@dataclasses.dataclass(eq=False)
class WeightAveraging(BuiltInCallback):
    """Keeps an average of the weights, which validation, checkpoints and the model at the end then have."""

    device: Any = None
    use_buffers: bool = True
    decay: float | None = None
    update_every_n_steps: int = 1
    update_starting_at_step: int | None = None
    update_starting_at_epoch: int | None = None
    avg_fn: None = None
    multi_avg_fn: None = None

    kind = "WeightAveraging"
    _without_effect = ("device",)
    _unsupported = ("avg_fn", "multi_avg_fn")


@dataclasses.dataclass(eq=False)
class EMAWeightAveraging(WeightAveraging):
    """The same, with an exponential moving average."""

    decay: float | None = 0.999

    kind = "EMAWeightAveraging"


@dataclasses.dataclass(eq=False)
class StochasticWeightAveraging(BuiltInCallback):
    """Holds the rate at `swa_lrs` in the last epochs, and averages the weights at their ends."""

    swa_lrs: float
    swa_epoch_start: int | float = 0.8
    annealing_epochs: int = 10
    annealing_strategy: str = "cos"
    avg_fn: None = None
    device: Any = None

    kind = "StochasticWeightAveraging"
    _without_effect = ("device",)
    _unsupported = ("annealing_strategy", "avg_fn")

    def options(self, call: "Call") -> dict[str, Any]:
        start = self.swa_epoch_start
        if isinstance(start, float):
            if (call.trainer.max_epochs or -1) < 0:
                raise _engine.Error(
                    f"StochasticWeightAveraging: swa_epoch_start is the fraction {start}; set max_epochs"
                )
            start = int(start * (call.trainer.max_epochs or 0))
        # Lightning counts that epoch from 1.
        return {
            "annealing_epochs": self.annealing_epochs,
            "swa_epoch_start": max(start - 1, 0),
            "swa_lr": self.swa_lrs,
        }
