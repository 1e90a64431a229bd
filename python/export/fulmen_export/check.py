"""Compares an exported program with its model: outputs, state and gradients."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .errors import ExportError, describe, describe_owner
from .examples import Example, other_batches
from .state import Snapshot, named_tensors, numbers_of
from .suspects import Suspects

Tensors = dict[str, torch.Tensor]


@dataclass
class Results:
    outputs: Tensors
    state: Tensors
    gradients: Tensors


def run(module: nn.Module, example: Example, scale: float, of_inputs: bool) -> Results:
    """A forward pass, and a backward pass from a random direction of that `scale`."""
    torch.manual_seed(0)
    given = example.copy()
    wanted: Tensors = {name: weight for name, weight in module.named_parameters(remove_duplicate=False)}
    for number, tensor in enumerate(given.tensors()):
        wanted[f"input {number}"] = tensor.requires_grad_(
            of_inputs and (tensor.is_floating_point() or tensor.is_complex())
        )
    wanted = {name: tensor for name, tensor in wanted.items() if tensor.requires_grad}
    given = given.map(torch.clone)  # The model may write to an input.
    leaves = pytree.tree_leaves(module(*given.args, **given.kwargs))
    outputs = {str(number): torch.as_tensor(leaf) for number, leaf in enumerate(leaves) if leaf is not None}
    state = {name: buffer.detach().clone() for name, buffer in module.named_buffers(remove_duplicate=False)}

    roots = [output for output in outputs.values() if output.requires_grad]
    found: list[torch.Tensor | None] = [None] * len(wanted)
    if roots and wanted:
        directions = [scale * torch.randn(root.shape, dtype=root.dtype, device=root.device) for root in roots]
        found = list(torch.autograd.grad(roots, list(wanted.values()), directions, allow_unused=True))
    gradients = {
        name: torch.zeros_like(tensor) if gradient is None else gradient.to_dense()
        for (name, tensor), gradient in zip(wanted.items(), found, strict=True)
    }
    return Results(outputs, state, gradients)


def size_of(tensor: torch.Tensor) -> float:
    return tensor.detach().abs().nan_to_num(0, 0, 0).max().item() if tensor.numel() > 0 else 0.0


def first_difference(expected: Tensors, got: Tensors, floor: float = 0) -> str | None:
    """The name of a tensor that differs by more than rounding. Sizes below `floor` count as that."""
    for name, right in expected.items():
        other = got.get(name)
        if other is None or other.shape != right.shape or other.dtype != right.dtype:
            return name
        if right.is_floating_point() or right.is_complex():
            tolerance = max(1e-4, 4 * torch.finfo(right.dtype).eps)
            typical = size_of(right.detach().abs().nanmedian()) if right.numel() > 0 else 0
            same = torch.allclose(other, right, tolerance, tolerance * max(typical, floor), equal_nan=True)
        else:
            same = torch.equal(other, right)
        if not same:
            return name
    return None


class Check:
    """Its model is in the program's mode. It leaves that model's state changed."""

    def __init__(self, model: nn.Module, program: ExportedProgram) -> None:
        self.model, self.program, self.exported = model, program, program.module()
        self.mode = "training" if model.training else "evaluation"
        with torch.no_grad():
            # Behind a layer that starts at zero, every gradient would be zero, and so look right.
            for weight in model.parameters():
                if (weight.is_floating_point() or weight.is_complex()) and not weight.any():
                    weight.normal_(0, 0.02)
        self.start = Snapshot(model)

    def compare_all(self, example: Example) -> None:
        try:
            self.compare(example, calls=2, scale=1)
        except NameError:  # PyTorch cannot run its own guards for a `forward` that takes **kwargs.
            self.exported = self.program.module(check_guards=False)
            self.compare(example, calls=2, scale=1)
        batches = list(other_batches(example, self.program))
        # Large gradients show a backward pass that clips them.
        usable = next((batch for batch in batches if self.both_take(batch)), None)
        if usable is not None:
            self.compare(usable, calls=1, scale=1000)
        elif batches:
            raise ExportError(
                f"{describe(self.model, self.model)} runs in {self.mode} at no other batch size that was "
                "tried; give dynamic_shapes that fit it, or {} to fix the size"
            )
        if batches and self.both_take(batches[-1]):
            self.compare(batches[-1], calls=1, scale=1)

    def reset(self) -> None:
        self.start.restore()
        own = named_tensors(self.model)
        for name, tensor in named_tensors(self.exported).items():
            if name in own and tensor is not own[name]:
                tensor.data.copy_(own[name])

    def both_take(self, example: Example) -> bool:
        """Fulmen refuses a size that the guards do, and one that the model refuses has no right result."""
        for module in (self.exported, self.model):
            given = example.copy()
            try:
                module(*given.args, **given.kwargs)
            except Exception:
                return False
        return True

    def compare(self, example: Example, calls: int, scale: float) -> None:
        suspects = Suspects(self.model)
        try:
            expected, of_inputs = self.run_model(example, calls, scale, suspects, of_inputs=True), True
        except RuntimeError:  # An operator may have no derivative for an input, such as a loss's weights.
            expected, of_inputs = self.run_model(example, calls, scale, suspects, of_inputs=False), False
        self.reset()
        for right in expected:
            self.expect_same(right, run(self.exported, example, scale, of_inputs), example, suspects)

    def run_model(
        self, example: Example, calls: int, scale: float, suspects: Suspects, of_inputs: bool
    ) -> list[Results]:
        self.reset()
        numbers = numbers_of(self.model)
        with suspects.watching():
            results = [run(self.model, example, scale, of_inputs) for _ in range(calls)]
        suspects.with_new_attributes = [
            module
            for module in self.model.modules()
            if any(
                isinstance(value, torch.Tensor) and self.start.has_changed(value)
                for value in vars(module).values()
            )
        ]
        if (drawing := suspects.drawing()) is not None:
            raise ExportError(
                f"{describe(self.model, drawing)} draws from Python's or NumPy's generator in {self.mode}, "
                "and a file would hold one draw for ever; use torch.rand"
            )
        for (module, name), value in numbers_of(self.model).items():
            if value != numbers.get((module, name), value):
                raise ExportError(
                    f'{describe(self.model, module)} changes the number "{name}" in {self.mode}, and a file '
                    "would hold one value for ever; make it a buffer, or, if only the first call changes it, "
                    "call the model once before you export it"
                )
        return results

    def expect_same(self, right: Results, got: Results, example: Example, suspects: Suspects) -> None:
        where = f"in {self.mode}, at a batch size of {example.batch_size()}"
        unknown = "it may depend on the batch size, on a changing attribute, or on a value outside PyTorch"
        if (name := first_difference(right.outputs, got.outputs, floor=1e-2)) is not None:
            culprits = [describe(self.model, module) for module in suspects.with_new_attributes]
            raise ExportError(
                f"output {name} of {describe(self.model, self.model)} differs from the export's {where}; "
                + (
                    f"{' and '.join(culprits)} changes a tensor that is no buffer; use register_buffer"
                    if culprits
                    else unknown
                )
            )
        if (name := first_difference(right.state, got.state, floor=1e-2)) is not None:
            raise ExportError(
                f'the buffer "{name}" of {describe_owner(self.model, name)} differs from the '
                f"export's {where}; {unknown}"
            )
        largest = max(map(size_of, right.gradients.values()), default=0)
        if (name := first_difference(right.gradients, got.gradients, floor=largest / 100)) is not None:
            causes = [
                f"{describe(self.model, module)} has {what}"
                for module, what in suspects.with_own_backward(list(right.outputs.values()))
            ]
            owner = (
                describe(self.model, self.model)
                if name.startswith("input ")
                else describe_owner(self.model, name)
            )
            raise ExportError(
                f"the gradient of {name} in {owner} differs from the export's {where}: "
                f"{', and '.join(causes) or 'a part of it has a backward pass of its own'}, and an export "
                "drops that backward pass; write it with detach(), as in x + (x.round() - x).detach(), or "
                "2 * x.detach() - x to reverse it"
            )
