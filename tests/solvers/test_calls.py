"""The C API's derivatives, graphs and built-in models, called through ctypes and compared with PyTorch."""

import copy
import ctypes
from pathlib import Path

import fulmen_export
import numpy
import pytest
import torch
from jobs import BUILD, FULMEN, Job
from torch import nn
from torch.autograd.functional import jacobian, vjp

LIBRARY = ctypes.CDLL(BUILD / "src/frontends/c/libfulmen_c.so")
LIBRARY.fulmen_last_error.restype = ctypes.c_char_p
SIZES = ctypes.POINTER(ctypes.c_int64)
TYPES = {torch.float32: 1, torch.float64: 2, torch.int64: 6}
SGD = "optimizer: {name: SGD, lr: 0.1}\n"


class Array(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("dimensions", ctypes.c_int32),
        ("shape", SIZES),
        ("strides", SIZES),
    )


def described(tensor):
    shape, strides = ((ctypes.c_int64 * tensor.dim())(*sizes) for sizes in (tensor.shape, tensor.stride()))
    return Array(tensor.data_ptr(), TYPES[tensor.dtype], tensor.dim(), shape, strides)


def check(status):
    if status != 0:
        raise RuntimeError(f"{status} {LIBRARY.fulmen_last_error().decode()}")


class Trainer:
    def __init__(self, config):
        quiet = "trainer: {accelerator: cpu, enable_model_summary: false, enable_progress_bar: false}\n"
        Path("config.yaml").write_text(f"seed: 0\n{quiet}{config}")
        self.handle = ctypes.c_void_p()
        check(LIBRARY.fulmen_create(ctypes.byref(self.handle), b"config.yaml", None, None))

    def __del__(self):
        LIBRARY.fulmen_destroy(self.handle)

    def call(self, name, *arguments):
        """A list of tensors stands for two arguments."""
        given = []
        for argument in arguments:
            if isinstance(argument, list):
                given += [(Array * len(argument))(*map(described, argument)), ctypes.c_size_t(len(argument))]
            else:
                given.append(argument)
        check(getattr(LIBRARY, f"fulmen_{name}")(self.handle, *given))

    def results(self, name, *arguments, like):
        arrays = [torch.full_like(tensor, torch.nan).detach() for tensor in like]
        self.call(name, *arguments, arrays)
        return arrays

    def loss(self, name, inputs, targets):
        loss = ctypes.c_double()
        self.call(name, inputs, targets, ctypes.byref(loss))
        return loss.value

    def weights(self):
        self.call("save", b"now.ckpt")
        return torch.load("now.ckpt")["state_dict"]


