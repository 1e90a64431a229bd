"""The runs of Lightning that tests/fixtures/README.md describes, replayed from Python.

Each departure from a recording is a row of docs/reference/from-lightning.md.
"""

import inspect
import json
import math
from pathlib import Path

import fulmen
import pytest
import torch
from beside_lightning import LIGHTNING, OURS, assert_same, recorder, with_both_classes
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FOLDER = Path(__file__).parents[2] / "fixtures/reference"


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def cases(name, count, key="cases"):
    found = recorded(name)[key]
    assert len(found) == count
    names = [one.get("name", str(number)) for number, one in enumerate(found)]
    return pytest.mark.parametrize("case", found, ids=names)


def trainer_for(L, case, **more):
    given = case.get("trainer", {})
    options = {
        name: next(iter(one.values())) if isinstance(one, dict) else one for name, one in given.items()
    }
    return L.Trainer(**more | options)


def scripted(L, case, train_batches=3, val_batches=1):
    class Scripted(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))
            self.batches_run, self.validations = 0, []

        def training_step(self, batch, batch_idx):
            for name, values in case.get("train_metrics", {}).items():
                self.log(name, float(values[self.batches_run]))
            self.batches_run += 1
            return self.weight.square()

        def validation_step(self, batch, batch_idx):
            for name, values in case.get("val_metrics", {}).items():
                self.log(name, torch.tensor(float([*values, 1][len(self.validations)])))

        def on_validation_end(self):
            self.validations.append([self.global_step, self.batches_run])

        def test_step(self, batch, batch_idx):
            pass

        def predict_step(self, batch, batch_idx):
            return batch

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

        def train_dataloader(self):
            return DataLoader(range(train_batches))

        def val_dataloader(self):
            return DataLoader(range(val_batches))

        test_dataloader = predict_dataloader = val_dataloader

    return Scripted


# Hooks

UNRECORDED = ("_model_eval", "_model_train", "_model_zero_grad", "_batch_transfer", "on_gpu")
MODULE_HOOKS = [
    *("prepare_data", "setup", "teardown", "configure_optimizers", "configure_gradient_clipping"),
    *("lr_scheduler_step", "training_step", "validation_step", "test_step", "predict_step"),
]


def trace(L, case):
    events = []

    def traced(base, who, others):
        def recording(name):
            method = getattr(base, name)

            def hook(*args, **kwargs):
                given = inspect.signature(method).bind(*args, **kwargs).arguments
                events.append([who, name, trainer.current_epoch, trainer.global_step, given.get("batch_idx")])
                return method(*args, **kwargs)

            return hook

        names = [name for name in dir(base) if name.startswith("on_") and not name.endswith(UNRECORDED)]
        return type("Traced", (base,), {name: recording(name) for name in names + others})()

    callbacks = [traced(L.Callback, "callback", ["setup", "teardown"])]
    if case["checkpoint"] is not None:
        callbacks.append(L.callbacks.ModelCheckpoint("checkpoints", **case["checkpoint"]))
    trainer = trainer_for(L, case, callbacks=callbacks)
    model = traced(scripted(L, case, val_batches=2), "module", MODULE_HOOKS)
    getattr(trainer, case["entry"])(
        model, ckpt_path=case["resume_from"] and f"checkpoints/{case['resume_from']}"
    )
    return events


def places(events, hook):
    return [place for place, event in enumerate(events) if event[1] == hook]


@with_both_classes
@cases("hooks", 12)
def test_order_of_hooks(L, case):
    expected = [
        list(event) for event in case["events"] if not event[1].endswith(("_dataloader", "state_dict"))
    ]
    if case["resume_from"]:
        saving = next(one for one in recorded("hooks")["cases"] if one["name"] == "save" + case["name"][6:])
        trace(L, saving)
    got = trace(L, case)

    if case["resume_from"]:  # No second sanity check, and the counters are there once the file is loaded.
        del expected[places(expected, "on_fit_start")[-1] + 1 : places(expected, "on_train_start")[0]]
        begun = places(expected, "on_train_start")[-1]
        for event in expected[places(expected, "configure_optimizers")[0] : begun + 1]:
            event[2:4] = 0, expected[begun][3]
    if case["name"] in ("val_check_interval_2", "max_steps_4"):  # The last weights are validated.
        del got[places(got, "on_validation_start")[-2] : places(got, "on_validation_end")[-1] + 1]
    if case["name"] == "save_mid_epoch":  # The file follows the model's hook, and the last weights are saved.
        saved = places(expected, "on_save_checkpoint")[0]
        expected.insert(saved, expected.pop(saved + 2))
        last = places(got, "on_save_checkpoint")[-2]
        assert got[last - 1][1] == "on_fit_end"
        del got[last : last + 2]
    assert got == expected


# Stopping


