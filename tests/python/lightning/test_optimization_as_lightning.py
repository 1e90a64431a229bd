"""Optimizers, schedulers and the hooks round them give Lightning's weights, bit for bit."""

import fulmen
import pytest
import torch
from beside_lightning import (
    LIGHTNING,
    OURS,
    assert_as_in_lightning,
    assert_same,
    fit,
    net,
    outcome,
    with_all_classes,
    with_both_classes,
)
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

OPTIMIZERS = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
]


def with_optimizer(L, kind):
    if kind is optim.SparseAdam:

        def loss(self, batch):
            rows = nn.functional.embedding((batch[0][:, 0] > 0).long(), self.head.weight, sparse=True)
            return (rows[:, :3] - batch[1]).square().mean()

        return net(L, loss=loss, configure_optimizers=lambda self: kind([self.head.weight]))()
    options = {"max_iter": 3, "line_search_fn": "strong_wolfe"} if kind is optim.LBFGS else {}
    return net(
        L, configure_optimizers=lambda self: kind([self.backbone.weight, self.head.weight], 0.02, **options)
    )()


@pytest.mark.parametrize("kind", OPTIMIZERS, ids=lambda kind: kind.__name__)
def test_every_optimizer_of_torch_trains_and_resumes(kind):
    expected = outcome(LIGHTNING, with_optimizer(LIGHTNING, kind))["weights"]
    assert_same(outcome(OURS, with_optimizer(OURS, kind))["weights"], expected)
    fit(OURS, with_optimizer(OURS, kind), max_epochs=1).save_checkpoint("one.ckpt")
    assert_same(outcome(OURS, with_optimizer(OURS, kind), ckpt_path="one.ckpt")["weights"], expected)


