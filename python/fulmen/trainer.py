"""The Trainer, with the arguments of Lightning's. docs/lightning.md lists what differs."""

import contextlib
import datetime
import functools
import os
import pathlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import _engine
from ._core.call import Call
from ._core.from_lightning import as_built_in, checkpoint_reader, is_finder_of_tuner
from ._core.lightning_facade import LightningFacade, StrategyFacade
from ._core.outside_checkpoints import locate
from ._core.overrides import as_list, has_data_hooks, override
from ._core.plugins import Plugins, is_a, with_default_callbacks
from ._core.precision import DTYPES, default_dtype
from ._core.settings import Settings
from ._core.shown_arguments import SHOWN, shown_arguments
from ._core.states import Progress, RunningStage, TrainerFn, TrainerState, TrainerStatus
from ._core.trainer_view import TrainerView
from ._core.unfitted_checkpoint import is_unfitted, load_unfitted, save_unfitted
from .utilities import set_rank

Path = str | os.PathLike[str]
Time = str | datetime.timedelta | dict[str, int]

_MISSING = {
    "accelerator": "use the module's device",
    "distributed_sampler_kwargs": "use world_size and global_rank",
    "scaler": "the engine scales the loss by itself",
    "test_loop": "use num_test_batches, or the test hooks",
    "validate_loop": "use num_val_batches, or the validation hooks",
}
"""Attributes of Lightning's Trainer, with what to do without them."""