@cases("stopping", 73)
def test_stopping(case):
    def request_stop(trainer, *_):
        trainer.should_stop |= trainer.global_step == case["stop_at_step"]

    def run():
        trainer = trainer_for(
            OURS, case, callbacks=[fulmen.callbacks.LambdaCallback(on_train_batch_end=request_stop)]
        )
        trainer.fit(model)
        return trainer

    model, expected = scripted(OURS, case, case["train_batches"])(), case["expected"]
    if "error" in expected or case["train_batches"] == 0:
        with pytest.raises(fulmen.Error, match="Trainer: |empty"):
            run()
        return
    trainer = run()
    validations = [
        *map(list, zip(expected["validated_at_steps"], expected["validated_after_batches"], strict=True))
    ]
    if case["trainer"].get("accumulate_grad_batches") == 2 and "val_check_interval" in case["trainer"]:
        validations = [[step, 2 * step] for step in (2, 3, 5, 7, 8, 10)]  # Each waits for the optimizer.
    end = [expected["global_step"], expected["batches_run"]]
    if expected["batches_run"] and "limit_val_batches" not in case["trainer"] and validations[-1:] != [end]:
        validations.append(end)  # The last weights are validated.
    assert [trainer.global_step, model.batches_run] == end
    assert trainer.current_epoch == expected["current_epoch"]
    assert model.validations == validations


@with_both_classes
@cases("early_stopping", 27)
def test_early_stopping(L, case):
    results = {one["name"]: one["expected"] for one in recorded("early_stopping")["cases"]}
    results["val_check_interval_1"] = results["val_check_interval_1_explicit"]
    results["min_epochs_then_recovers"] |= {"current_epoch": 8, "global_step": 24, "validations": 8}
    results["min_epochs_then_recovers"] |= {"best_score": 0.03125, "reason": "not_stopped"}
    expected, model = results[case["name"]], scripted(L, case)()
    stopping = L.callbacks.EarlyStopping(**case["early_stopping"])
    trainer = trainer_for(L, case, callbacks=[stopping])
    if "error" in expected:
        with pytest.raises(fulmen.Error, match='nothing logged "absent"'):
            trainer.fit(model)
        return
    trainer.fit(model)
    assert expected | {"best_score": float(expected["best_score"])} == {
        "best_score": stopping.best_score.item(),
        "current_epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "reason": stopping.stopping_reason.name.lower(),
        "stopped_epoch": stopping.stopped_epoch,
        "validations": len(model.validations),
        "wait_count": stopping.wait_count,
    }


# Checkpointing


def expected_files(case, trainer):
    expected = json.loads(json.dumps(case["expected"]).replace("val/acc", "val_acc"))  # Names are flat.
    if last := expected["last_model_path"]:  # It is the latest state.
        by_steps = "every_n_train_steps" in case["checkpoint"]
        expected["files"][last] = {"epoch": 6 if by_steps else 5, "global_step": 18}
        expected["saved_at_steps"] = [4, 8, 12, 16, 18] if by_steps else [3, 6, 9, 12, 15, 18]
    if case["name"] == "every_2_steps_val_metric":  # Each file waits for a score of its own weights.
        files = {f"epoch={n}-step={3 * n + 3}.ckpt": {"epoch": n, "global_step": 3 * n + 3} for n in range(3)}
        expected |= {"files": files, "saved_at_steps": [3, 6, 9], "best_model_path": "epoch=1-step=6.ckpt"}
        expected["best_k_models"] = dict(zip(files, case["val_metrics"]["val_loss"], strict=False))
    if case["checkpoint"].get("save_top_k") != 0 and trainer.global_step not in expected["saved_at_steps"]:
        expected["files"]["last.ckpt"] = {"epoch": trainer.current_epoch, "global_step": trainer.global_step}
        expected["last_model_path"] = "last.ckpt"  # The last weights are saved.
        expected["saved_at_steps"].append(trainer.global_step)
    expected["best_k_models"] = {name: float(score) for name, score in expected["best_k_models"].items()}
    return expected | {
        "best_model_score": expected["best_model_score"] and float(expected["best_model_score"])
    }


def outline(file):
    if file.stat().st_size == 0:
        return {"untouched": True}
    saved = torch.load(file)
    return {"epoch": saved["epoch"], "global_step": saved["global_step"]}


@with_both_classes
@cases("checkpointing", 44)
def test_checkpointing(L, case):
    def run():
        note = L.callbacks.LambdaCallback(
            on_save_checkpoint=lambda trainer, *_: steps.add(trainer.global_step)
        )
        trainer = trainer_for(
            L, case, callbacks=[note, L.callbacks.ModelCheckpoint(folder, **case["checkpoint"])]
        )
        trainer.fit(scripted(L, case)())
        return trainer

    folder, steps = Path("checkpoints"), set()
    folder.mkdir()
    for name in case["existing_files"]:
        (folder / name).touch()
    if "error" in case["expected"] or case["name"] in ("format_unknown_metric", "last_link"):
        with pytest.raises(Exception, match="ModelCheckpoint|train_time_interval"):
            run()
        return
    trainer = run()
    saver = trainer.checkpoint_callback
    got = {
        "best_k_models": {Path(path).name: float(score) for path, score in saver.best_k_models.items()},
        "best_model_path": Path(saver.best_model_path).name or None,
        "best_model_score": None if saver.best_model_score is None else float(saver.best_model_score),
        "files": {file.name: outline(file) for file in folder.iterdir()},
        "last_model_path": Path(saver.last_model_path).name or None,
        "saved_at_steps": sorted(steps),
    }
    assert_same(got, expected_files(case, trainer))


