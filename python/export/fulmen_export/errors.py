"""Errors that name a module."""

import traceback

from torch import nn


class ExportError(RuntimeError):
    """The model does something that a file cannot hold."""


def describe(model: nn.Module, module: nn.Module) -> str:
    name = next((name for name, part in model.named_modules() if part is module), "")
    kind = type(module).__name__
    return f'the module "{name}" ({kind})' if name else f"the model ({kind})"


def describe_owner(model: nn.Module, tensor_name: str) -> str:
    return describe(model, model.get_submodule(tensor_name.rpartition(".")[0]))


def raised_in(model: nn.Module, error: BaseException) -> nn.Module:
    """The innermost module whose code was running."""
    own = {id(module) for module in model.modules()}
    selves = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next(
        (module for module in reversed(selves) if isinstance(module, nn.Module) and id(module) in own), model
    )
