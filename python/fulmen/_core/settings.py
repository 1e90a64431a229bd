"""Turns the arguments of Lightning's Trainer into the engine's options, or refuses them by name."""

import dataclasses
import datetime
import os
import sys
from collections.abc import Mapping
from typing import Any

from .. import _engine
from .accelerators import import_runtime
from .object_store import load_object_store
from .overrides import lightning_classes

_PRECISIONS = {
    "32-true": ("fp32", "32"),
    "64-true": ("fp64", "64"),
    "bf16-mixed": ("bf16_mixed", "bf16"),
    "16-mixed": ("fp16_mixed", "16"),
    "bf16-true": ("bf16_true",),
}
_STRATEGIES = {"ddp": "ddp", "ddp_spawn": "ddp_spawn", "ddp_fork": "ddp_spawn", "ddp_notebook": "ddp_spawn"}
_AS_THEY_ARE = [
    "accumulate_grad_batches",
    "benchmark",
    "check_val_every_n_epoch",
    "detect_anomaly",
    "fast_dev_run",
    "log_every_n_steps",
    "max_epochs",
    "min_epochs",
    "min_steps",
    "num_sanity_val_steps",
    "reload_dataloaders_every_n_epochs",
    "sync_batchnorm",
]
_LIMITS = ["limit_predict_batches", "limit_test_batches", "limit_train_batches", "limit_val_batches"]


def as_config(value: Any) -> Any:
    """As a config file gives an option: text, and lists and dictionaries of it."""
    if isinstance(value, Mapping):
        return {str(key): as_config(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_config(item) for item in value]
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds()}s"
    return None if value is None else os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The same for the options of a callback or a logger, without those that are None."""
    return {name: as_config(value) for name, value in options.items() if value is not None}


def _refuse(name: str, value: Any, remedy: str) -> _engine.Error:
    return _engine.Error(f"Trainer: {name}={value!r} is not supported; {remedy}")


def _time(value: Any) -> Any:
    return datetime.timedelta(**value) if isinstance(value, Mapping) else value


def _amount(value: Any) -> Any:
    """A whole number counts batches, and so does a float above 1."""
    return int(value) if isinstance(value, float) and value > 1 and value.is_integer() else _time(value)


def _devices(value: Any) -> Any:
    if isinstance(value, str) and "," in value:
        return [index for index in value.split(",") if index.strip()]
    return "all" if value in (-1, "-1") else value


def _precision(value: Any) -> str:
    for name, others in _PRECISIONS.items():
        if str(value or 32) in (name, *others):
            return name
    raise _refuse("precision", value, f"use one of {', '.join(_PRECISIONS)}")


def _ddp_options(strategy: Any) -> dict[str, Any]:
    """Those of one of Lightning's DDPStrategy objects."""
    options = dict(strategy._ddp_kwargs)
    for advice in ("gradient_as_bucket_view", "static_graph", "bucket_cap_mb"):  # They change no result.
        options.pop(advice, None)
    if strategy._ddp_comm_hook or options.keys() - {"broadcast_buffers", "find_unused_parameters"}:
        raise _refuse(
            "strategy",
            strategy,
            "a DDPStrategy may have find_unused_parameters, broadcast_buffers and timeout",
        )
    forks = strategy._start_method != "popen"
    return options | {"timeout": strategy._timeout} | ({"strategy": "ddp_spawn"} if forks else {})


def _is_interactive() -> bool:
    """Whether the program could not be run again from its start."""
    return (
        hasattr(sys, "ps1")
        or bool(sys.flags.interactive)
        or sys.argv[:1] in ([""], ["-"])
        or "ipykernel" in sys.modules
    )


def _strategy(strategy: Any, has_several_ranks: bool) -> dict[str, Any]:
    if lightning_classes(strategy)[:1] == ["DDPStrategy"] == [type(strategy).__name__]:
        options = _ddp_options(strategy)
    else:
        name, _, finds = str(strategy).partition("_find_unused_parameters_")
        if name not in (*_STRATEGIES, "auto") or finds not in ("", "true", "false"):
            raise _refuse("strategy", strategy, "use 'auto', 'ddp' or 'ddp_spawn'")
        options = {} if name == "auto" else {"strategy": _STRATEGIES[name]}
        options |= {"find_unused_parameters": finds} if finds else {}
    if has_several_ranks and _is_interactive() and options.setdefault("strategy", "ddp_spawn") == "ddp":
        raise _refuse(
            "strategy", strategy, "ddp runs the program again for each rank, so use 'ddp_spawn' in a notebook"
        )
    return options


