"""Models that differentiate within `forward`, as a force field or a physics-informed network does.

`torch.export` cannot follow `torch.autograd.grad`. `make_fx` can, and writes the derivative out as operators,
but its graph has no names for the weights. So the graph is exported from within the model, which has them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import eval_guards
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .examples import Example
from .state import named_tensors

aten = torch.ops.aten


class Watch(TorchFunctionMode):
    """Notes a call of `torch.autograd.grad`, and marks with `alias_copy` what the model itself detaches."""

    has_differentiated = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        detaches = func in (torch.Tensor.detach, torch.detach)
        if func is torch.autograd.grad:
            self.has_differentiated = True
            detaches = not options.get("create_graph")
            options = options | {"retain_graph": True}  # For the check of the outputs' gradients.
        result = func(*args, **options)
        return pytree.tree_map_only(torch.Tensor, aten.alias_copy, result) if detaches else result


def differentiates(model: nn.Module, example: Example) -> bool:
    given = example.copy()
    with Watch() as watch, contextlib.suppress(Exception):  # The export says what else is wrong.
        model(*given.args, **given.kwargs)
    return watch.has_differentiated


def reconnect(traced: torch.fx.GraphModule) -> None:
    """Autograd detaches what it saves for a derivative. That would cut the weights' gradients."""
    for node in traced.graph.find_nodes(op="call_function", target=aten.detach.default):
        node.replace_all_uses_with(node.args[0])
        traced.graph.erase_node(node)
    for node in traced.graph.find_nodes(op="call_function", target=aten.alias_copy.default):
        node.target = aten.detach.default
    traced.recompile()


@contextlib.contextmanager
def written_out(model: nn.Module, example: Example) -> Iterator[None]:
    """Within it, the model's `forward` runs the traced operators on the model's own tensors."""
    names = list(named_tensors(model))
    leaves, form_of_inputs = pytree.tree_flatten((example.args, example.kwargs))
    outputs: list[Any] = []
    form_of_outputs: list[pytree.TreeSpec] = []

    def filled(values: list[Any], tensors: Iterator[torch.Tensor]) -> list[Any]:
        return [next(tensors) if isinstance(value, torch.Tensor) else value for value in values]

    def flat_forward(*tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = pytree.tree_unflatten(filled(leaves, iter(tensors[len(names) :])), form_of_inputs)
        with Watch():
            result = torch.func.functional_call(model, dict(zip(names, tensors, strict=False)), args, kwargs)
        outputs[:], form = pytree.tree_flatten(result)
        form_of_outputs.append(form)
        return [output for output in outputs if isinstance(output, torch.Tensor)]

    with shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        trace = make_fx(flat_forward, tracing_mode="symbolic", _allow_non_fake_inputs=True)
        traced = trace(*named_tensors(model).values(), *example.copy().tensors())
    reconnect(traced)

    @functools.wraps(model.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        tensors = [*named_tensors(model).values(), *Example(args, kwargs).tensors()]
        # By this question, the export learns for which sizes the trace holds.
        if not eval_guards(traced, *tensors, ignore_static=False):
            raise ValueError(
                "the trace of its derivative does not hold for the example; make that contiguous"
            )
        return pytree.tree_unflatten(filled(outputs, iter(traced.forward(*tensors))), form_of_outputs[0])

    # The trace has what the model's hooks do.
    with mock.patch.multiple(model, forward=forward, _forward_pre_hooks={}, _forward_hooks={}):
        yield
