"""Example inputs, at the size that the user gave and at others."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils import _pytree as pytree


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[torch.Tensor]:
        leaves = pytree.tree_leaves((self.args, self.kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Example":
        return Example(*pytree.tree_map_only(torch.Tensor, change, (self.args, self.kwargs)))

    def copy(self) -> "Example":
        """Each input gets a tensor of its own. An export would take a shared one for one input."""
        return self.map(lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format))

    def batch_size(self) -> int | None:
        return next((len(tensor) for tensor in self.tensors() if tensor.dim() > 0), None)

    def with_batch_size(self, size: int) -> "Example":
        own = self.batch_size()
        return self.map(lambda tensor: resized(tensor, 0, size) if tensor.shape[:1] == (own,) else tensor)

    def dynamic_batch(self) -> ShapesCollection:
        """Other first dimensions, such as that of a graph's edges, vary if the model lets them."""
        shapes = ShapesCollection()
        for tensor in self.tensors():
            if tensor.dim() > 0:
                shapes[tensor] = {0: Dim.DYNAMIC if len(tensor) == self.batch_size() else Dim.AUTO}
        return shapes


def resized(tensor: torch.Tensor, dimension: int, size: int) -> torch.Tensor:
    """With its own values repeated, since those are known to be valid."""
    return tensor.index_select(dimension, torch.arange(size, device=tensor.device) % tensor.shape[dimension])


def other_batches(example: Example, program: ExportedProgram) -> Iterator[Example]:
    """The example at other batch sizes, of which the last is 1. There are none if the size is fixed."""
    inputs = set(program.graph_signature.user_inputs)
    fakes = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in inputs]
    shapes = [fake.shape for fake in fakes if isinstance(fake, torch.Tensor)]
    sizes = [size.node for shape in shapes for size in shape if isinstance(size, torch.SymInt)]
    symbols = {size.expr: size.hint for size in sizes if size.expr.is_Symbol}
    if not symbols:
        return
    batch = next(iter(symbols.values()))
    leading = {shape[0].node.expr for shape in shapes if shape and isinstance(shape[0], torch.SymInt)}
    varied = {symbol for symbol in leading or symbols if symbols.get(symbol) == batch} or {
        next(iter(symbols))
    }

    def in_shape(tensor: torch.Tensor, shape: torch.Size, new: int) -> torch.Tensor:
        for dimension, size in enumerate(shape):
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols & varied:
                values = symbols | dict.fromkeys(varied, new)
                tensor = resized(tensor, dimension, int(size.node.expr.subs(values)))
        return tensor

    def at_size(new: int) -> Example:
        remaining = iter(shapes)
        return example.map(lambda tensor: in_shape(tensor, next(remaining), new))

    yield from map(at_size, (batch + 1, 2 * batch, batch - 1, 1))
