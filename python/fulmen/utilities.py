"""Seeding, and code for rank 0 alone."""

import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from . import _engine
from ._core.accelerators import tpu_awaits_start
from ._core.batches import move_data_to_device
from ._core.generators import seed_generators
from ._core.hyperparameters import AttributeDict

__all__ = [
    "AttributeDict",
    "grad_norm",
    "move_data_to_device",
    "rank_zero_info",
    "rank_zero_only",
    "rank_zero_warn",
    "seed_everything",
]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seeds torch, `random` and NumPy, and returns the seed. Without one, it takes PL_GLOBAL_SEED or 0.

    A DataLoader's workers are always seeded, whatever `workers` says.
    """
    seed = int(os.environ.get("PL_GLOBAL_SEED", 0) if seed is None else seed)
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed_everything: the seed is {seed}; it must be from 0 to {2**32 - 1}")
    if verbose:
        rank_zero_info(f"the seed is {seed}")
    os.environ["PL_GLOBAL_SEED"] = str(seed)
    seed_generators(seed)
    if not tpu_awaits_start():  # Seeding would start it on one chip. The Trainer seeds it as it starts.
        torch.manual_seed(seed)
    return seed


class _RankZeroOnly:
    """A decorator: the function runs on rank 0, and on the others returns `default`."""

    rank = 0

    def __call__(
        self, fn: Callable[Arguments, Result], default: Result | None = None
    ) -> Callable[Arguments, Result | None]:
        @functools.wraps(fn)
        def on_rank_zero(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
            return fn(*args, **kwargs) if self.rank == 0 else default

        return on_rank_zero


rank_zero_only = _RankZeroOnly()


@rank_zero_only
def rank_zero_info(message: str) -> None:
    """Prints a message among Fulmen's own, on rank 0."""
    _engine.info(message)


@rank_zero_only
def rank_zero_warn(message: str, stacklevel: int = 3, **options: Any) -> None:
    """It takes the options of `warnings.warn`."""
    warnings.warn(message, stacklevel=stacklevel, **options)


def grad_norm(module: torch.nn.Module, norm_type: float | str, group_separator: str = "/") -> dict[str, Any]:
    """The norm of each parameter's gradient, and that of all, for `log_dict`."""
    order = float(norm_type)
    named = ((name, parameter.grad) for name, parameter in module.named_parameters())
    norms = {
        f"grad_{order}_norm{group_separator}{name}": grad.norm(order)
        for name, grad in named
        if grad is not None
    }
    return (
        norms | {f"grad_{order}_norm_total": torch.stack(list(norms.values())).norm(order)} if norms else {}
    )


def set_rank(rank: int) -> None:
    """Tells `rank_zero_only`, and Lightning's, which rank this process is."""
    rank_zero_only.rank = rank
    for name in ("lightning_utilities.core", "lightning.fabric.utilities", "lightning_fabric.utilities"):
        if module := sys.modules.get(f"{name}.rank_zero"):
            module.rank_zero_only.rank = rank


def _find_rank() -> None:
    """Until a Trainer has asked the engine, a launcher's variables tell."""
    if given := _engine.given_ranks():
        os.environ.setdefault("LOCAL_RANK", str(given[1]))  # Programs look at that, and so does Lightning.
        set_rank(given[0])
        return
    names = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
    rank_zero_only.rank = next(
        (int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), 0
    )


_find_rank()