class Trainer(TrainerView, LightningFacade):
    """Runs the loops, in the C++ engine.

    Further keyword arguments are the engine's own options, such as `compile` and `remote_dir`: see
    docs/reference/options.md.
    """

    def __init__(
        self,
        *,
        accelerator: str = "auto",
        strategy: Any = "auto",
        devices: list[int] | str | int = "auto",
        num_nodes: int = 1,
        precision: str | int | None = None,
        logger: Any = None,
        callbacks: Any = None,
        fast_dev_run: int | bool = False,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int = -1,
        min_steps: int | None = None,
        max_time: Time | None = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        overfit_batches: int | float = 0.0,
        val_check_interval: int | float | Time | None = None,
        check_val_every_n_epoch: int | None = 1,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: int | float | None = None,
        gradient_clip_algorithm: str | None = None,
        deterministic: bool | None = None,
        benchmark: bool | None = None,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        profiler: str | None = None,
        detect_anomaly: bool = False,
        barebones: bool = False,
        plugins: Any = None,
        sync_batchnorm: bool | None = None,
        reload_dataloaders_every_n_epochs: int = 0,
        default_root_dir: Path | None = None,
        enable_autolog_hparams: bool = True,
        model_registry: None = None,
        **options: Any,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        if barebones and num_sanity_val_steps is None:
            given["num_sanity_val_steps"] = 0
        self._shown = shown_arguments(given)

        wanted = {
            "ModelSummary": enable_model_summary,
            "ProgressBar": enable_progress_bar,
            "ModelCheckpoint": enable_checkpointing,
        }
        self.callbacks = with_default_callbacks(
            callbacks, {kind: not barebones if on is None else on for kind, on in wanted.items()}
        )
        self._plugins = Plugins(False if barebones and logger is None else logger)
        if "://" in str(default_root_dir):
            raise _engine.Error(f"Trainer: default_root_dir is the URL {default_root_dir}; use remote_dir")
        self.settings = Settings.of(given, {"default_root_dir": default_root_dir or "runs"} | options)
        self.checkpoint_reader = checkpoint_reader(plugins)
        self._folder = self._plugins.folder()
        self._start_engine()

        self.datamodule: Any = None
        self._ckpt_path: Path | None = None
        self._standing_ckpt_path: Path | None = None
        self.lr_scheduler_configs: list[Any] = []
        self.optimizers: list[Any] = []
        self.progress, self.state, self.strategy = Progress(), TrainerState(), StrategyFacade(self)
        self._call, self._has_run = None, False
        self._last_fit: Call | None = None
        self._callbacks_of_model: tuple[Any, list[Any]] = (None, [])

    def _start_engine(self) -> None:
        if self._folder:
            root, run_name = self._folder
            self.settings = self.settings.in_folder(root, run_name)
        self.engine = self.settings.make_engine()
        set_rank(self.engine.rank())

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the options and the progress, but no call to go on from."""
        calls = {"engine": None, "_call": None, "_connected": None, "_last_fit": None, "strategy": None}
        return vars(self) | calls | {"state": TrainerState()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, strategy=StrategyFacade(self))
        self.engine = self.settings.make_engine()

    def __getattr__(self, name: str) -> Any:
        if name in SHOWN:
            return self._shown[name]
        if name in _MISSING:
            raise AttributeError(f"Trainer has no {name}; {_MISSING[name]}")
        return object.__getattribute__(self, name)  # It raises, with a property's own message if any.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in SHOWN or name in _MISSING:
            raise AttributeError(
                f"Trainer: {name} cannot be changed; make a new Trainer, and go on from a ckpt_path"
            )
        super().__setattr__(name, value)

    @property
    def ckpt_path(self) -> Path | None:
        """As the latest call was given it. One that you set serves the calls that have none."""
        return self._ckpt_path

    @ckpt_path.setter
    def ckpt_path(self, path: Path | None) -> None:
        self._ckpt_path = self._standing_ckpt_path = path

    def fit(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: Path | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Trains. Each call is a new run from the model's present weights, unless `ckpt_path` continues one.

        `ckpt_path` is a file, "last" or "best". If this program has no earlier run, "last" starts afresh. No
        pickled code of that file runs, unless `weights_only` is False.
        """
        loaders = {"train_dataloader": train_dataloaders, "val_dataloader": val_dataloaders}
        if finder := next(filter(is_finder_of_tuner, self.callbacks), None):
            from .tuner import Tuner  # It imports this module.

            Tuner(self).stand_in_for(finder, model, train_dataloaders, datamodule)
            return
        call = self.make_call(TrainerFn.FITTING, model, loaders, datamodule, weights_only)
        ckpt_path = self._ckpt_path = ckpt_path or self._standing_ckpt_path
        self.progress, self._last_fit = Progress(), None
        self._add_plugins(call)
        start = locate(ckpt_path, self.checkpoint_callbacks)
        if is_unfitted(start):
            call.model.after_setup, start = functools.partial(load_unfitted, self, start, weights_only), ""
        with self.running(call):
            try:
                call.engine.fit(self.engine, call, start)
            finally:
                if call.was_asked_to_stop is not None:
                    self._last_fit, self.progress.should_stop = call, call.was_asked_to_stop

    def validate(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: Path | None = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """Evaluates each sample once, and returns what was logged, for each loader.

        Without a model, it takes that of the last call, with the best weights of the last fit.
        """
        call = self.make_call(
            TrainerFn.VALIDATING, model, {"val_dataloader": dataloaders}, datamodule, weights_only
        )
        return self._by_loader(self._evaluate(call, ckpt_path, model is None, verbose))

    def test(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: Path | None = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """As `validate`, with `test_step`."""
        call = self.make_call(
            TrainerFn.TESTING, model, {"test_dataloader": dataloaders}, datamodule, weights_only
        )
        return self._by_loader(self._evaluate(call, ckpt_path, model is None, verbose))

    def predict(
        self,
        model: Any = None,
        dataloaders: Any = None,
        datamodule: Any = None,
        return_predictions: bool | None = None,
        ckpt_path: Path | None = None,
        weights_only: bool | None = None,
    ) -> list[Any] | None:
        """Returns what `predict_step` has returned on all ranks, in the data's order; with several loaders, a
        list for each.
        """
        call = self.make_call(
            TrainerFn.PREDICTING, model, {"predict_dataloader": dataloaders}, datamodule, weights_only
        )
        predictions = call.model.predictions
        writers = [callback.interval for callback in self.callbacks if is_a(callback, "BasePredictionWriter")]
        predictions.is_returned = return_predictions is not False
        predictions.is_kept = predictions.is_returned or any(interval != "batch" for interval in writers)
        self._evaluate(call, ckpt_path, model is None, verbose=True)
        return predictions.take()

    def save_checkpoint(
        self, filepath: Path, weights_only: bool | None = None, storage_options: None = None
    ) -> None:
        """Collective.

        In a hook, it saves the run as it is. Between calls, it saves the last fit as that has ended. A
        model that it has not fitted to the end is saved without a run's state.
        """
        if storage_options is not None:
            raise _engine.Error(
                "save_checkpoint: storage_options is not supported; use the Trainer's remote_dir"
            )
        if call := self.running_call:
            call.engine.save_now(filepath, bool(weights_only))
        elif (call := self._last_fit) and call.module is self.lightning_module:
            latest, self._call = self._call, call
            try:
                call.engine.save_checkpoint(self.engine, call, filepath, bool(weights_only))
            finally:
                self._call = latest
        elif self.lightning_module is not None:
            save_unfitted(self, pathlib.Path(filepath), bool(weights_only))
        else:
            raise _engine.Error(
                "save_checkpoint: this Trainer has had no model; call strategy.connect(model)"
            )

    def connect(self, model: Any) -> None:
        """Makes it the Trainer's model without a call, as for `save_checkpoint`."""
        self.require_no_call("connect")
        self._call, self._connected, model.trainer = None, model, self

    def require_no_call(self, name: str) -> None:
        if self.state.status is TrainerStatus.RUNNING:
            raise _engine.Error(
                f"{name} was called within a call of the same Trainer; use another Trainer there"
            )

    def set_loss_weight(self, weight: float | torch.Tensor) -> None:
        """In a step: what its loss is a mean of, such as the number of tokens. By default it is the number of
        samples.

        The gradient is that of the mean over all accumulated batches and all ranks, with these weights.
        """
        self.require_call("set_loss_weight").engine.set_loss_weight(float(weight))

    def on_rank_zero(self, name: str, work: Callable[[], Any]) -> None:
        """Collective.

        Rank 0 runs `work`, and the others wait however long it takes. Then all get its weights.
        """
        self.require_call("on_rank_zero").engine.on_rank_zero(name, work)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Prints on the first rank of each machine."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    @contextlib.contextmanager
    def init_module(self, empty_init: bool | None = None) -> Iterator[None]:
        """Layers that are made within get the type that `precision` asks for."""
        with default_dtype(DTYPES.get(self.precision, torch.get_default_dtype())):
            yield

    # A call. The Tuner makes its own with these two.

    def make_call(
        self,
        fn: TrainerFn,
        model: Any,
        loaders: dict[str, Any],
        datamodule: Any,
        weights_only: bool | None = None,
    ) -> Call:
        self.require_no_call(fn)
        if model is None and (model := self.lightning_module) is None:
            raise TypeError(f"{fn} needs a model, as this Trainer has had none so far")
        first = next(iter(loaders))
        if has_data_hooks(loaders[first]):
            datamodule, loaders = loaders[first], loaders | {first: None}
        has_loaders = any(given is not None for given in loaders.values())
        if datamodule is not None or has_loaders or model is not self.lightning_module:
            self.datamodule = datamodule
        if (
            self._call
            and not has_loaders
            and self.datamodule is None
            and model is self.lightning_module
            and fn is not TrainerFn.FITTING
        ):
            loaders = {first: self._call.data.given.get(first)}
        self._call = Call(self, fn, model, loaders, weights_only)
        return self._call

    @contextlib.contextmanager
    def running(self, call: Call) -> Iterator[None]:
        stage = RunningStage.TRAINING if call.fn is TrainerFn.FITTING else RunningStage(call.fn.value)
        self.state = TrainerState(TrainerStatus.RUNNING, call.fn, stage)
        status = TrainerStatus.INTERRUPTED
        try:
            with call.running():
                yield
            status = TrainerStatus.FINISHED
        finally:
            self.state = TrainerState(status, call.fn)
            self._plugins.end_call(self.progress.log_dir, self.settings.forks)

    def _follow_loggers(self) -> None:
        """The program may have set another logger since, or Lightning's may have taken a version."""
        folder = self._plugins.folder()
        if folder in (None, self._folder):
            return
        has_only_taken_version = self._folder == (folder[0], "")
        is_alone = self.engine.world_size() == 1 or self.settings.forks
        if is_alone and not self._has_run and not (has_only_taken_version and self._ckpt_path):
            self._folder = folder
            self._start_engine()
        elif has_only_taken_version:  # A resume goes on in its own folder, and the ranks need the same one.
            self._plugins.release_versions()
        else:
            raise _engine.Error(
                f"Trainer: a logger has the folder {os.path.join(*folder)}, unlike the run; "
                "pass it to a new Trainer"
            )

    def _add_plugins(self, call: Call, with_bar: bool = True) -> None:
        self._follow_loggers()
        self._has_run = True
        module, earlier = self._callbacks_of_model
        if module is not call.module:
            own = as_list((override(call.module, "configure_callbacks") or list)() or None)
            kinds = {
                kind
                for kind in ("ModelCheckpoint", "ModelSummary", "ProgressBar")
                if any(is_a(one, kind) for one in own)
            }

            def is_replaced(callback: Any) -> bool:
                is_alike = any(isinstance(one, type(callback)) for one in own) or any(
                    is_a(callback, kind) for kind in kinds
                )
                return is_alike or any(callback is one for one in earlier)

            self.callbacks = [callback for callback in self.callbacks if not is_replaced(callback)] + own
            self._callbacks_of_model = (call.module, own)
        self._plugins.add_to(
            call, [one for one in self.callbacks if with_bar or not is_a(as_built_in(one), "ProgressBar")]
        )

    def _evaluate(
        self, call: Call, ckpt_path: Path | None, lacks_model: bool, verbose: bool
    ) -> dict[str, float]:
        ckpt_path = ckpt_path or self._standing_ckpt_path
        if ckpt_path is None and lacks_model and not self.fast_dev_run:
            ckpt_path = "best"
        self._ckpt_path = ckpt_path
        self._add_plugins(call, with_bar=verbose)  # The bar prints the results.
        start = locate(ckpt_path, self.checkpoint_callbacks)
        with self.running(call):
            return call.engine.evaluate(self.engine, call, call.fn.value, start)

    def _by_loader(self, metrics: dict[str, float]) -> list[dict[str, float]]:
        def loader_of(name: str) -> int | None:
            suffix = re.search(r"/dataloader_idx_(\d+)$", name)
            return suffix and int(suffix[1])

        return [
            {name: value for name, value in metrics.items() if loader_of(name) in (None, number)}
            for number in range(self.progress.evaluation_loaders)
        ]