def expect(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


def descend(model, loss):
    model.zero_grad()
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Column(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(2, 4, 3, padding=1), nn.BatchNorm1d(4), nn.SiLU())
        self.kinds, self.head = nn.Embedding(3, 4), nn.Linear(20, 2)

    def forward(self, profile, kind, surface):
        hidden = self.layers(profile) * self.kinds(kind).unsqueeze(2) + surface.view(-1, 1, 1).square()
        return hidden, self.head(hidden.flatten(1))


def columns(count):
    return [torch.randn(count, 2, 5), torch.randint(3, (count,)), torch.randn(count)]


@pytest.mark.parametrize("more", ["", "trainer.compile: true\nmodel.recompute: [layers]\n"])
def test_pairs_gradients_and_jacobians_are_pytorchs(more):
    model = Column()
    fulmen_export.export(model, tuple(columns(4)), "net.pt2")
    trainer = Trainer(f"model.file: net.pt2\n{SGD}{more}")
    for count in (6, 3, 7):
        x = columns(count)
        outputs = model.train()(*x)
        expect(trainer.results("forward", x, like=outputs), list(outputs))
        dy = [0.1 * torch.randn_like(output) for output in outputs]
        trainer.call("backward", dy)
        descend(model, sum((y * gradient).sum() for y, gradient in zip(outputs, dy, strict=True)))
        expect(trainer.weights(), dict(model.state_dict()))

        def of_reals(profile, surface, kind=x[1]):
            return model.eval()(profile, kind, surface)

        skipped = torch.empty(0)
        of_profile, of_surface = vjp(of_reals, (x[0], x[2]), tuple(dy))[1]
        expected = [of_profile, skipped, of_surface]
        expect(trainer.results("input_gradient", x, dy, like=expected), expected)
        for output, whole in enumerate(jacobian(of_reals, (x[0], x[2]))):
            own = [matrix.diagonal(0, 0, outputs[output].dim()).movedim(-1, 0) for matrix in whole]
            expected = [own[0], skipped, own[1]]
            expect(trainer.results("jacobian", x, ctypes.c_size_t(output), like=expected), expected)
    with pytest.raises(RuntimeError, match="1 input_gradient: .* number 2: that input is int64"):
        trainer.results("input_gradient", x, dy, like=[x[0], x[2]])


def test_a_standardized_mlp_needs_no_file_and_answers_in_the_users_units():
    trainer = Trainer(f"model: {{mlp: [8], activation: tanh, loss: mse, standardize: true}}\n{SGD}")
    x = torch.randn(20, 3).double() * torch.tensor([1e-4, 1, 1e3]) + torch.tensor([0, 280, 1e5])
    y = torch.randn(20, 2).double() * torch.tensor([1e-6, 50]) + 3
    for call, arrays in (
        ("step", ([x * 1e6], [y.log().log()], None)),
        ("forward", ([x * 1e6], [y[:, :1], y])),
    ):
        with pytest.raises(RuntimeError, match=f"^1 {call}"):  # It must settle neither sizes nor scales.
            trainer.call(call, *arrays)
    trainer.loss("step", [x], [y])
    net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    net.load_state_dict(trainer.weights())

    def model(given):
        output = net(((given - x.mean(0)) / x.std(0, correction=0)).float())
        return output.double() * y.std(0, correction=0) + y.mean(0)

    later, dy = x[:5] * 1.0001, torch.randn(5, 2).double()
    gradient, matrix = vjp(model, later, dy)[1], jacobian(model, later).diagonal(0, 0, 2).movedim(-1, 0)
    for ours, theirs in (
        (trainer.results("predict", [later], like=[dy]), model(later)),
        (trainer.results("input_gradient", [later], [dy], like=[later]), gradient),
        (trainer.results("jacobian", [later], ctypes.c_size_t(0), like=[matrix]), matrix),
    ):
        torch.testing.assert_close(ours[0], theirs, atol=0, rtol=1e-3)
    trainer.results("forward", [later], like=[dy])
    trainer.call("backward", [dy / 50])
    descend(net, (model(later) * dy / 50).sum())
    expect(trainer.weights(), dict(net.state_dict()))
    assert trainer.loss("step", [x], [y]) == pytest.approx((model(x) - y).square().mean().item(), rel=1e-5)


class Stepping(nn.Linear):
    """Its second column has small values, and belongs to a neighbour too."""

    def forward(self, x, dt):
        large, small = super().forward(x * (1 + dt)).split(1, 1)
        return torch.cat([1e2 * large, 1e-4 * (small + small.roll(1, 0))], 1), x.detach()


def test_a_derivative_that_would_be_wrong_is_refused():
    x = [torch.randn(2, 3), torch.tensor(0.1)]
    fulmen_export.export(Stepping(3, 2), tuple(x), "net.pt2")
    trainer = Trainer("model: {file: net.pt2, loss: mse, standardize: true}")
    y = torch.randn(2, 2)
    trainer.loss("step", x, [y])
    with pytest.raises(RuntimeError, match="depends on another's input"):
        trainer.results("jacobian", x, ctypes.c_size_t(0), like=[torch.ones(2, 2, 3)])
    trainer.results("input_gradient", x, [y, 0 * x[0]], like=x)
    with pytest.raises(RuntimeError, match='"output_1" has no derivative'):
        trainer.results("input_gradient", x, [y, x[0]], like=x)


class Mesh(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.update = nn.Linear(3, 4), nn.Linear(4, 1)

    def forward(self, edges, nodes):
        messages = self.message(nodes[edges[:, 0]]).tanh()
        return self.update(messages.new_zeros(nodes.size(0), 4).index_add(0, edges[:, 1], messages)), messages


def graph(nodes, edges):
    return [torch.randint(nodes, (edges, 2)), torch.randn(nodes, 3)]


def test_a_graphs_arrays_differ_in_length_and_its_targets_count():
    model = Mesh()
    fulmen_export.export(model, tuple(graph(8, 20)), "net.pt2")
    trainer = Trainer(f"model: {{file: net.pt2, loss: mse}}\ntrainer.accumulate_grad_batches: 2\n{SGD}")
    graphs, targets = [graph(8, 20), graph(13, 5)], [torch.randn(8, 1), torch.randn(13, 1)]
    for x, y in zip(graphs, targets, strict=True):
        assert trainer.loss("step", x, [y]) == pytest.approx(nn.functional.mse_loss(model(*x)[0], y).item())
    descend(model, nn.functional.mse_loss(torch.cat([model(*x)[0] for x in graphs]), torch.cat(targets)))
    expect(trainer.weights(), dict(model.state_dict()))
    for x in (graph(9, 30), graph(4, 0)):
        expect(trainer.results("predict", x, like=model(*x)), list(model(*x)))
    with pytest.raises(RuntimeError, match=r"1 step: the model gives float32\[8, 1\] for a target of"):
        trainer.loss("step", graphs[0], targets[1:])
    with pytest.raises(RuntimeError, match="1 step: the targets have different lengths"):
        trainer.loss("step", graphs[0], [targets[0], torch.ones(20, 4)])
    with pytest.raises(RuntimeError, match="1 jacobian: one sample's output depends on another's"):
        trainer.results("jacobian", graphs[0], ctypes.c_size_t(0), like=[torch.empty(0), torch.ones(8, 1, 3)])


class OwnLoss(nn.Module):
    def __init__(self, peeks=False):
        super().__init__()
        self.net, self.peeks = nn.Linear(3, 2), peeks

    def forward(self, x, target):
        guess = self.net(x)
        if self.peeks:
            guess[:, :1].add_(target[:, :1])
        return nn.functional.huber_loss(guess, target), guess.view(target.size(0), 2)


def test_a_model_that_returns_its_loss_predicts_from_its_file_without_a_target():
    model, x = OwnLoss(), torch.randn(5, 3)
    fulmen_export.export(model, (x, torch.ones(5, 2)), "net.pt2")
    expected = model.net(x)
    for config in ("model: {file: net.pt2}", "model: {file: net.pt2, loss: output}"):
        trainer = Trainer(f"predict_only: true\n{config}")
        for rows in (slice(1), slice(5)):
            expect(trainer.results("predict", [x[rows]], like=[expected[rows]]), [expected[rows]])
        expect(trainer.results("input_gradient", [x], [expected], like=[x]), [expected @ model.net.weight])
    assert not Path("runs").exists()
    numpy.savez("new.npz", x=x)
    Job(FULMEN, "predict", "--model.file=net.pt2", "--model.loss=output", "--data.predict=new.npz").succeed()
    expect(torch.from_numpy(numpy.load("predictions.npz")["output"]), expected)

    fulmen_export.export(OwnLoss(peeks=True), (x, torch.ones(5, 2)), "net.pt2")
    with pytest.raises(RuntimeError, match='1 predict: the model takes "target" too'):
        Trainer("predict_only: true\nmodel.file: net.pt2").results("predict", [x], like=[expected])


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.randn_like(x)


def test_a_model_that_draws_in_evaluation_has_numbers_of_its_own():
    fulmen_export.export(Noisy(3, 3), (torch.ones(2, 3),), "net.pt2")
    x, draws, before = torch.ones(1, 3), [], torch.get_rng_state()
    for _ in range(2):
        trainer = Trainer("predict_only: true\nmodel.file: net.pt2")
        draws.append([trainer.results("predict", [x], like=[x])[0].tolist() for _ in range(2)])
    assert draws[0] == draws[1] and draws[0][0] != draws[0][1]
    assert torch.equal(torch.get_rng_state(), before)


class ForceField(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(3, 8), nn.SiLU(), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, places):
        places = places.detach().requires_grad_()
        energy = self.energy(places)
        slope = torch.autograd.grad([energy.sum()], [places], create_graph=self.training)[0]
        assert slope is not None
        return -slope, energy


class Heat(nn.Module):
    """A physics-informed network, with a second derivative."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, points):
        u = self.net(points.requires_grad_())
        (first,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        (second,) = torch.autograd.grad(first[:, 1].sum(), points, create_graph=True)
        return (first - second * u.detach(),)


@pytest.mark.parametrize(
    ("kind", "more"), [(ForceField, ""), (Heat, ""), (Heat, "trainer.compile: true"), (ForceField, "script")]
)
def test_a_model_that_differentiates_within_forward_trains_and_validates(kind, more):
    model = kind()
    config = f"model: {{file: net.pt2, loss: mse}}\n{SGD}{more}"
    if more == "script":
        torch.jit.script(copy.deepcopy(model)).save("net.pt")
        config = f"model: {{file: net.pt, loss: mse, torchscript: true}}\n{SGD}"
        with pytest.raises(RuntimeError, match="gradients_in_evaluation"):
            Trainer(config).loss("validate", [torch.ones(2, 3)], [torch.ones(2, 3)])
        config += "trainer.gradients_in_evaluation: true"
    else:
        fulmen_export.export(model, (torch.randn(3, 3),), "net.pt2")
    trainer = Trainer(config)
    for count in (5, 1, 8):
        x, y = torch.randn(count, 3), torch.randn(count, 3)
        trainer.loss("step", [x], [y])
        descend(model, nn.functional.mse_loss(model.train()(x.clone())[0], y))
        expect(trainer.weights(), dict(model.state_dict()))
        expected = model.eval()(x.clone())[0]
        expect(trainer.results("predict", [x], like=[y]), [expected])
        assert trainer.loss("validate", [x], [y]) == pytest.approx(
            (expected - y).square().mean().item(), 1e-5
        )


class Branching(Heat):
    def forward(self, points):
        return super().forward(2 * points if points.size(0) > 10 else points)


def test_a_traced_derivative_is_refused_at_a_size_for_which_it_does_not_hold():
    fulmen_export.export(Branching(), (torch.randn(3, 3),), "net.pt2")
    trainer = Trainer("predict_only: true\nmodel.file: net.pt2")
    trainer.results("predict", [torch.ones(10, 3)], like=[torch.ones(10, 3)])
    with pytest.raises(RuntimeError, match="must be at most 10"):
        trainer.results("predict", [torch.ones(11, 3)], like=[torch.ones(11, 3)])


def test_a_solvers_run_is_exported_and_then_needs_no_config():
    x = 300 + torch.randn(16, 3)
    y = 5 * x[:, :2]
    more = f"trainer.remote_dir: file://{Path.cwd()}/remote\nreplay: {{capacity: 20}}\n"
    trainer = Trainer(f"model: {{mlp: [8], activation: tanh, loss: mse, standardize: true}}\n{SGD}{more}")
    for _ in range(5):
        trainer.loss("step", [x], [y])
    [expected] = trainer.results("predict", [x], like=[y])
    trainer.call("finish")
    assert list(Path("remote").rglob("last.ckpt"))
    Job(FULMEN, "export", "--config=runs/version_0/config.yaml", "--output=trained.pt2").succeed()
    model = torch.export.load("trained.pt2").module()
    torch.testing.assert_close(model(x), expected)

    LIBRARY.fulmen_destroy(trainer.handle)
    check(LIBRARY.fulmen_create(ctypes.byref(trainer.handle), b"trained.pt2", None, None))
    torch.testing.assert_close(trainer.results("predict", [x], like=[y]), [expected])
    gradient = trainer.results("input_gradient", [x], [torch.ones_like(y)], like=[x])
    torch.testing.assert_close(gradient, [vjp(model, x, torch.ones_like(y))[1]])
