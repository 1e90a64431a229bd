"""Models from files, against the same models in PyTorch."""

import copy

import fulmen_export
import pytest
import torch
from architectures import ARCHITECTURES, Call, Reverse, Untouched, images, rows, vision
from jobs import BUILD, Job
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint


def export(model, inputs, path="net.pt2", decompose=False, checked=False):
    example = inputs(3, 6)
    shapes = torch.export.ShapesCollection()
    for tensor, other in zip(example, inputs(4, 8), strict=True):
        varying = [i for i in range(tensor.dim()) if tensor.shape[i] != other.shape[i]]
        shapes[tensor] = dict.fromkeys(varying, torch.export.Dim.DYNAMIC)
    if checked:
        return fulmen_export.export(model, example, path, dynamic_shapes=shapes)
    program = torch.export.export(copy.deepcopy(model), tuple(example), dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions({}) if decompose else program, path)


def in_pytorch(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    result = {}
    for step in range(10):
        torch.manual_seed(step)
        outputs = [torch.as_tensor(leaf) for leaf in tree_leaves(model(*inputs)) if leaf is not None]
        optimizer.zero_grad()
        sum(
            (output.sin().mean() for output in outputs if output.is_floating_point()), torch.zeros(())
        ).backward()
        if step == 0:
            named = model.named_parameters(remove_duplicate=False)
            result["outputs"] = [output.detach().clone() for output in outputs]
            result["gradients"] = {
                name: value.grad.clone() for name, value in named if value.grad is not None
            }
        optimizer.step()
    return result | {"state": dict(model.state_dict())}


def compare(model, inputs, training, file="net.pt2", tolerance=1e-5, **options):
    """Returns Fulmen's messages."""
    options = {
        "compile": False,
        "derive_evaluation": True,
        "evaluation_file": "",
        "recompute": [],
        "type": "float32",
    } | options
    dtype = getattr(torch, options["type"])
    given = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in inputs(5, 9)]
    torch.save({"inputs": given, "training": training, **options}, "case.pt")
    job = Job(BUILD / "tests/exported_steps", file, "case.pt", "result.pt").succeed()
    model = copy.deepcopy(model).train(training)
    expected = in_pytorch(model if dtype == torch.float32 else model.to(dtype), given)
    result = torch.load("result.pt")
    torch.testing.assert_close(result, expected, atol=tolerance, rtol=tolerance, check_stride=False)
    assert list(result["state"]) == list(expected["state"])
    assert any(gradient.any() for gradient in result["gradients"].values())
    model.load_state_dict(result["state"])
    return job.err


def make(name):
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name]()
    return model.train(), inputs


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_outputs_gradients_and_ten_steps_are_pytorchs_in_both_modes(name):
    model, inputs = make(name)
    export(model, inputs)
    for training in (True, False):
        assert "net.pt2" not in compare(model, inputs, training)
    compare(model, inputs, True, compile=True)
    if name in ("transformer", "gpt2", "llama", "resnet"):
        compare(model, inputs, True, recompute=["layer1.*", "layer2.*"] if name == "resnet" else ["*"])
        compare(model, inputs, False, type="float64")
        compare(model, inputs, False, type="bfloat16", tolerance=0.1)


@pytest.mark.parametrize("training", [True, False])
def test_a_resnet_with_relu_is_pytorchs_in_float64(training):
    torch.manual_seed(0)
    model, inputs = vision("test_resnet", images, drop_rate=0.2, drop_path_rate=0.2)()
    export(model.train(), inputs)
    compare(model, inputs, training, type="float64", tolerance=1e-10)


@pytest.mark.parametrize("name", ["dropouts", "norms", "fourier", "regions", "indexing", "llama", "resnet"])
def test_a_checked_file_needs_no_derived_evaluation(name):
    model, inputs = make(name)
    export(model, inputs, checked=True)
    for training in (True, False):
        assert "net.pt2" not in compare(model, inputs, training, derive_evaluation=False)


@pytest.mark.parametrize("name", ["norms", "indexing", "resnet"])
def test_a_functional_graph_gives_the_same(name):
    model, inputs = make(name)
    export(model, inputs, decompose=True)
    for training in (True, False):
        assert "net.pt2" not in compare(model, inputs, training, tolerance=1e-4)  # It has other kernels.


def written_through_a_view(x):
    x.flatten(2)[..., 0] = 1
    return x


