"""Python's values as the plain data that the engine holds, and back."""

import argparse
import dataclasses
import io
import os
import pickle
import re
from collections.abc import Mapping
from typing import Any

import torch

OBJECT = "__pickle__"
"""The one key of a dictionary that stands for any other object. A checkpoint has the object itself."""

_MARK = int.from_bytes(os.urandom(16), "little")
_START = pickle.PROTO + b"\x02"


def is_numpy_array(value: Any) -> bool:
    """Whether it is one of numbers or of text, and not of objects."""
    return type(value).__name__ == "ndarray" and not value.dtype.hasobject


def _reference(number: int) -> bytes:
    """The opcodes by which a pickle refers to something outside it."""
    return pickle.dumps(number, protocol=2)[len(_START) : -1] + pickle.BINPERSID


def _pickled_parts(value: Any) -> list[Any]:
    """Its pickle, cut where the tensors stand, so that the engine stores those as it does all others."""
    tensors: list[torch.Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if type(part) is not torch.Tensor:
                return None
            tensors.append(part)
            return _MARK

    file = io.BytesIO()
    Pickler(file, protocol=2).dump(value)
    first, *later = (
        piece.decode(errors="surrogateescape")
        for piece in file.getvalue()[len(_START) : -1].split(_reference(_MARK))
    )
    return [first, *(part for pair in zip(tensors, later, strict=True) for part in pair)]


def _unpickled(parts: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return parts[place]

    pieces = (
        part.encode(errors="surrogateescape") if isinstance(part, str) else _reference(place)
        for place, part in enumerate(parts)
    )
    return Unpickler(io.BytesIO(_START + b"".join(pieces) + pickle.STOP)).load()


def _is_leaf(value: Any) -> bool:
    kind = type(value)
    return value is None or kind in (bool, float, str) or (kind is int and -(2**63) <= value < 2**63)


def to_plain(value: Any) -> Any:
    """Shares the tensors.

    A dictionary that looks like an object is pickled too, so no file can pose as one.
    """
    kind = type(value)
    if _is_leaf(value) or isinstance(value, torch.Tensor):
        return value
    if kind in (list, tuple):
        return kind(map(to_plain, value))
    if kind is dict and OBJECT not in value and all(map(_is_leaf, value)):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, float) and kind.__module__ == "numpy":
        return float(value)
    return {OBJECT: _pickled_parts(value)}


def from_plain(value: Any) -> Any:
    """Takes only what `to_plain` has given in this job. Files are read by `torch.load`."""
    if isinstance(value, list | tuple):
        return type(value)(map(from_plain, value))
    if not isinstance(value, dict):
        return value
    return (
        _unpickled(value[OBJECT])
        if OBJECT in value
        else {key: from_plain(item) for key, item in value.items()}
    )


def stable_text(value: Any) -> str:
    """Its `repr` without addresses, which differ from one process to the next."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def readable(value: Any) -> Any:
    """Plain data for a log, or to tell runs apart. What cannot be shown as data becomes text."""
    if _is_leaf(value):
        return value
    if isinstance(value, argparse.Namespace):
        return readable(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: readable(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): readable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [readable(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(readable, value), key=str)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return readable(value.item())
    return stable_text(value)
