"""The arguments of Lightning's hooks, and the sides of the user's callbacks and loggers."""

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _engine
from .overrides import lightning_classes
from .plain import from_plain, to_plain

if TYPE_CHECKING:
    from .call import Call

Hook = Callable[[], None]

_LOOPS = ("train", "validation", "test", "predict")
_IN_STEP = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
HOOKS = (
    *("prepare_data", "setup", "teardown", "on_exception", "on_save_checkpoint", "on_load_checkpoint"),
    *(f"on_{part}_{end}" for part in ("fit", "sanity_check") for end in ("start", "end")),
    *(
        f"on_{loop}_{part}{end}"
        for loop in _LOOPS
        for part in ("", "epoch_", "batch_")
        for end in ("start", "end")
    ),
    *_IN_STEP,
)
"""Those that the engine has by the same names."""


@functools.cache
def is_batch_hook(name: str) -> bool:
    return name in _IN_STEP or "batch" in name or name.endswith(("_step", "_clipping"))


def _arguments_for(call: "Call", name: str) -> Callable[[], tuple[Any, ...]]:
    engine = call.engine

    def place() -> tuple[Any, ...]:
        has_loader = call.has_several_loaders and not name.startswith("on_train")
        return engine.batch(), engine.batch_idx(), *([engine.dataloader_idx()] if has_loader else [])

    if name.endswith("_batch_start"):
        return place
    if name.endswith("_batch_end"):
        return lambda: (call.model.outputs, *place())
    return {
        "setup": lambda: (call.fn,),
        "teardown": lambda: (call.fn,),
        "on_exception": lambda: (engine.exception(),),
        "on_before_backward": lambda: (call.model.loss,),
        "on_before_optimizer_step": lambda: (call.model.stepping_optimizer,),
        "on_before_zero_grad": lambda: (call.model.stepping_optimizer,),
    }.get(name, tuple)


def users_hook(call: "Call", name: str, hook: Callable[..., Any]) -> Hook:
    arguments = _arguments_for(call, name)

    def run() -> None:
        call.enter_hook(name)
        if not call.is_in_batch:
            call.trainer.publish_plugins()
        if name.endswith("_checkpoint"):
            call.edit_checkpoint(hook)
        elif (
            isinstance(answer := hook(*arguments()), int) and answer == -1 and name == "on_train_batch_start"
        ):
            raise _engine.Error(
                "on_train_batch_start has returned -1 to skip the rest of the epoch, which is not supported; "
                "set trainer.should_stop, or return None from training_step to skip a batch"
            )
        if not call.is_in_batch and name not in ("prepare_data", "setup", "on_exception"):
            call.fixed_parts.check()

    def run_in_batch() -> None:
        with call.logs.counting_only_samples():
            run()

    return run_in_batch if is_batch_hook(name) else run


def chain(*hooks: Hook | None) -> Hook:
    def run() -> None:
        for hook in filter(None, hooks):
            hook()

    return run


class CallbackSide:
    def __init__(self, call: "Call", callback: Any) -> None:
        if not hasattr(callback, "state_key"):
            raise TypeError(f"Trainer: callbacks has {callback!r}; each must be a Callback")
        self._callback = callback
        self.key: str = callback.state_key
        self.is_monitor = bool({"Checkpoint", "EarlyStopping"} & set(lightning_classes(callback)))
        vars(callback).update(log=call.module.log, log_dict=call.module.log_dict)
        self.hooks = call.hooks_of(callback, call.trainer, call.module)
        self.hooks.pop("prepare_data", None)  # Lightning's callbacks have no such hook.
        if "ModelCheckpoint" in lightning_classes(callback):
            if call.trainer.settings.options.get("remote_dir"):
                raise _engine.Error(
                    f"{type(callback).__name__} deletes files by itself, which remote_dir would not follow; "
                    "use a ModelCheckpoint that overrides nothing"
                )
            self.hooks["setup"] = chain(functools.partial(self._give_folder, call), self.hooks["setup"])

    def _give_folder(self, call: "Call") -> None:
        if self._callback.dirpath is None:
            self._callback.dirpath = os.path.join(call.trainer.log_dir, "checkpoints")

    def save_state(self) -> Any:
        return to_plain(self._callback.state_dict() or {})

    def load_state(self, state: Any) -> None:
        if state:
            self._callback.load_state_dict(from_plain(state))


class LoggerSide:
    """The engine calls it on rank 0."""

    def __init__(self, call: "Call", logger: Any) -> None:
        if not hasattr(logger, "log_metrics"):
            raise TypeError(f"Trainer: logger is {logger!r}; it must be a Logger, a list of them, or a bool")
        self._call, self._logger = call, logger

    def log_hyperparams(self) -> None:
        if values := self._call.model.hyperparameters_to_log():
            self._logger.log_hyperparams(values)
        self._logger.log_graph(self._call.module)
        self._logger.save()

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        self._logger.log_metrics(metrics | {"epoch": int(metrics["epoch"])}, step)
        self._logger.save()

    def flush(self) -> None:
        self._logger.save()

    def close(self, status: str) -> None:
        checkpoint = self._call.trainer.checkpoint_callback
        if checkpoint and os.path.exists(checkpoint.best_model_path):
            self._logger.after_save_checkpoint(checkpoint)
        self._logger.finalize(status)