# Training and pruning


def mlp(L, tensors, case):
    class Mlp(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.fc1, self.fc2, self.history = nn.Linear(4, 8), nn.Linear(8, 3), {}
            self.load_state_dict({name: tensors[f"initial/{name}"] for name in self.state_dict()})

        def keep(self, **values):
            for name, value in values.items():
                self.history.setdefault(name, []).append(float(value))

        def loss(self, batch):
            return nn.functional.mse_loss(self.fc2(self.fc1(batch[0]).tanh()), batch[1])

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("train_loss", loss, on_step=True, on_epoch=True)
            self.keep(batch_loss=loss.detach())
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch))

        def on_before_optimizer_step(self, optimizer):
            group = optimizer.param_groups[0]
            self.keep(step_lr=group["lr"], step_momentum=group.get("betas", [group.get("momentum")])[0])
            self.keep(step_grad_norm=math.hypot(*(weight.grad.norm() for weight in self.parameters())))

        def on_train_epoch_end(self):
            metrics = self.trainer.callback_metrics
            self.keep(epoch_train_loss=metrics["train_loss_epoch"], epoch_val_loss=metrics["val_loss"])

        def configure_optimizers(self):
            optimizer = getattr(torch.optim, case["optimizer"]["type"])(
                self.parameters(), **case["optimizer"]["args"]
            )
            if not (timing := dict(case.get("scheduler") or {})):
                return optimizer
            scheduler = getattr(torch.optim.lr_scheduler, timing.pop("type"))(optimizer, **timing.pop("args"))
            return [optimizer], [timing | {"scheduler": scheduler}]

        def train_dataloader(self):
            return DataLoader(TensorDataset(tensors["data/x"], tensors["data/y"]), 12)

        def val_dataloader(self):
            return DataLoader(TensorDataset(tensors["data/x"], tensors["data/y"]), 24)

    return Mlp()


def final(tensors, case, model):
    return {name: tensors[f"final/{case['name']}/{name}"] for name in model.state_dict()}


def replay_training(L, case, **options):
    """Returns the weights."""
    tensors = load_file(FOLDER / "training.safetensors") | load_file(FOLDER / "corrected.safetensors")
    model, logger, callbacks = mlp(L, tensors, case), recorder(L), []
    if "checkpoint" in case:
        callbacks.append(L.callbacks.ModelCheckpoint("checkpoints", **case["checkpoint"]))
    if "early_stopping" in case:
        callbacks.append(L.callbacks.EarlyStopping(**case["early_stopping"]))
    trainer = trainer_for(L, case, logger=logger, callbacks=callbacks, **options)
    trainer.fit(model, ckpt_path=FOLDER / case["resume_from"] if "resume_from" in case else None)
    if not L.is_real:
        expected = case["expected"] | recorded("corrected").get(case["name"], {})
        got = model.history | {"current_epoch": trainer.current_epoch, "global_step": trainer.global_step}
        assert_same(got | ({"logger_rows": logger.rows} if "logger_rows" in expected else {}), expected, 1e-5)
        assert_same(model.state_dict(), final(tensors, case, model), 1e-5)
    return model.state_dict()


@cases("training", 19)
def test_training(case):
    replay_training(OURS, case, fused_optimizers=True, tuned_kernels=True)
    weights = replay_training(OURS, case)
    if case["name"] not in recorded("corrected"):  # The recording may come from another kind of processor.
        assert_same(weights, replay_training(LIGHTNING, case))


@with_both_classes
@cases("training", 2, "resume")
def test_resuming_the_recorded_checkpoint(L, case):
    replay_training(L, case)


@with_both_classes
@cases("pruning", 10)
def test_pruning(L, case):
    """Fulmen rewinds the weights when training goes on, so there is one more batch to look from."""

    def look(trainer, model, batch, batch_idx):
        if batch_idx == 0:
            seen.append({name: weight.clone() for name, weight in model.state_dict().items()})

    tensors, seen = load_file(FOLDER / "pruning.safetensors"), []
    model = mlp(L, tensors, {"optimizer": {"type": "SGD", "args": {"lr": case["lr"]}}})
    callbacks = [
        L.callbacks.ModelPruning(**case["pruning"]),
        L.callbacks.LambdaCallback(on_train_batch_start=look),
    ]
    L.Trainer(max_steps=6 * case["rounds"] + 1, callbacks=callbacks).fit(model)
    for number, zeros in enumerate(case["expected"]["zeros_after_round"], start=1):
        for name in zeros:
            assert torch.equal(
                seen[number][name] != 0, tensors[f"mask/{case['name']}/{number}/{name}"].bool()
            )
    assert_same(seen[-1], final(tensors, case, model), 1e-5)
