"""Watches an eager call for what an export leaves out, to name the module that does it."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.modules import module as hooks


def other_generators() -> int:
    """A hash of the generators that are not PyTorch's."""
    numpy = sys.modules.get("numpy")
    state = numpy.random.get_state() if numpy else (None, b"", 0)
    return hash((random.getstate(), bytes(state[1]), state[2]))


@dataclass
class Call:
    module: nn.Module
    # Autograd numbers its nodes as it makes them.
    nodes: range
    generators: int
    has_drawn: bool = False


class Suspects:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        # In the order in which they ended, so the inner ones come first.
        self.calls: list[Call] = []
        # The modules that have put a hook on a tensor.
        self.hooking: list[nn.Module] = []
        # The modules whose plain attributes have got other tensors.
        self.with_new_attributes: list[nn.Module] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        own = {id(module) for module in self.model.modules()}
        running: list[Call] = []

        def is_watched(module: nn.Module) -> bool:
            # torch.cond compiles its branches, and cannot compile these hooks.
            return not torch.compiler.is_compiling() and id(module) in own

        def enter(module: nn.Module, *_: Any) -> None:
            if is_watched(module):
                running.append(Call(module, range(torch.autograd._get_sequence_nr(), 0), other_generators()))

        def leave(module: nn.Module, *_: Any) -> None:
            if is_watched(module):
                call = running.pop()
                call.nodes = range(call.nodes.start, torch.autograd._get_sequence_nr())
                call.has_drawn = call.generators != other_generators()
                self.calls.append(call)

        def register_hook(tensor: torch.Tensor, hook: Any) -> Any:
            self.hooking += [call.module for call in running[-1:]]
            return plain_register_hook(tensor, hook)

        plain_register_hook = torch.Tensor.register_hook
        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave),
            mock.patch.object(torch.Tensor, "register_hook", register_hook),
        ):
            yield

    def drawing(self) -> nn.Module | None:
        """A module that has drawn from Python's or NumPy's generator."""
        return next((call.module for call in self.calls if call.has_drawn), None)

    def with_own_backward(self, outputs: list[torch.Tensor]) -> list[tuple[nn.Module, str]]:
        """The modules that have a backward hook or an autograd function, each with what that is."""
        found = [
            (module, "a backward hook")
            for module in self.model.modules()
            if module._backward_hooks
            or module._backward_pre_hooks
            or any(parameter._backward_hooks for parameter in module.parameters(recurse=False))
        ]
        found += [(module, "a hook on a tensor") for module in self.hooking]
        seen = set()
        nodes: list[Any] = [output.grad_fn for output in outputs]
        while nodes:
            node = nodes.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            function = getattr(node, "_forward_cls", None)
            if function is not None and not function.__module__.startswith("torch.nn."):
                callers = (call.module for call in self.calls if node._sequence_nr() in call.nodes)
                found.append((next(callers, self.model), f"the autograd function {function.__name__}"))
        return list(dict.fromkeys(found))
