"""A checksum of any batch or key, which is the same in every process."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import _engine
from .plain import is_numpy_array, stable_text


def _pickled_parts(value: Any) -> list[Any]:
    """What a pickle would have of it. The pickle's own bytes depend on addresses."""
    try:
        _, *parts = value.__reduce_ex__(4)
    except Exception:  # A class's own `__reduce__` may raise anything.
        return [stable_text(value)]
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


def _is_text(value: Any) -> bool:
    are_keys = type(value) in (list, tuple) and set(map(type, value)) == {int}  # There may be millions.
    return are_keys or value is None or isinstance(value, int | float | complex | str | bytes | bytearray)


def _pieces(value: Any, has_text: bool, around: tuple[int, ...]) -> Iterator[Any]:
    """`around` has the ids of what holds the value, which may refer back to those."""
    if isinstance(value, torch.Tensor):
        yield _engine.fingerprint(value)
    elif is_numpy_array(value):
        yield zlib.crc32(value.tobytes())
    elif _is_text(value):
        yield from [value] if has_text else ()
    elif isinstance(value, set | frozenset):
        yield from sorted(checksum_of(item) for item in value) if has_text else ()
    elif not callable(value) and id(value) not in around:
        if isinstance(value, Mapping):
            parts = list(value.items())
        else:
            parts = list(value) if isinstance(value, list | tuple) else _pickled_parts(value)
        for part in parts:
            yield from _pieces(part, has_text, (*around, id(value)))


def checksum_of(value: Any, has_text: bool = True) -> int:
    """Unless it `has_text`, only tensors and arrays count."""
    return zlib.crc32(ascii(list(_pieces(value, has_text, ()))).encode())
