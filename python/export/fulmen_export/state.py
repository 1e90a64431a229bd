"""What a model keeps from one call to the next."""

from typing import Any

import torch
from torch import nn


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return {**parameters, **dict(model.named_buffers(remove_duplicate=False))}


def named_numbers(model: nn.Module) -> dict[str, float]:
    """Python's own numbers among the attributes, which an export takes for constants."""
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float) and value == value
    }


class Snapshot:
    """A model's attributes and the values of its tensors. A deep copy would part weights that share memory."""

    def __init__(self, model: nn.Module) -> None:
        self.tables: list[tuple[dict[str, Any], dict[str, Any]]] = [
            (table, dict(table))
            for module in model.modules()
            for table in (vars(module), module._parameters, module._buffers)
        ]
        tensors = {id(value): value for _, kept in self.tables for value in kept.values()}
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
            table.update(kept)
        for tensor, before in self.values.values():
            if self.has_changed(tensor):
                tensor.data.copy_(before)