FUSED = {
    "adam": lambda groups: optim.Adam(groups, 0.01, betas=(0.8, 0.9), weight_decay=0.1),
    "adam_amsgrad": lambda groups: optim.Adam(groups, 0.01, amsgrad=True),
    "adam_maximize": lambda groups: optim.Adam(groups, 0.01, maximize=True),
    "adam_decoupled": lambda groups: optim.Adam(groups, 0.01, weight_decay=0.1, decoupled_weight_decay=True),
    "adam_tensor_rate": lambda groups: optim.Adam(groups, torch.tensor(0.01)),
    "adamw": lambda groups: optim.AdamW(groups, 0.01, weight_decay=0.3),
    "sgd": lambda groups: optim.SGD(groups, 0.1),
    "sgd_dampened": lambda groups: optim.SGD(groups, 0.1, momentum=0.9, dampening=0.5),
    "sgd_nesterov": lambda groups: optim.SGD(groups, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
}


@pytest.mark.parametrize("name", FUSED)
def test_fused_steps_are_torchs_to_rounding(name):
    def configure_optimizers(self):
        optimizer = FUSED[name](
            [{"params": self.backbone.parameters(), "lr": 0.03}, {"params": self.head.parameters()}]
        )
        return [optimizer], [{"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    def program(L):
        model = net(L, configure_optimizers=configure_optimizers)()
        trainer = fit(L, model, **({} if L.is_real else {"fused_optimizers": True, "tuned_kernels": True}))
        return model.state_dict(), trainer.optimizers[0].state_dict()["state"]

    assert_as_in_lightning(OURS, program, 2e-6)


def test_hooks_on_an_optimizer_see_each_fused_step():
    def configure_optimizers(self):
        optimizer = optim.Adam(self.parameters())
        optimizer.register_step_post_hook(lambda *_: self.seen.append(self.global_step))
        return optimizer

    model = net(OURS, configure_optimizers=configure_optimizers)()
    assert outcome(OURS, model, fused_optimizers=True)["seen"] == list(range(9))


def decay(optimizer):
    return schedulers.StepLR(optimizer, 1, 0.5)


def by_step(scheduler):
    return [scheduler.optimizer], [{"scheduler": scheduler, "interval": "step"}]


def plateau(optimizer):
    return schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)


FORMS = {
    "optimizer": lambda o: o,
    "list": lambda o: [o],
    "tuple": lambda o: (o,),
    "two_lists": lambda o: ([o], [decay(o)]),
    "list_and_scheduler": lambda o: ([o], decay(o)),
    "no_schedulers": lambda o: ([o], []),
    "dictionary": lambda o: {"optimizer": o},
    "with_scheduler": lambda o: {"optimizer": o, "lr_scheduler": decay(o)},
    "dictionaries": lambda o: ({"optimizer": o, "lr_scheduler": {"scheduler": decay(o), "frequency": 2}},),
    "monitor_beside": lambda o: {"optimizer": o, "lr_scheduler": plateau(o), "monitor": "val_loss"},
    "monitor_within": lambda o: ([o], [{"scheduler": plateau(o), "monitor": "train_loss_epoch"}]),
    "not_strict": lambda o: ([o], [{"scheduler": plateau(o), "monitor": "absent", "strict": False}]),
    "several": lambda o: ([o], [decay(o), {"scheduler": schedulers.LinearLR(o), "interval": "step"}]),
    "chained": lambda o: by_step(schedulers.ChainedScheduler([decay(o), schedulers.ConstantLR(o)])),
    "cyclic": lambda o: by_step(schedulers.CyclicLR(o, 0.01, 0.1, 2)),
    "lambda": lambda o: by_step(schedulers.LambdaLR(o, lambda step: 1 / (1 + step))),
    "multi_step": lambda o: by_step(schedulers.MultiStepLR(o, [2, 5])),
    "one_cycle": lambda o: by_step(schedulers.OneCycleLR(o, 0.1, total_steps=9)),
    "restarts": lambda o: by_step(schedulers.CosineAnnealingWarmRestarts(o, 2, 2)),
    "sequential": lambda o: by_step(
        schedulers.SequentialLR(o, [schedulers.LinearLR(o, 0.1), schedulers.CosineAnnealingLR(o, 5)], [4])
    ),
}


def with_form(L, form):
    return net(
        L,
        configure_optimizers=lambda self: FORMS[form](optim.Adam(self.parameters(), 0.05)),
        on_before_optimizer_step=lambda self, optimizer: self.seen.append(optimizer.param_groups[0]["lr"]),
    )()


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_configure_optimizers_train_and_resume(form):
    whole = assert_as_in_lightning(OURS, lambda L: outcome(L, with_form(L, form)))
    saver = fulmen.callbacks.ModelCheckpoint("saved", "{step}", save_top_k=-1)
    fit(OURS, with_form(OURS, form), callbacks=[saver])
    resumed = outcome(OURS, with_form(OURS, form), ckpt_path="saved/step=3.ckpt")
    assert_same(resumed, whole | {"seen": whole["seen"][3:]})


@with_both_classes
def test_a_fit_without_an_optimizer_gathers_statistics(L):
    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            self.head.bias += batch[1].mean(0)
        return torch.tensor(0.0, requires_grad=True)

    def program(L):
        model = net(L, training_step=training_step, configure_optimizers=lambda self: None)()
        result = outcome(L, model, enable_checkpointing=True)
        return (
            result,
            model.global_step,
            torch.load(model.trainer.checkpoint_callback.best_model_path)["state_dict"],
        )

    assert_as_in_lightning(L, program)


@pytest.mark.parametrize(
    ("form", "words"),
    [
        (lambda o: None, "None, but backbone.weight has a gradient"),
        (lambda o: "adam", "'adam' is no optimizer"),
        (lambda o: {"optimizer": o, "interval": "step"}, "interval"),
        (lambda o: ([o], [plateau(o)]), "monitor"),
        (lambda o: ([o], [{"scheduler": plateau(o), "monitor": "absent"}]), "absent"),
        (lambda o: ([o], [{"scheduler": decay(o), "interval": "batch"}]), "'batch'"),
        (lambda o: ([o], [decay(optim.SGD([torch.ones(1)]))]), "not among"),
        (lambda o: [o, optim.SGD(o.param_groups[0]["params"])], "automatic_optimization"),
    ],
)
def test_wrong_forms_are_refused(form, words):
    model = net(OURS, configure_optimizers=lambda self: form(optim.Adam(self.parameters())))()
    with pytest.raises(fulmen.Error, match=words):
        fit(OURS, model)


class SignDescent(optim.Optimizer):
    """As many third-party optimizers do, it runs the closure if it gets one."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self, closure=None):
        loss = closure() if closure else None
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                weight -= 0.01 * weight.grad.sign() * loss


def warm_up(self, epoch, batch_idx, optimizer, optimizer_closure):
    optimizer.param_groups[0]["lr"] = 0.01 * (1 + self.global_step)
    optimizer.step(closure=optimizer_closure)
    self.seen.append((epoch, batch_idx))


def step_after_closure(self, epoch, batch_idx, optimizer, optimizer_closure):
    optimizer_closure()
    optimizer.step()


def halve_gradients(self, epoch, batch_idx, optimizer):
    self.seen.append((epoch, batch_idx))
    for weight in self.parameters():
        if weight.grad is not None:
            weight.grad *= 0.5


def clip_later(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
    self.seen.append(gradient_clip_val)
    if self.current_epoch > 0:
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)


class ByEpoch:
    """A scheduler that is none of torch's, as timm has them."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self, epoch):
        self.optimizer.param_groups[0]["lr"] = 0.1 / (2 + epoch)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def with_own_scheduler(self):
    optimizer = optim.SGD(self.parameters(), 0.1)
    return [optimizer], [ByEpoch(optimizer)]


def note_gradient(self, *_):
    self.seen.append(None if self.head.bias.grad is None else self.head.bias.grad.clone())


OVERRIDES = {
    "optimizer_step": ({"optimizer_step": warm_up}, {}),
    "optimizer_step_accumulating": ({"optimizer_step": warm_up}, {"accumulate_grad_batches": 3}),
    "closure_then_step": ({"optimizer_step": step_after_closure}, {}),
    "optimizer_zero_grad": ({"optimizer_zero_grad": halve_gradients}, {"limit_val_batches": 0}),
    "clipping": ({"configure_gradient_clipping": clip_later}, {"gradient_clip_val": 0.1}),
    "clipping_by_own_limit": (
        {
            "configure_gradient_clipping": lambda self, optimizer, *_, **__: self.clip_gradients(
                optimizer, 0.01, "value"
            )
        },
        {},
    ),
    "lr_scheduler_step": (
        {
            "configure_optimizers": with_own_scheduler,
            "lr_scheduler_step": lambda self, scheduler, metric: scheduler.step(epoch=self.current_epoch),
        },
        {},
    ),
    "own_optimizer": ({"configure_optimizers": lambda self: SignDescent(self.parameters())}, {}),
    "gradients_in_hooks": (
        dict.fromkeys(("on_after_backward", "on_before_optimizer_step", "on_train_batch_end"), note_gradient),
        {"gradient_clip_val": 0.1},
    ),
    "skipped_batch": ({"training_step": lambda self, batch, i: None if i == 1 else self.loss(batch)}, {}),
    "dictionary_with_loss": (
        {
            "training_step": lambda self, batch, i: {"loss": self.loss(batch), "more": i},
            "on_train_batch_end": lambda self, outputs, batch, i: self.seen.append(outputs),
        },
        {},
    ),
}


@with_both_classes
@pytest.mark.parametrize("name", OVERRIDES)
def test_overridden_hooks_of_optimization(L, name):
    members, options = OVERRIDES[name]
    tolerance = 1e-6 if "accumulate_grad_batches" in options else 0  # The shares are rounded differently.
    assert_as_in_lightning(L, lambda L: outcome(L, net(L, **members)(), **options), tolerance)


def manual(L, training_step, configure_optimizers):
    class Manual(net(L, training_step=training_step, configure_optimizers=configure_optimizers)):
        def __init__(self):
            super().__init__()
            self.critic = nn.Linear(3, 1)
            self.automatic_optimization = False

    return Manual()


def adversarial_step(self, batch, batch_idx):
    of_generator, of_critic = self.optimizers()
    self.toggle_optimizer(of_generator)
    loss = nn.functional.softplus(-self.critic(self(batch[0]))).mean()
    self.manual_backward(loss)
    self.seen.append(self.critic.weight.grad is None)
    self.clip_gradients(of_generator, 0.05, "norm")
    of_generator.step()
    of_generator.zero_grad()
    self.untoggle_optimizer(of_generator)
    with self.toggled_optimizer(of_critic):
        self.manual_backward((self.critic(self(batch[0])) - self.critic(batch[1])).mean())
        of_critic.step()
        of_critic.zero_grad()
    self.log("generator_loss", loss, on_epoch=True)
    if self.trainer.is_last_batch:
        self.lr_schedulers().step()


def two_optimizers(self):
    of_generator = optim.Adam([*self.backbone.parameters(), *self.head.parameters()], 0.01)
    return [of_generator, optim.SGD(self.critic.parameters(), 0.1, momentum=0.5)], [decay(of_generator)]


def closure_step(self, batch, batch_idx):
    def closure():
        self.optimizers().zero_grad()
        self.manual_backward(loss := self.loss(batch))
        return loss

    self.seen.append(self.optimizers().step(closure=closure).detach())


def accumulating_step(self, batch, batch_idx):
    optimizer = self.optimizers()
    with optimizer.toggle_model(sync_grad=batch_idx == 2):
        loss = self.loss(batch)
        self.manual_backward(loss, retain_graph=True)
        self.manual_backward(loss.square())
    if batch_idx == 2:
        optimizer.step()
        optimizer.zero_grad()
    return {"loss": loss}


def plain_step(self, batch, batch_idx):
    optimizer = self.optimizers(use_pl_optimizer=False)
    optimizer.zero_grad()
    self.loss(batch).backward()
    optimizer.step()


MANUAL = {
    "adversarial": (adversarial_step, two_optimizers),
    "closure": (closure_step, lambda self: optim.LBFGS(self.parameters(), 0.1, max_iter=3)),
    "accumulating": (accumulating_step, lambda self: optim.Adam(self.parameters(), 0.01)),
    "plain_torch": (plain_step, lambda self: optim.Adam(self.parameters(), 0.01)),
}


@with_all_classes
@pytest.mark.parametrize("name", MANUAL)
def test_manual_optimization(L, name):
    assert_as_in_lightning(L, lambda L: outcome(L, manual(L, *MANUAL[name])))


@pytest.mark.parametrize("name", MANUAL)
def test_manual_optimization_is_saved_and_resumes(name):
    whole = outcome(LIGHTNING, manual(LIGHTNING, *MANUAL[name]))
    fit(OURS, manual(OURS, *MANUAL[name]), max_epochs=1, enable_checkpointing=True)
    resumed = outcome(OURS, model := manual(OURS, *MANUAL[name]), ckpt_path="last", enable_checkpointing=True)
    assert_same(resumed["weights"], whole["weights"])
    assert_same(torch.load(model.trainer.checkpoint_callback.best_model_path)["state_dict"], whole["weights"])


def test_an_own_backward_is_refused_only_if_it_would_be_called():
    def fit_with(name):
        model = manual(OURS, *MANUAL[name])
        model.backward = print
        return fit(OURS, model)

    assert fit_with("plain_torch").current_epoch == 3
    with pytest.raises(fulmen.Error, match="overrides backward"):
        fit_with("accumulating")


@with_both_classes
def test_estimated_stepping_batches(L):
    def configure_optimizers(self):
        self.seen.append(self.trainer.estimated_stepping_batches)
        return optim.SGD(self.parameters(), 0.1)

    def program(L):
        return outcome(L, net(L, configure_optimizers=configure_optimizers)(), accumulate_grad_batches=2)[
            "seen"
        ]

    assert assert_as_in_lightning(L, program) == [6]


def test_the_trainer_shows_the_accumulation_that_is_in_force():
    def on_train_start(self):
        self.seen.append(self.trainer.accumulate_grad_batches)
        self.trainer.accumulate_grad_batches = 3

    def on_train_end(self):
        self.seen.append((self.trainer.accumulate_grad_batches, self.global_step))

    model = net(OURS, on_train_start=on_train_start, on_train_end=on_train_end)()
    trainer = fit(OURS, model)
    trainer.save_checkpoint("end.ckpt")
    assert trainer.accumulate_grad_batches == 1
    fit(OURS, model, ckpt_path="end.ckpt", max_epochs=4)
    assert model.seen == [1, (3, 3), 3, (3, 4)]
