"""Tells one run's data from another's, as one fold from the next, without running any of the user's code."""

import numbers
import os
from collections.abc import Sized
from typing import Any

import torch
from torch.utils import data

from .checksums import checksum_of
from .plain import is_numpy_array
from .samplers import sampler_of


def _is_array(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not value.is_meta and value.dim() > 0
    return is_numpy_array(value) and value.ndim > 0


def _lasting_part(item: Any) -> Any:
    """A file's folder may differ in each job, and a list of anything else may be a cache."""
    if isinstance(item, str | os.PathLike):
        return os.path.basename(item)
    if isinstance(item, tuple):
        return [_lasting_part(part) for part in item]
    return float(item) if isinstance(item, numbers.Real) else None


def _some_of(column: Any) -> Any:
    """Up to 64 entries of something that has one for each sample."""
    is_table = type(column).__name__ in ("DataFrame", "Series") and hasattr(type(column), "iloc")
    if not (is_table or _is_array(column) or isinstance(column, list | tuple | range)):
        return None
    spread = slice(None, None, 1 + len(column) // 64)
    if _is_array(column):
        return column[spread]
    return [_lasting_part(item) for item in (column.iloc[spread].index if is_table else column[spread])]


def _facts_of(dataset: Any, around: tuple[int, ...] = ()) -> list[Any]:
    """`around` has the ids of the datasets that hold it, as it may hold its own subsets."""
    if id(dataset) in around:
        return []
    around = (*around, id(dataset))
    if type(dataset) is data.TensorDataset:
        return [_some_of(tensor) for tensor in dataset.tensors]
    if type(dataset) is data.ConcatDataset:
        return [_facts_of(part, around) for part in dataset.datasets]
    facts = []
    for held in getattr(dataset, "__dict__", {}).values():
        if isinstance(held, data.Dataset) and isinstance(held, Sized):
            facts += _facts_of(held, around)
        elif (some := _some_of(held)) is not None and len(held) == len(dataset):
            facts.append(some)
    return facts


def fingerprint_of(loader: data.DataLoader[Any]) -> int:
    """A checksum of some of what the dataset and the sampler hold for each sample, or 0 for nothing."""
    sampler = sampler_of(loader)
    chosen = _some_of(sampler.indices if type(sampler) is data.SubsetRandomSampler else sampler)
    facts = _facts_of(loader.dataset) if isinstance(loader.dataset, Sized) else []
    return checksum_of([chosen, facts]) if facts or chosen is not None else 0