def _refuse_unsupported(given: Mapping[str, Any]) -> None:
    if not isinstance(given["accelerator"], str):
        raise _refuse("accelerator", given["accelerator"], "give its name, such as 'cpu' or 'cuda'")
    if given["deterministic"] == "warn":
        raise _refuse("deterministic", "warn", "use True or False")
    if given["model_registry"] is not None:
        raise _refuse("model_registry", given["model_registry"], "use remote_dir to keep a copy of the run")
    if given["profiler"] not in (None, False, True, "simple"):
        raise _refuse("profiler", given["profiler"], "use 'simple', or the callback ChromeTrace")


def _own_options(more: Mapping[str, Any]) -> dict[str, Any]:
    known = _engine.trainer_option_names()
    for name, value in more.items():
        if name not in known:
            raise TypeError(f"Trainer has no argument {name!r}")
        if name == "shard" and value != "none":
            raise _refuse(
                name, value, "a Python optimizer keeps all of its state on each rank, so leave it out"
            )
    return dict(more)


@dataclasses.dataclass(frozen=True)
class Settings:
    """`options` are the engine's. It gets each of its callbacks and loggers from Python, so those are off."""

    options: dict[str, Any]
    precision: str

    @classmethod
    def of(cls, given: Mapping[str, Any], more: Mapping[str, Any]) -> "Settings":
        _refuse_unsupported(given)
        precision, devices = _precision(given["precision"]), _devices(given["devices"])
        options = {name: given[name] for name in _AS_THEY_ARE} | {
            name: _amount(given[name]) for name in _LIMITS
        }
        options |= {
            "accelerator": given["accelerator"],
            "deterministic": given["deterministic"],
            "devices": devices,
            "gradient_clip_algorithm": getattr(
                given["gradient_clip_algorithm"], "value", given["gradient_clip_algorithm"]
            ),
            "gradient_clip_val": given["gradient_clip_val"] or None,
            "max_steps": None if given["max_steps"] == -1 else given["max_steps"],
            "max_time": _time(given["max_time"]),
            "num_nodes": None if given["num_nodes"] == 1 else given["num_nodes"],
            "overfit_batches": _amount(given["overfit_batches"]) or None,
            "precision": _PRECISIONS[precision][0],
            "profiler": bool(given["profiler"]),
            "val_check_interval": _amount(given["val_check_interval"]),
        }
        is_one = devices in ("auto", 1, "1", None) or (
            isinstance(devices, list | tuple) and len(devices) == 1
        )
        options |= _strategy(given["strategy"], has_several_ranks=not is_one)
        options = {name: value for name, value in options.items() if value is not None}
        if given["val_check_interval"] is not None:  # Otherwise None is the same as 1.
            options["check_val_every_n_epoch"] = given["check_val_every_n_epoch"]
        defaults = ("enable_checkpointing", "enable_model_summary", "enable_progress_bar", "logger")
        return cls(options | _own_options(more) | dict.fromkeys(defaults, False), precision)

    def make_engine(self) -> _engine.Trainer:
        if self.options.get("remote_dir"):
            load_object_store()
        import_runtime(self.options["accelerator"])
        return _engine.Trainer(as_config(self.options))

    def in_folder(self, root: str, run_name: str) -> "Settings":
        """Without a name, the run keeps the one that it has, if any."""
        folder = {"default_root_dir": root} | ({"run_name": run_name} if run_name else {})
        return dataclasses.replace(self, options=self.options | folder)

    @property
    def forks(self) -> bool:
        return self.options.get("strategy") == "ddp_spawn"

    @property
    def fuses_optimizers(self) -> bool:
        return bool(self.options.get("fused_optimizers", True))
