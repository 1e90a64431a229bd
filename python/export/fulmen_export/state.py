"""What a model keeps from one call to the next."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return {**parameters, **dict(model.named_buffers(remove_duplicate=False))}


def containers_in(table: Any, name: str, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """A dictionary or a list, and those within it."""
    yield name, table
    for key, value in items_of(table) if depth > 0 else ():
        if isinstance(value, dict | list):
            yield from containers_in(value, f"{name}[{key!r}]" if name else str(key), depth - 1)


def items_of(table: Any) -> list[tuple[Any, Any]]:
    return list(table.items() if isinstance(table, dict) else enumerate(table))


def numbers_of(model: nn.Module) -> dict[tuple[nn.Module, str], float]:
    """Python's own numbers among each module's attributes, which an export takes for constants."""
    return {
        (module, f"{name}[{key!r}]" if name else key): value
        for module in model.modules()
        for name, table in containers_in(vars(module), "")
        for key, value in items_of(table)
        if isinstance(value, int | float) and value == value
    }


class Snapshot:
    """A model's attributes and its tensors' values. A deep copy would part weights that share memory."""

    def __init__(self, model: nn.Module) -> None:
        self.tables = [
            (table, table.copy())
            for module in model.modules()
            for _, table in containers_in(vars(module), "")
            if type(table) in (dict, list, OrderedDict)
        ]
        tensors = {id(value): value for _, kept in self.tables for _, value in items_of(kept)}
        self.values = {
            key: (tensor, tensor.detach().clone())
            for key, tensor in tensors.items()
            if isinstance(tensor, torch.Tensor) and tensor.is_leaf
        }

    def has_changed(self, tensor: torch.Tensor) -> bool:
        if id(tensor) not in self.values:
            return True
        before = self.values[id(tensor)][1]
        return tensor.shape != before.shape or bool(((tensor != before) & (before == before)).any())

    def restore(self) -> None:
        for table, kept in self.tables:
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(kept)
        for tensor, before in self.values.values():
            if self.has_changed(tensor):
                tensor.data.copy_(before)
