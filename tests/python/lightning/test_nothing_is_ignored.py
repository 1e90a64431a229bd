"""docs/reference/lightning-table.md is complete and true, and what is unsupported is an error by name."""

import datetime
import functools
import inspect
import re

import fulmen
import lightning.pytorch as pl
import pytest
import torch
from beside_lightning import (
    LIGHTNING,
    OURS,
    THEIRS,
    assert_as_in_lightning,
    fit,
    loader,
    net,
    outcome,
    with_all_classes,
    with_both_classes,
)
from jobs import ROOT


def rows(heading):
    section = (
        (ROOT / "docs/reference/lightning-table.md")
        .read_text()
        .split(f"\n## {heading}\n")[1]
        .split("\n## ")[0]
    )
    lines = [line for line in section.splitlines() if line.startswith("| ")][1:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def verdicts(heading, owner=None):
    listed = []
    for *owners, names, verdict, note in rows(heading):
        assert verdict == "same" or (verdict in ("different", "refused") and note)
        if owner is None or owner in owners[0].split(", "):
            listed += [(name, verdict) for name in re.findall(r"`(\w+)`", names)]
    assert len(listed) == len(dict(listed))
    return dict(listed)


def of(owner):
    return verdicts("Trainer arguments and hooks", owner)


def refused(table):
    return sorted(name for name, verdict in table.items() if verdict == "refused")


def methods(kind):
    return {name for name, _ in inspect.getmembers(kind, inspect.isroutine) if not name.startswith("_")}


SERVICES = {
    "callback": set(),
    "data module": {
        "from_datasets",
        "load_from_checkpoint",
        "remove_ignored_hparams",
        "save_hyperparameters",
    },
    "module": {
        *methods(torch.nn.Module),
        *(
            "all_gather",
            "clip_gradients",
            "freeze",
            "load_from_checkpoint",
            "log",
            "log_dict",
            "lr_schedulers",
        ),
        *(
            "manual_backward",
            "optimizers",
            "print",
            "remove_ignored_hparams",
            "save_hyperparameters",
            "to_onnx",
        ),
        *(
            "to_tensorrt",
            "to_torchscript",
            "toggle_optimizer",
            "toggled_optimizer",
            "unfreeze",
            "untoggle_optimizer",
        ),
    },
}
"""The methods that a program calls. Each of the others is a hook."""
BASES = {"callback": "Callback", "data module": "LightningDataModule", "module": "LightningModule"}


def test_the_table_has_each_argument():
    theirs, ours = (inspect.signature(kind).parameters for kind in (pl.Trainer, fulmen.Trainer))
    assert set(of("Trainer")) == set(theirs) == set(ours) - {"options"}
    assert [name for name in theirs if theirs[name].default != ours[name].default] == ["sync_batchnorm"]


@pytest.mark.parametrize("owner", BASES)
def test_the_table_has_each_hook(owner):
    theirs, ours = (methods(getattr(package, BASES[owner])) for package in (pl, fulmen))
    assert set(of(owner)) == theirs - SERVICES[owner]
    assert sorted(theirs - ours) == refused(of(owner))


def test_the_tables_have_each_callback_and_logger():
    assert set(verdicts("Callbacks")) == set(pl.callbacks.__all__)
    assert set(verdicts("Loggers")) == set(pl.loggers.__all__)


@pytest.mark.parametrize("method", ["fit", "validate", "test", "predict", "save_checkpoint"])
def test_the_calls_take_lightnings_arguments(method):
    theirs, ours = (
        inspect.signature(getattr(kind, method)).parameters for kind in (pl.Trainer, fulmen.Trainer)
    )
    assert [(one.name, one.default) for one in ours.values()] == [
        (one.name, one.default) for one in theirs.values()
    ]


def test_the_trainer_has_each_attribute_or_names_a_remedy():
    def look(self):
        for name in [name for name in dir(LIGHTNING.Trainer()) if not name.startswith("_")]:
            try:
                getattr(self.trainer, name)
            except AttributeError as error:
                assert re.fullmatch(f"Trainer has no {name}; .+", str(error))
            self.seen.append(name)

    assert len(outcome(OURS, net(OURS, on_train_end=look)(), max_epochs=1)["seen"]) > 70


@with_all_classes
def test_each_hook_that_is_not_refused_is_called(L):
    due = {owner: set(of(owner)) - set(refused(of(owner))) for owner in BASES}

    def noting(owner, base):
        def note(name):
            @functools.wraps(getattr(base, name))
            def hook(*args, **kwargs):
                due[owner].discard(name)
                return getattr(base, name)(*args, **kwargs)

            return hook

        return type(
            "Noting", (base,), {name: note(name) for name in set(of(owner)) - set(refused(of(owner)))}
        )()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    loaders = {f"{stage}_dataloader": lambda self: loader() for stage in ("train", "val", "test", "predict")}
    state = {"state_dict": lambda self: {"some": 1}}
    model = noting("module", net(L, configure_optimizers=configure_optimizers, **loaders))
    data = noting("data module", type("Data", (L.LightningDataModule,), loaders | state))
    callback = noting("callback", type("Stateful", (L.Callback,), state))
    trainer = L.Trainer(max_epochs=1, num_sanity_val_steps=1, callbacks=[callback])
    for given in (None, data):
        trainer.fit(model, datamodule=given)
        trainer.save_checkpoint("one.ckpt")
        for call in (trainer.test, trainer.predict):
            call(model, datamodule=given, ckpt_path="one.ckpt")
    with pytest.raises(ZeroDivisionError):
        trainer.fit(net(L, on_train_start=lambda self: 1 / 0)(), data)
    assert due == {owner: set() for owner in BASES}


def assert_refused(words, L=OURS, members=None, **options):
    """Before the first step."""
    steps = []
    model = net(L, on_train_batch_start=lambda *_: steps.append(1), **members or {})()
    with pytest.raises((fulmen.Error, TypeError), match=words):
        fit(L, model, **options)
    assert steps == []


@pytest.mark.parametrize("name", refused(of("Trainer")))
def test_refused_arguments(name):
    assert_refused(name, **{name: "something"})


@with_all_classes
@pytest.mark.parametrize("name", [*refused(of("module")), "training_epoch_end", "validation_epoch_end"])
def test_refused_hooks(L, name):
    assert_refused(name, L, {name: lambda *_: None})


@pytest.mark.parametrize("name", refused(verdicts("Callbacks")))
def test_refused_callbacks(name):
    assert_refused(name, callbacks=[getattr(pl.callbacks, name)()])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("accelerator", pl.accelerators.CPUAccelerator()),
        ("default_root_dir", "s3://bucket/runs"),
        ("deterministic", "warn"),
        ("gpus", 1),
        ("plugins", [pl.plugins.AsyncCheckpointIO()]),
        ("plugins", pl.plugins.DoublePrecision()),
        ("plugins", type("Saving", (pl.plugins.TorchCheckpointIO,), {"save_checkpoint": print})()),
        ("precision", "16-true"),
        ("precision", "transformer-engine"),
        ("profiler", "advanced"),
        ("profiler", pl.profilers.PyTorchProfiler()),
        ("shard", "optimizer"),
        ("strategy", "deepspeed_stage_2"),
        ("strategy", "fsdp"),
        ("strategy", pl.strategies.FSDPStrategy()),
        ("strategy", pl.strategies.DDPStrategy(ddp_comm_hook=print)),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_refused_values(name, value):
    assert_refused(name, **{name: value})


def with_name_of_last(callbacks):
    saver = callbacks.ModelCheckpoint()
    saver.CHECKPOINT_NAME_LAST = "latest"
    return saver


UNSUPPORTED = {
    "CHECKPOINT_NAME_LAST": with_name_of_last,
    "FILE_EXTENSION": lambda c: type("Own", (c.ModelCheckpoint,), {"FILE_EXTENSION": ".pt"})(),
    "amount": lambda c: c.ModelPruning("l1_unstructured", amount=lambda epoch: 0.1),
    "annealing_strategy": lambda c: c.StochasticWeightAveraging(0.1, annealing_strategy="linear"),
    "apply_pruning": lambda c: c.ModelPruning("l1_unstructured", apply_pruning=lambda epoch: True),
    "avg_fn": lambda c: c.StochasticWeightAveraging(0.1, avg_fn=max),
    "length_fn": lambda c: c.ThroughputMonitor(len, len),
    "mode": lambda c: c.SpikeDetection(mode="max"),
    "on_train_end": lambda c: type("Own", (c.ModelPruning,), {"on_train_end": print})("l1_unstructured"),
    "pruning_fn": lambda c: c.ModelPruning(torch.nn.utils.prune.RandomUnstructured),
    "save_last": lambda c: c.ModelCheckpoint(save_last="link"),
    "use_lottery": lambda c: c.ModelPruning(
        "l1_unstructured", use_lottery_ticket_hypothesis=lambda epoch: True
    ),
}


@with_both_classes
@pytest.mark.parametrize("name", UNSUPPORTED)
def test_refused_arguments_of_callbacks(L, name):
    with pytest.raises(fulmen.Error, match=name):
        fit(L, net(L, on_train_start=lambda self: 1 / 0)(), callbacks=[UNSUPPORTED[name](L.callbacks)])


def test_other_refusals():
    own_saver = type("Own", (pl.callbacks.ModelCheckpoint,), {"_remove_checkpoint": print})
    assert_refused("dirpath", THEIRS, callbacks=[own_saver()], ckpt_path="last")
    assert_refused("dataloader_iter", members={"training_step": lambda self, dataloader_iter: None})
    assert_refused("log_metrics", logger=type("Own", (fulmen.loggers.CSVLogger,), {"log_metrics": print})())
    assert_refused("prefix", logger=pl.loggers.CSVLogger("logs", prefix="a"))
    assert_refused("must be a Callback", callbacks=[print])
    with pytest.raises(fulmen.Error, match="torch.onnx.export"):
        net(OURS)().to_onnx("model.onnx")
    with pytest.raises(fulmen.Error, match="hparams_file"):
        net(OURS).load_from_checkpoint("one.ckpt", hparams_file="hparams.yaml")


CHANGES = {
    "automatic_optimization": lambda trainer: setattr(trainer.model, "automatic_optimization", False),
    "built-in callback": lambda trainer: setattr(trainer.early_stopping_callback, "patience", 9),
    "limit_val_batches": lambda trainer: setattr(trainer, "limit_val_batches", 0),
    "max_epochs": lambda trainer: setattr(trainer.fit_loop, "max_epochs", 9),
    "trainer.callbacks": lambda trainer: trainer.callbacks.append(fulmen.Callback()),
    "trainer.loggers": lambda trainer: setattr(trainer, "logger", True),
    "trainer.lr_scheduler_configs": lambda trainer: trainer.lr_scheduler_configs.append(
        pl.utilities.types.LRSchedulerConfig(None)
    ),
    "trainer.optimizers": lambda trainer: setattr(
        trainer, "optimizers", [torch.optim.SGD(trainer.model.parameters())]
    ),
}


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_batch_end"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_would_have_no_effect_is_an_error(name, hook):
    model = net(OURS, **{hook: lambda self, *_: CHANGES[name](self.trainer)})()
    with pytest.raises((fulmen.Error, AttributeError), match=name):
        fit(OURS, model, callbacks=[pl.callbacks.EarlyStopping("val_loss")])
    assert model.global_step <= 3


def test_skipping_an_epoch_is_an_error():
    with pytest.raises(fulmen.Error, match="-1"):
        fit(OURS, net(OURS, on_train_batch_start=lambda *_: -1)())


@pytest.mark.parametrize(
    "options",
    [
        {"check_val_every_n_epoch": None},
        {"fast_dev_run": 2},
        {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
        {"limit_train_batches": 1, "limit_val_batches": 0.7},
        {"max_epochs": None, "max_steps": 6},
        {"max_time": "00:12:00:00", "detect_anomaly": True},
        {"max_time": datetime.timedelta(0)},
        {"num_sanity_val_steps": -1},
        {"overfit_batches": 2},
        {"reload_dataloaders_every_n_epochs": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_arguments_take_effect_and_show_as_in_lightning(options):
    def program(L):
        def train_dataloader(self):
            self.seen.append(self.current_epoch)
            return loader(seed=self.current_epoch)

        model = net(L, train_dataloader=train_dataloader, val_dataloader=lambda self: loader(seed=9))()
        trainer = L.Trainer(**{"max_epochs": 3} | options)
        trainer.fit(model)
        names = "global_step limit_train_batches limit_val_batches max_epochs max_steps min_epochs"
        names += " num_sanity_val_steps"
        shown = {name: getattr(trainer, name) for name in names.split()}
        return (
            model.state_dict(),
            shown,
            {name: float(value) for name, value in trainer.callback_metrics.items()},
        )

    assert_as_in_lightning(OURS, program)