def written_beside_a_view(x):
    first = x[:, :2]
    x = x.relu_()
    return torch.cat([x[:, 2:], first * 2], 1)


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize(
    "between",
    [
        lambda x: x,
        lambda x: nn.functional.dropout(x, 0.3),
        lambda x: x + torch.randn_like(x),
        lambda x: x.view(-1).flip(0).view_as(x),
        lambda x: nn.functional.instance_norm(x),
        lambda x: x * nn.functional.dropout(nn.functional.pad(x.mean((2, 3), True), (2, 3, 2, 3), value=1)),
        written_through_a_view,
        written_beside_a_view,
    ],
)
def test_convolutions_take_channels_last_by_default_and_nothing_can_tell(between, decompose):
    def run(m, x):
        hidden = m.second(between(m.norm(m.first(x)) + 1))
        return hidden, nn.functional.max_pool2d(hidden, 2).flatten(1)

    def squares(batch, length):
        return [torch.randn(batch, 3, 8, 8)]

    torch.manual_seed(0)
    model = Call(run, first=nn.Conv2d(3, 4, 3), norm=nn.BatchNorm2d(4), second=nn.Conv2d(4, 5, 3))
    export(model.train(), squares, decompose=decompose)
    assert "fulmen: aten::convolution_backward" in compare(model, squares, True, tolerance=2e-5)
    result = torch.load("result.pt")
    assert all(x.is_contiguous() for x in (*result["outputs"], *result["state"].values()))


def test_code_that_looks_at_the_mode_is_named_and_a_second_file_settles_it():
    def run(m, x):
        y = functional_dropout(m.layer(x))
        return y + torch.randn_like(y) if m.training else y

    functional_dropout = nn.functional.dropout  # It drops in both modes.
    model = Call(run, layer=nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)))
    export(model.train(), rows)
    with pytest.raises(AssertionError, match="not close"):
        compare(model, rows, False)
    for part in ("aten::randn_like", "a change of layer.parametrizations.weight.0._u", "fulmen_export"):
        assert part in Job.started[-1].err
    with pytest.raises(AssertionError, match=r"the class Call.* fulmen_export.export\(.*derive_evaluation"):
        compare(model, rows, False, derive_evaluation=False)
    export(model.eval(), rows, "eval.pt2")
    for training in (True, False):
        assert "pt2" not in compare(
            model, rows, training, derive_evaluation=False, evaluation_file="eval.pt2"
        )


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda m, x: Reverse.apply(m.layer(x)), "a torch.autograd.Function in Call"),
        (lambda m, x: Reverse.apply(m.layer.forward(x)), "a torch.autograd.Function in Call"),
        (lambda m, x: Untouched.apply(m.layer(x)), "a torch.autograd.Function in Call"),
        (lambda m, x: checkpoint(m.layer, m.layer(x), use_reentrant=True), "pass use_reentrant=False"),
    ],
)
def test_a_file_that_shows_a_lost_backward_is_refused(run, message):
    model = Call(run, layer=nn.Linear(6, 6))
    export(model, rows)
    with pytest.raises(AssertionError, match=message):
        compare(model, rows, True)


def straight_through(m, x):
    h = m.layer(x)
    with torch.no_grad():
        size = h.abs().mean()
    return (h + (h.round() - h).detach()) / size


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize(
    "run",
    [
        straight_through,
        lambda m, x: nn.MSELoss()(m.layer(x), x),
        lambda m, x: checkpoint(m.layer, m.layer(x), use_reentrant=False),
        lambda m, x: m.norm(m.layer(m.norm(x))),
    ],
)
def test_what_only_looks_lost_is_kept(run, decompose):
    model = Call(run, layer=nn.Linear(6, 6), norm=nn.BatchNorm1d(6))
    export(model, rows, decompose=decompose)
    for training in (True, False):
        assert "net.pt2" not in compare(model, rows, training, tolerance=1e-4)


def test_a_file_of_evaluation_does_not_pass_for_one_of_training():
    model, inputs = make("norms")
    export(model.eval(), inputs)
    assert "trains without dropout" in compare(model, inputs, False)
    with pytest.raises(AssertionError, match=r"call model.train\(\) before you export it"):
        compare(model, inputs, True)


def test_a_file_of_training_does_not_pass_for_one_of_evaluation():
    model, inputs = make("norms")
    export(model, inputs)
    assert "has layers in training mode: 1, 2, 3" in compare(model, inputs, True, evaluation_file="net.pt2")


def test_the_conditions_of_the_export_are_checked():
    model = Call(lambda m, x: m.layer(x) * (2 if x.shape[0] % 3 == 0 else 1), layer=nn.Linear(6, 6))
    export(model, rows)
    compare(model, lambda *_: rows(6, 0), True)
    with pytest.raises(AssertionError, match=r"float32\[5, 6\], and the export holds only where .* % 3"):
        compare(model, rows, True)


@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.parametrize("name", ["dropouts", "norms"])
def test_torchscript_gives_the_same(how, name):
    model, inputs = make(name)
    original = copy.deepcopy(model)
    script = (
        torch.jit.script(model)
        if how == "script"
        else torch.jit.trace(model, inputs(3, 6), check_trace=False)
    )
    script.load_state_dict(original.state_dict())
    script.save("net.pt")
    for training in (True, False):
        assert "net.pt" not in compare(original, inputs, training, "net.pt")
    compare(original, inputs, True, "net.pt", type="float64")
