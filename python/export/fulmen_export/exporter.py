import contextlib
import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.export import ExportedProgram, ShapesCollection
from torch.utils.checkpoint import CheckpointFunction

from . import archive
from .check import Check
from .derivatives import Watch, differentiates, written_out
from .errors import ExportError, describe, describe_owner, raised_in
from .examples import Example
from .state import Snapshot, named_tensors


def export(
    model: nn.Module,
    args: tuple[Any, ...] | torch.Tensor,
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    kwargs: dict[str, Any] | None = None,
) -> None:
    """Writes `model` to a .pt2 file that Fulmen trains and evaluates, and that `torch.export.load` opens.

    `args` and `kwargs` are an example of its inputs. The batch size may vary, unless `dynamic_shapes` says
    otherwise in the form that `torch.export.export` takes. The model gets `train()` for its graph
    of training. If it was in that mode already, any submodule that evaluates stays so.

    Its `forward` may call `torch.autograd.grad`. The file then has that derivative as operators.

    Outputs, buffers and gradients are compared with the model's, in both modes and at a second batch size. If
    they differ, this raises an `ExportError` and writes nothing. The model is left as it was.
    """
    target = Path(path)
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}; give a torch.nn.Module")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {target}: there is no folder {target.parent}; create it")
    for name, weight in model.named_parameters():
        if weight._post_accumulate_grad_hooks:
            raise ExportError(
                f'{describe_owner(model, name)} has a hook on the gradient of "{name}", which no file '
                "holds; remove it"
            )
    example = Example(
        tuple(args) if isinstance(args, tuple | list) else (args,), in_order(model, kwargs or {})
    )
    if dynamic_shapes is None and example.batch_size() == 1:
        example = example.with_batch_size(2)  # An export takes a size of 1 to be fixed.
    if isinstance(dynamic_shapes, ShapesCollection):  # It knows the tensors that are about to be copied.
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, example.args, example.kwargs)
    example = example.copy()
    shapes = example.dynamic_batch() if dynamic_shapes is None else dynamic_shapes

    with left_as_it_was(model), exportable(model):
        kept = [module for module in model.modules() if model.training and not module.training]
        model.train()  # A model may override it, to keep a part frozen.
        for module in kept:
            module.training = False
        always_evaluating = [name for name, module in model.named_modules() if not module.training]
        start = Snapshot(model)
        training = checked_program(model, example, shapes)
        start.restore()
        model.eval()
        for name, tensor in named_tensors(model).items():
            if start.has_changed(tensor):
                raise ExportError(
                    f'{describe_owner(model, name)} changes "{name}" in eval(), and a file has one set of '
                    "weights for both modes; turn that merging of weights off"
                )
        evaluation = checked_program(model, example, shapes)
        start.restore()
        archive.write(training, evaluation, always_evaluating, target)


def in_order(model: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """In the order of `forward`, which is the order in which Fulmen takes them."""
    names = [*inspect.signature(model.forward).parameters, *kwargs]
    return {name: kwargs[name] for name in sorted(kwargs, key=names.index)}


def checked_program(model: nn.Module, example: Example, shapes: Any) -> ExportedProgram:
    before = Snapshot(model)
    has_derivatives = differentiates(model, example)
    before.restore()
    try:
        with written_out(model, example) if has_derivatives else contextlib.nullcontext():
            program = torch.export.export(
                model, example.args, example.kwargs, dynamic_shapes=shapes, strict=False
            )
    except Exception as error:
        mode = "training" if model.training else "evaluation"
        cause = str(error).strip().partition("\n\n")[0]
        culprit = describe(model, culprit_of(model, example, error))
        raise ExportError(f"cannot export {culprit} in {mode}: {cause}{advice_on(cause)}") from error
    before.restore()
    with Watch() if has_derivatives else contextlib.nullcontext():
        Check(model, program).compare_all(example)
    return program


def advice_on(cause: str) -> str:
    advice = {
        "Cache": "Turn the cache off, as with use_cache=False.",
        "data-dependent": "Python must not read a tensor's value, as `if` and `momentum=None` do.",
        "Constraints violated": "Give dynamic_shapes only sizes that vary, each 2 or more in the example.",
    }
    return "".join(f"\n{text}" for sign, text in advice.items() if sign in cause)


def culprit_of(model: nn.Module, example: Example, error: Exception) -> nn.Module:
    """A fixed batch size shows only at the end of an export. So the model runs at another, to fail there."""
    size = example.batch_size()
    if raised_in(model, error) is model and size is not None:
        other = example.with_batch_size(size + 1)
        try:
            model(*other.args, **other.kwargs)
        except Exception as eager_error:
            return raised_in(model, eager_error)
    return raised_in(model, error)


@contextlib.contextmanager
def left_as_it_was(model: nn.Module) -> Iterator[None]:
    before = Snapshot(model)
    try:
        with torch.random.fork_rng(), torch.enable_grad():
            yield
    finally:
        before.restore()


@contextlib.contextmanager
def exportable(model: nn.Module) -> Iterator[None]:
    """Replaces what an export cannot hold, or would lose. None of it changes a number here."""

    def as_dictionary(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        return output._asdict() if isinstance(output, tuple) and hasattr(output, "_asdict") else output

    def without_checkpoint(function: Any, _preserves_generators: bool, *inputs: Any) -> Any:
        return function(*inputs)

    with (
        model.register_forward_hook(as_dictionary),
        mock.patch.object(CheckpointFunction, "apply", without_checkpoint),
        keeping_cuda_autocast(),
    ):
        yield


@contextlib.contextmanager
def keeping_cuda_autocast() -> Iterator[None]:
    """Without a GPU, PyTorch would record an `autocast("cuda")` region as one that turns autocast off."""
    with (
        mock.patch.object(torch.cuda.amp.common, "amp_definitely_not_available", return_value=False),
        mock.patch.object(torch.cuda, "is_bf16_supported", return_value=True),
    ):
        yield
