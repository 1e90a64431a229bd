"""Under ddp_spawn, gives the caller's objects what their copies in the first rank have come to hold.

A fork leaves each object at its address. So the rank names the objects that were there before by their ids,
and sends only the lists, dictionaries, sets, tensors, arrays and generators that have changed. The caller
changes its own in place.
"""

import collections
import contextlib
import io
import marshal
import pickle
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from .. import _engine
from .generators import is_generator, set_state_of, state_of
from .plain import is_numpy_array

_CONTAINERS = (dict, list, set, collections.deque)
_NOT_FOLLOWED = (DataLoader, torch.Tensor, types.ModuleType)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))


class _AsItWas:
    """Stands for an entry that cannot be sent."""


def _all_classes() -> dict[int, Any]:
    """Pickle finds a class by its name, which fails for a local one and for one that was defined again."""
    found: dict[int, Any] = {}
    waiting: list[type] = [object]
    while waiting:
        if id(kind := waiting.pop()) not in found:
            found[id(kind)] = kind
            waiting += type.__subclasses__(kind)
    return found


def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (file is not None and not file.startswith(_LIBRARIES))


def _items_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _is_dense(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _is_filled(cell: types.CellType) -> bool:
    with contextlib.suppress(ValueError):
        return cell.cell_contents is cell.cell_contents
    return False


def _assign(own: Any, contents: Any) -> None:
    if isinstance(own, dict):
        kept = {name: own[name] for name, item in contents.items() if item is _AsItWas and name in own}
        own.clear()
        own.update({name: item for name, item in (contents | kept).items() if item is not _AsItWas})
    elif isinstance(own, set):
        own.clear()
        own.update(contents)
    elif isinstance(own, list | collections.deque):
        own.clear()
        own.extend(contents)
    elif isinstance(own, torch.Tensor):
        _assign_tensor(own, *contents)
    elif is_generator(own):
        set_state_of(own, contents)
    else:
        own[...] = contents


def _assign_tensor(own: torch.Tensor, requires_grad: bool, values: torch.Tensor | None) -> None:
    if values is not None and (values.shape, values.dtype) != (own.shape, own.dtype):
        own.data = values.to(own.device)
    elif values is not None:
        with torch.inference_mode(own.is_inference()):
            own.detach().copy_(values)
    if own.requires_grad != requires_grad:
        own.requires_grad_(requires_grad)


def _make_function(code: bytes, module: str, defaults: Any, cells: list[Any]) -> types.FunctionType:
    closure = tuple(map(types.CellType, cells))
    function = types.FunctionType(marshal.loads(code), vars(sys.modules[module]), None, defaults[0], closure)
    function.__kwdefaults__ = defaults[1]
    return function


class _Pickler(pickle.Pickler):
    def __init__(self, file: Any, known: dict[int, Any]) -> None:
        super().__init__(file)
        self._known = known

    def persistent_id(self, part: Any) -> int | None:
        return id(part) if id(part) in self._known else None

    def reducer_override(self, part: Any) -> Any:
        if type(part) is torch.Tensor and (part.grad_fn or not part.is_cpu):
            return part.detach().cpu().__reduce_ex__(4)  # type: ignore[no-untyped-call]
        if isinstance(part, types.FunctionType) and "<" in part.__qualname__:  # A lambda, or a local one.
            cells = [cell.cell_contents for cell in part.__closure__ or ()]
            defaults = (part.__defaults__, part.__kwdefaults__)
            return _make_function, (
                marshal.dumps(part.__code__),
                part.__globals__["__name__"],
                defaults,
                cells,
            )
        return NotImplemented


class _Trial(_Pickler):
    """Finds out whether a value can be pickled, without going through its numbers."""

    def persistent_id(self, part: Any) -> int | None:
        return 0 if isinstance(part, torch.Tensor) or is_numpy_array(part) else super().persistent_id(part)


class HandBack:
    def __init__(self, owners: list[Any], others: list[Any]) -> None:
        """Looks at all that the `owners` hold, before the fork. They may come to refer to the `others`.

        The first owner is the module, whose weights the engine hands back.
        """
        self._weights = {id(weight) for weight in owners[0].parameters()}
        self._known = _all_classes() | {id(value): value for value in (*owners, *others)}
        self._versions: dict[int, Any] = {}
        # They are held, so that no new object can get the id of one that has gone.
        self._leaves: list[Any] = []
        waiting = [vars(owner) for owner in owners]
        while waiting:
            value = waiting.pop()
            if value is None or isinstance(value, int | float | str):
                self._leaves.append(value)
            elif id(value) not in self._known:
                self._note(value)
                waiting.extend(self._parts_of(value))

    def _note(self, value: Any) -> None:
        self._known[id(value)] = value
        if (version := self._version_of(value)) is not None:
            self._versions[id(value)] = version

    def _parts_of(self, value: Any) -> Iterable[Any]:
        if isinstance(value, (*_CONTAINERS, tuple)):
            return _items_of(value)
        if isinstance(value, types.MethodType):
            return [value.__self__]
        if isinstance(value, types.FunctionType):
            return [cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell)]
        if not isinstance(getattr(value, "__dict__", None), dict) or isinstance(value, _NOT_FOLLOWED):
            return ()
        if isinstance(
            value, Dataset
        ):  # Its attributes may be replaced, but its samples are too many to watch.
            self._known |= {id(part): part for part in vars(value).values()}
            self._note(vars(value))
            return ()
        return [vars(value)] if self._is_followed(value) else ()

    def _is_followed(self, value: Any) -> bool:
        """A library's object may hold what is of use in one process only, such as a connection."""
        kind: Any = type(value)
        if isinstance(value, torch.nn.Module):
            return True
        if kind.__module__.startswith("fulmen."):
            return False
        if _is_users(kind):
            return True
        if kind.__reduce__ is not object.__reduce__ and kind is not types.SimpleNamespace:
            return False
        return self._fault_of(vars(value)) is None

    def _version_of(self, value: Any) -> Any:
        """What differs after a change, or None for an object that cannot be changed in place here."""
        if isinstance(value, _CONTAINERS):
            return list(map(id, _items_of(value)))
        if _is_dense(value):  # A tensor's own count of its changes misses those through `data`.
            contents = None if id(value) in self._weights else (value.shape, _engine.fingerprint(value))
            return value.requires_grad, contents
        if is_numpy_array(value):
            return zlib.crc32(value.tobytes())
        return state_of(value) if is_generator(value) else None

    def _contents_of(self, value: Any) -> Any:
        if isinstance(value, _CONTAINERS):
            return dict(value) if isinstance(value, dict) else list(value)
        if _is_dense(value):
            return value.requires_grad, None if id(value) in self._weights else value.detach().clone()
        return value.copy() if is_numpy_array(value) else state_of(value)

    def _fault_of(self, value: Any) -> Exception | None:
        try:
            _Trial(io.BytesIO(), self._known).dump(value)
        except Exception as fault:  # A class's own `__reduce__` may raise anything.
            return fault
        return None

    def _without_faults(self, changes: dict[int, Any]) -> dict[int, Any]:
        kept = {}
        for address, contents in changes.items():
            if not isinstance(contents, dict):
                if fault := self._fault_of(contents):
                    _engine.warn(f"ddp_spawn cannot hand back a list or a set, as {fault}; use ddp")
                else:
                    kept[address] = contents
                continue
            kept[address] = {}
            for name, item in contents.items():
                if not (fault := self._fault_of((name, item))):
                    kept[address][name] = item
                    continue
                kept[address][name] = _AsItWas
                if name != "_experiment":  # A logger opens that again when it is asked for it.
                    _engine.warn(
                        f"ddp_spawn cannot hand back {name!r}, as {fault}; "
                        "make it before the call, or use ddp"
                    )
        return kept

    def _pickled(self, value: Any) -> torch.Tensor:
        file = io.BytesIO()
        _Pickler(file, self._known).dump(value)
        return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)

    def save(self, results: Any) -> torch.Tensor:
        """In the rank."""
        changes = {
            address: self._contents_of(self._known[address])
            for address, before in self._versions.items()
            if self._version_of(self._known[address]) != before
        }
        with contextlib.suppress(Exception):
            return self._pickled((changes, results))
        return self._pickled((self._without_faults(changes), results))

    def load(self, saved: torch.Tensor) -> Any:
        """In the caller. Returns the results."""
        known = self._known

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, address: int) -> Any:
                return known[address]

        pickled = bytearray(saved.numel())
        torch.frombuffer(pickled, dtype=torch.uint8).copy_(saved)
        changes, results = Unpickler(io.BytesIO(pickled)).load()
        for address, contents in changes.items():
            _assign(known[address], contents)
        return results
