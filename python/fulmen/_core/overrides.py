"""Finds out what a user's object is, and which hooks it has. Nothing here imports Lightning."""

import inspect
from collections.abc import Callable
from typing import Any

_LIGHTNING = ("lightning.pytorch.", "lightning.fabric.", "pytorch_lightning.", "lightning_fabric.")
_OWN_BASES = ("fulmen.module", "fulmen.data_module", "fulmen.hooks", "fulmen.callbacks.callback")


def is_lightnings(kind: type) -> bool:
    return kind.__module__.startswith(_LIGHTNING)


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("fulmen.")


def lightning_classes(value: Any) -> list[str]:
    """The names of Lightning's classes of which it is an instance, in either package, nearest first."""
    return [kind.__name__ for kind in type(value).__mro__ if is_lightnings(kind)]


def _has_only_defaults(kind: type) -> bool:
    if is_lightnings(kind):
        return ".core." in kind.__module__ or kind.__name__ == "Callback"
    return kind.__module__ in _OWN_BASES


def override(owner: Any, name: str) -> Callable[..., Any] | None:
    """The hook of that name, unless it is a base class's default."""
    if owner is None or name in vars(owner):
        return getattr(owner, name, None)
    definer = next((kind for kind in type(owner).__mro__ if name in vars(kind)), None)
    return None if definer is None or _has_only_defaults(definer) else getattr(owner, name)


def has_data_hooks(value: Any) -> bool:
    """Whether it is a module or a data module, of either package."""
    return hasattr(type(value), "train_dataloader") and hasattr(type(value), "prepare_data")


def data_hook(datamodule: Any, module: Any, name: str) -> Callable[..., Any] | None:
    """The data module's override, or else the module's."""
    return override(datamodule, name) or override(module, name)


def methods_replaced(value: Any, is_base: Callable[[type], bool]) -> list[str]:
    """The methods of its base classes that its own classes have overridden, apart from `__init__`."""
    bases = [kind for kind in type(value).__mro__ if is_base(kind)]
    own = [kind for kind in type(value).__mro__ if not is_base(kind) and kind is not object]
    return sorted(
        name
        for name in {name for kind in own for name in vars(kind) if not name.startswith("__")}
        if any(
            inspect.isfunction(vars(base).get(name)) or isinstance(vars(base).get(name), property)
            for base in bases
        )
    )


def positional_count(function: Callable[..., Any]) -> int:
    """How many arguments it takes by position."""
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return 1000
    return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)


def as_list(given: Any) -> list[Any]:
    """For what may be None, one object or several."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
