"""The side of the LightningModule, which the engine calls last in each hook."""

import collections
import functools
import itertools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from .. import _engine
from .batches import map_tensors, move_object
from .data_side import once_if_wanted
from .generators import load_generators, save_generators
from .hyperparameters import picklable
from .optimizers import Closure, NoOptimizer, OptimizerSide, parse_optimizers, stepped_by
from .overrides import data_hook, override, positional_count
from .plain import from_plain, readable, to_plain
from .precision import DTYPES, default_dtype
from .predictions import Predictions
from .sides import Hook, LoggerSide, chain
from .states import RunningStage, TrainerFn

if TYPE_CHECKING:
    from .call import Call

_LOOPS = {TrainerFn.TESTING: "test", TrainerFn.PREDICTING: "predict"}


def flush_output() -> None:
    """A forked rank would print again what is buffered, and would end without printing its own."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()


class ModelSide:
    key = "model"

    def __init__(self, call: "Call", compiler: Callable[..., Any] | None) -> None:
        self._call, self._engine, self._compiler = call, call.engine, compiler
        self.module = module = call.module
        self.strict_loading = bool(module.strict_loading)
        self._loop = _LOOPS.get(call.fn, "validation")
        self._dtype = DTYPES.get(call.trainer.precision)
        self._home = module.device
        self._steps: dict[str, Callable[..., Any]] = {}
        self._stage_outside: RunningStage | None = None
        self._generators_of_checkpoint: dict[str, Any] | None = None
        self._has_own_backward = override(module, "backward") is not None
        self._has_begun = self.has_validated = False
        self.after_setup: Hook | None = None
        # What the hooks of a batch get.
        self.outputs: Any = {}
        self.loss: torch.Tensor | None = None
        self.stepping_optimizer: Any = None
        self.predictions = Predictions()
        self.transfer = self._transfer_by_hooks()
        self.clip = self._clip if override(module, "configure_gradient_clipping") else None
        self.hooks = self._all_hooks()

    def _all_hooks(self) -> dict[str, Hook]:
        call = self._call
        hooks = call.hooks_of(self.module)
        for name in ("on_exception", "on_sanity_check_start", "on_sanity_check_end"):  # Callbacks' only.
            hooks.pop(name, None)
        if "prepare_data" in hooks:
            hooks["prepare_data"] = once_if_wanted(self.module, call.engine, hooks["prepare_data"])
        afterwards: dict[str, Hook] = {
            "setup": self._end_setup,
            "on_load_checkpoint": self._show_hyperparameters,
            "on_sanity_check_end": call.data.end_sanity_check,
            "on_train_start": self._begin_training,
            "on_train_epoch_end": self._end_epoch,
            "on_validation_end": functools.partial(call.logs.reset_metrics, training=False),
            "on_test_end": functools.partial(call.logs.reset_metrics, training=False),
            "on_predict_start": lambda: self.predictions.begin(len(call.data.evaluation)),
            "on_predict_end": lambda: self.predictions.gather(call.engine),
            "on_exception": functools.partial(self._end_run, "failed"),
            "teardown": functools.partial(self._end_run, "success"),
        }
        return hooks | {name: chain(hooks.get(name), hook) for name, hook in afterwards.items()}

    # The start and the end of a call

    def before_call(self) -> None:
        if self._dtype:
            self.module.to(self._dtype)

    def after_call(self) -> None:
        self.outputs, self.loss = {}, None
        self.module.to(self._home)

    def _end_setup(self) -> None:
        self._run_if_overridden("configure_model")
        if self.after_setup:
            self.after_setup()
        self.module.to(self._engine.device(), self._dtype)
        self._steps = {name: self._step_function(name) for name in ("training_step", f"{self._loop}_step")}

    def _begin_training(self) -> None:
        self._has_begun = True
        if self._generators_of_checkpoint:
            load_generators(self._generators_of_checkpoint)

    def _end_epoch(self) -> None:
        self._call.logs.reset_metrics(training=True)
        self._call.fixed_parts.check()  # For what the hooks of the batches have done.

    def _end_run(self, status: str) -> None:
        if self._call.fn is TrainerFn.PREDICTING and self._engine.rank() == 0:
            for logger in self._call.loggers:  # The engine has not opened them, but a hook may have written.
                if isinstance(logger, LoggerSide):
                    logger.close(status)
        self._call.trainer.note_progress()
        self._call.data.close()
        if self._call.trainer.settings.forks:  # The caller must not get a tensor on a device.
            self.after_call()
        flush_output()

    def _run_if_overridden(self, name: str) -> bool:
        if hook := override(self.module, name):
            self._call.enter_hook(name)
            hook()
        return hook is not None

    # Steps

    def _step_function(self, name: str) -> Callable[..., Any]:
        """One that takes all arguments, and passes on those that the user's takes."""
        step = getattr(self.module, name)
        count = positional_count(step)
        step = self._compiler(step) if self._compiler else step
        step = default_dtype(self._dtype)(step) if self._dtype else step

        def run(*arguments: Any) -> Any:
            self._call.enter_hook(name)
            if len(arguments) == 3 and count < 3:
                raise _engine.Error(
                    f"there are several loaders, so {name} must take a third argument, dataloader_idx"
                )
            with self._call.logs.counting_only_samples():
                return step(*arguments[:count])

        return run

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor | None:
        given = self._steps["training_step"](batch, batch_idx)
        if isinstance(given, torch.Tensor):
            self.loss, self.outputs = given, {"loss": given.detach()}
        elif given is None:
            self.loss, self.outputs = None, {}
        elif isinstance(given, Mapping) and ("loss" in given or not self.module.automatic_optimization):
            loss = given.get("loss")
            self.loss = loss if isinstance(loss, torch.Tensor) else None
            self.outputs = dict(given) | ({} if self.loss is None else {"loss": self.loss.detach()})
        else:
            raise _engine.Error(
                f"training_step has returned a {type(given).__name__}; "
                "return the loss, a dictionary with the key 'loss', or None to skip the batch"
            )
        return self.loss

    def evaluation_step(self, batch: Any, batch_idx: int) -> None:
        loader = self._engine.dataloader_idx()
        self.outputs = self._steps[f"{self._loop}_step"](
            batch, batch_idx, *([loader] if self._call.has_several_loaders else [])
        )
        if self._loop == "predict":
            self.predictions.add(self._engine, self._call.data.evaluation[loader], self.outputs)

    def on_model_eval(self) -> None:
        state = self._call.trainer.state
        self._stage_outside, state.stage = state.stage, self._call.evaluation_stage
        if state.stage is RunningStage.VALIDATING and self._call.fn is TrainerFn.FITTING:
            self.has_validated = True
            self._run_if_overridden("on_validation_model_zero_grad")
        if not self._run_if_overridden(f"on_{self._loop}_model_eval"):
            self.module.eval()

    def on_model_train(self) -> None:
        self._run_if_overridden(f"on_{self._loop}_model_train")
        self._call.trainer.state.stage = self._stage_outside

    def to_device(self, batch: Any) -> Any:
        return map_tensors(
            batch, self._engine.to_device, lambda other: move_object(other, self._engine.device())
        )

    def _transfer_by_hooks(self) -> Callable[[Any], Any] | None:
        before, move, after = (
            data_hook(self._call.trainer.datamodule, self.module, name)
            for name in ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
        )

        def transfer(batch: Any) -> Any:
            loader = 0 if self._call.trainer.training else self._engine.dataloader_idx()
            batch = before(batch, loader) if before else batch
            if move and self._dtype:
                batch = map_tensors(
                    batch, lambda tensor: tensor.to(self._dtype) if tensor.is_floating_point() else tensor
                )
            batch = move(batch, self._engine.device(), loader) if move else self.to_device(batch)
            return after(batch, loader) if after else batch

        return transfer if before or move or after else None

    # Optimizers

    def optimizes_automatically(self) -> bool:
        self._call.fixed_parts.note("automatic_optimization")
        if self.module.automatic_optimization and self._call.fn is TrainerFn.FITTING:
            self._refuse_own_backward()
        return bool(self.module.automatic_optimization)

    def configure_optimizers(self) -> list[OptimizerSide]:
        trainer = self._call.trainer
        self._call.enter_hook("configure_optimizers")
        optimizers, configs = parse_optimizers(
            self.module.configure_optimizers(), self.module.automatic_optimization
        )
        if not optimizers and self.module.automatic_optimization:
            optimizers = [NoOptimizer(self.module)]
        trainer.optimizers, trainer.lr_scheduler_configs = optimizers, configs
        self._call.fixed_parts.note("trainer.optimizers", "trainer.lr_scheduler_configs")
        self._call.fixed_parts.check()
        trainer.strategy._lightning_optimizers = [
            stepped_by(optimizer, self.module, functools.partial(self._step_manually, number))
            for number, optimizer in enumerate(optimizers)
        ]
        self.stepping_optimizer = optimizers[0] if optimizers else None
        return [OptimizerSide(optimizer, configs, self._call) for optimizer in optimizers]

    def _step_manually(self, number: int, closure: Closure | None) -> Any:
        self.stepping_optimizer = self._call.trainer.optimizers[number]
        losses = []

        def keeping_loss() -> torch.Tensor | None:
            assert closure is not None
            losses.append(closure())
            return losses[-1] if isinstance(losses[-1], torch.Tensor) else None

        self._engine.step(number, keeping_loss if closure else None)
        self._call.enter_hook("training_step")
        return losses[0] if losses else None

    def backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        self._refuse_own_backward()
        self.loss = loss
        self._engine.backward(loss, retain_graph)
        self._call.enter_hook("training_step")

    def _refuse_own_backward(self) -> None:
        """Manual optimization without `manual_backward` would never call it."""
        if self._has_own_backward:
            raise _engine.Error(
                f"{type(self.module).__name__} overrides backward, which is not supported; "
                "move its code to training_step, with automatic_optimization set to False"
            )

    def _clip(self) -> None:
        trainer = self._call.trainer
        self._call.enter_hook("configure_gradient_clipping")
        self.module.configure_gradient_clipping(
            self.stepping_optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm
        )

    # Hyperparameters

    def _owners(self) -> dict[str, Any]:
        """The module and the data module, by what starts their keys in a checkpoint."""
        owners = {"": self.module, "datamodule_": self._call.trainer.datamodule}
        return {prefix: owner for prefix, owner in owners.items() if getattr(owner, "hparams", None)}

    def hyperparameters_to_log(self) -> dict[str, Any]:
        logged = [owner for owner in self._owners().values() if owner._log_hyperparams]
        if not self._call.trainer.enable_autolog_hparams:
            return {}
        return {name: value for owner in reversed(logged) for name, value in owner.hparams_initial.items()}

    def logged_hyperparameters(self) -> Any:
        return readable(self.hyperparameters_to_log())

    def identity(self) -> Any:
        facts = {
            f"{prefix}hyperparameters": readable(owner.hparams) for prefix, owner in self._owners().items()
        }
        return facts | {"loader": self._call.data.identity()}

    def add_hyperparameters_to_checkpoint(self) -> None:
        self._engine.set_checkpoint_entry("hyper_parameters", {})  # The engine has put those that are logged.
        for prefix, owner in self._owners().items():
            self._engine.set_checkpoint_entry(f"{prefix}hyper_parameters", picklable(owner.hparams))
            self._engine.set_checkpoint_entry(f"{prefix}hparams_name", owner._hparams_name)

    def _show_hyperparameters(self) -> None:
        """The engine compares them with those that are logged, which a module may have changed since."""
        saved = readable(from_plain(self._engine.checkpoint_entry("hyper_parameters"))) or {}
        present, logged = readable(self.module.hparams), self.logged_hyperparameters()
        changed = {name: value for name, value in saved.items() if value != present.get(name)}
        self._engine.set_checkpoint_entry("hyper_parameters", logged | changed)

    # State

    def state_dict(self) -> Any:
        is_torchs = type(self.module).state_dict is torch.nn.Module.state_dict
        return to_plain(
            dict(self.module.state_dict(keep_vars=True) if is_torchs else self.module.state_dict())
        )

    def load_state_dict(self, saved: Any, resizes: bool, strict: bool) -> tuple[list[str], list[str]]:
        module = self.module
        weights: Any = collections.OrderedDict(from_plain(saved))
        weights._metadata = getattr(module.state_dict(), "_metadata", None)  # Its layers' versions.
        for name, own in (
            itertools.chain(module.named_parameters(), module.named_buffers()) if resizes else ()
        ):
            given = weights.get(name)
            if (
                given is not None
                and not torch.nn.parameter.is_lazy(own)
                and (given.shape, given.dtype) != (own.shape, own.dtype)
            ):
                own.data, own.grad = torch.empty_like(given, device=own.device), None
        report = module.load_state_dict(weights, strict=strict)
        return (report.missing_keys, report.unexpected_keys) if report else ([], [])

    def save_state(self) -> Any:
        return {}

    def load_state(self, state: Any) -> None:
        """A module's state is all in its `state_dict`."""

    def save_rank_state(self) -> Any:
        call = self._call
        return {
            "feeds": call.data.save_feeds(),
            "generators": save_generators(),
            "metrics": call.logs.save_state(),
        }

    def load_rank_state(self, saved: Any) -> None:
        if self._call.fn is not TrainerFn.FITTING:
            return
        self._call.data.load_feeds(saved["feeds"])
        # A resume restores the rest when training starts, as the hooks before that run on every start.
        self._generators_of_checkpoint = saved["generators"]
        self._call.logs.load_state(saved["metrics"])
        if self._has_begun or not self._engine.is_running():
            load_generators(saved["generators"])

    def save_for_caller(self) -> Any:
        return self._call.save_for_caller()

    def load_in_caller(self, saved: Any) -> None:
        self._call.load_in_caller(saved)
