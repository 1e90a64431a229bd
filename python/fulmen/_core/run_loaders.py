"""Finds a call's loaders, makes their feeds, and saves where those stand."""

from collections.abc import Sized
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from .. import _engine
from . import feeds
from .feeds import Feed
from .fingerprints import fingerprint_of
from .generators import (
    load_generators,
    load_held_generators,
    save_all_generators,
    save_held_generators,
    stir_generators,
)
from .overrides import data_hook, override
from .states import RunningStage, TrainerFn

if TYPE_CHECKING:
    from .call import Call

_EVALUATION = {
    TrainerFn.FITTING: "val",
    TrainerFn.VALIDATING: "val",
    TrainerFn.TESTING: "test",
    TrainerFn.PREDICTING: "predict",
}


class RunLoaders:
    def __init__(self, call: "Call", datamodule: Any, given: dict[str, Any]) -> None:
        self._call, self._datamodule = call, datamodule
        self.given = {hook: loaders for hook, loaders in given.items() if loaders is not None}
        if datamodule is not None and self.given:
            raise _engine.Error("Trainer: it was given both loaders and a datamodule; give one of the two")
        self.loaders: dict[str, Any] = dict(self.given)
        """As the user has given them, by the names of their hooks."""
        self.training: list[Feed] = []
        self.evaluation: list[Feed] = []
        self._saved_feeds: list[Any] = []
        self._epoch_of_feeds, self._ranks = 0, 1
        self._held_of_checkpoint: dict[str, str] = {}
        self._found_generators: dict[str, Any] = {}
        """The global ones, as each hook for loaders has first found them in this run."""

    def identity(self) -> dict[str, int]:
        """What the training loader shows before `setup`, if the caller has given one."""
        loader = self.given.get("train_dataloader")
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return {}
        samples = {"samples": len(loader.dataset)} if isinstance(loader.dataset, Sized) else {}
        return samples | {"checksum": fingerprint_of(loader)}

    def has_loaders(self, hook: str) -> bool:
        return hook in self.given or data_hook(self._datamodule, self._call.module, hook) is not None

    def _ask_for(self, hook: str) -> Any:
        """What the hook draws, as for a split, follows from the start of the run and from the epoch."""
        ask = data_hook(self._datamodule, self._call.module, hook)
        if hook in self.given or ask is None:
            return self.given.get(hook)
        engine, own = self._call.engine, save_all_generators()
        is_first = hook not in self._found_generators
        if is_first:  # The ranks draw their own dropout by now, but must split their data alike.
            common = own if self._call.trainer.use_distributed_sampler else {"torch": own["torch"]}
            self._found_generators[hook] = own | engine.broadcast(common, 0)
        load_generators(self._found_generators[hook])
        if self._call.fn is TrainerFn.FITTING and engine.current_epoch() > 0:
            stir_generators(engine.current_epoch())
        self._call.enter_hook(hook)
        self.loaders[hook] = ask()
        if engine.rank() != 0 or not is_first:
            load_generators(own)
        return self.loaders[hook]

    def _make_feeds(self, loaders: Any, stage: RunningStage, earlier: list[Feed]) -> list[Feed]:
        for feed in feeds.singles_of(earlier):
            feed.close()
        made = feeds.feeds_of(loaders, self._call.engine, stage, self._call.trainer.use_distributed_sampler)
        for feed, before in zip(feeds.singles_of(made), feeds.singles_of(earlier), strict=False):
            feed.take_over(before)
        return made

    def training_feed(self) -> Feed:
        self._adapt_to_ranks()
        if (loaders := self._ask_for("train_dataloader")) is None:
            raise _engine.Error(
                "Trainer: there is no training loader; pass one, or override train_dataloader"
            )
        self.training = self._make_feeds(loaders, RunningStage.TRAINING, self.training)
        saved, self._saved_feeds = self._saved_feeds, []
        for feed, (kind, state) in zip(feeds.singles_of(self.training), saved, strict=False):
            if state and kind == feed.kind:
                feed.load_state(state)
        before, self._epoch_of_feeds = self._epoch_of_feeds, self._call.engine.current_epoch()
        is_reload_due = saved and before != self._epoch_of_feeds  # Those states were the earlier loaders'.
        if not is_reload_due:
            return self.training[0]
        self._held_of_checkpoint = {}
        return self.training_feed()

    def evaluation_feeds(self) -> list[Feed]:
        call = self._call
        hook = f"{_EVALUATION[call.fn]}_dataloader"
        if call.fn is TrainerFn.FITTING and (
            call.trainer.limit_val_batches == 0 or not self.has_loaders(hook)
        ):
            return []
        if call.fn is TrainerFn.FITTING and not override(call.module, "validation_step"):
            _engine.warn(f"{type(call.module).__name__} has no validation_step, so the fit does not validate")
            return []
        stage = RunningStage.VALIDATING if call.fn is TrainerFn.FITTING else RunningStage(call.fn.value)
        loaders = self._ask_for(hook)
        self.evaluation = self._make_feeds([] if loaders is None else loaders, stage, self.evaluation)
        if call.fn is not TrainerFn.FITTING:  # Only a fit's validations must all get the same random samples.
            own_seed = call.engine.broadcast(int(torch.randint(2**62, (), device="cpu")), 0)
            for feed in feeds.singles_of(self.evaluation):
                feed.own_seed = own_seed
        load_held_generators(self._evaluation_loaders(), self._held_of_checkpoint)
        self._held_of_checkpoint = {}
        call.has_several_loaders = len(self.evaluation) > 1
        return self.evaluation

    def close(self) -> None:
        for feed in feeds.singles_of(self.training + self.evaluation):
            feed.close()

    # Checkpoints

    def _evaluation_loaders(self) -> list[Any]:
        return [feed.loader for feed in feeds.singles_of(self.evaluation)]

    def save_feeds(self) -> dict[str, Any]:
        states = [(feed.kind, feed.save_state()) for feed in feeds.singles_of(self.training)]
        return {
            "epoch": self._epoch_of_feeds,
            "generators": dict(self._found_generators),
            "held": self._held_of_checkpoint or save_held_generators(self._evaluation_loaders()),
            "ranks": self._ranks,
            "states": states or self._saved_feeds,
        }

    def load_feeds(self, saved: dict[str, Any]) -> None:
        """A resume makes the feeds after that. Those that are there stay at their places."""
        if self.training:
            load_held_generators(self._evaluation_loaders(), saved["held"])
        else:
            self._held_of_checkpoint = saved["held"]
            self._epoch_of_feeds, self._found_generators = saved["epoch"], saved["generators"]
            self._ranks, self._saved_feeds = saved["ranks"], saved["states"]

    def _adapt_to_ranks(self) -> None:
        """After a resume on another number of ranks, all go on from the first one's feeds."""
        engine = self._call.engine
        has_changed = self._saved_feeds and self._ranks != engine.world_size()
        if saved := engine.broadcast(self.save_feeds() if has_changed else None, 0):
            self.load_feeds(saved)
        self._ranks = engine.world_size()
