"""`trainer.strategy`: the collectives under Lightning's names."""

from typing import TYPE_CHECKING, Any

import torch

from .. import _engine
from .logs import reduction
from .plain import from_plain, to_plain

if TYPE_CHECKING:
    from ..trainer import Trainer


class _Gathered(torch.autograd.Function):
    """All ranks' tensors, one after another, through which this rank's part gets the gradients of all."""

    @staticmethod
    def forward(
        ctx: Any, own: torch.Tensor, everyones: torch.Tensor, ranks: Any, place: int | None
    ) -> torch.Tensor:
        ctx.ranks, ctx.place, ctx.shape = ranks, place, own.shape
        return everyones.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        summed = ctx.ranks.all_reduce(gradient, _engine.Reduce.sum)
        return summed.new_zeros(ctx.shape) if ctx.place is None else summed[ctx.place], None, None, None


def _expect_all_ranks(group: Any, name: str) -> None:
    if group is not None and group is not torch.distributed.group.WORLD:
        raise _engine.Error(f"{name}: group={group!r} is not supported; leave it out")


class Strategy:
    """Each rank must make the same collective calls, in the same order."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._lightning_optimizers: list[Any] = []

    @property
    def root_device(self) -> torch.device:
        call = self._trainer.running_call
        return call.engine.device() if call else torch.device("cpu")

    @property
    def global_rank(self) -> int:
        return self._trainer.global_rank

    @property
    def local_rank(self) -> int:
        return self._trainer.local_rank

    @property
    def world_size(self) -> int:
        return self._trainer.world_size

    @property
    def is_global_zero(self) -> bool:
        return self._trainer.is_global_zero

    def barrier(self, name: str | None = None) -> None:
        self._trainer.ranks.barrier(name or "")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """The object of rank `src`."""
        ranks = self._trainer.ranks
        if ranks.world_size() == 1:
            return obj
        received = ranks.broadcast(to_plain(obj) if ranks.rank() == src else None, src)
        return obj if ranks.rank() == src else from_plain(received)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, torch.Tensor) or self.world_size == 1:
            return tensor
        _expect_all_ranks(group, "reduce")
        name = getattr(reduce_op, "name", reduce_op or "sum")
        return self._trainer.ranks.all_reduce(tensor, reduction(name, "reduce: reduce_op"))

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return bool(self.reduce(torch.tensor(int(decision)), reduce_op="min" if all else "max"))

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        """The ranks' tensors, stacked. One rank gets its tensor as it is.

        Shards are not padded. If the ranks have different numbers of rows, the result has all rows, in a
        first dimension of size 1. In a training step that is an error, as a loss may count on each rank's
        place there. A rank that has no sample in this step adds nothing.
        """
        call, ranks = self._trainer.running_call, self._trainer.ranks
        if ranks.world_size() == 1:
            return tensor
        _expect_all_ranks(group, "all_gather")
        in_batch = call is not None and call.is_in_batch
        is_training = in_batch and self._trainer.training
        is_stand_in = self._trainer.is_stand_in
        given = ranks.all_gather(None if is_stand_in else tensor)
        parts = [part.to(tensor.device) for part in given if part is not None] or [tensor.detach()]
        if len({part.shape for part in parts}) > 1:
            parts = [part for part in parts if is_training or part.numel() > 0] or parts[:1]
        if len({part.shape for part in parts}) == 1:
            gathered = torch.stack(parts)
        elif is_training or len({part.shape[1:] for part in parts}) > 1:
            shapes = [list(part.shape) for part in parts]
            raise _engine.Error(
                f"all_gather: the ranks' tensors have the shapes {shapes}; set drop_last, or pad them"
            )
        else:
            return torch.cat(parts).unsqueeze(0)
        if not sync_grads or not tensor.requires_grad:
            return gathered
        place = None if is_stand_in else sum(part is not None for part in given[: ranks.rank()])
        return _Gathered.apply(tensor, gathered, ranks, place)  # type: ignore[no-untyped-call]

    def backward(
        self,
        loss: torch.Tensor,
        optimizer: Any = None,
        *args: Any,
        retain_graph: bool | None = False,
        **kwargs: Any,
    ) -> None:
        if args or any(value is not None and value is not False for value in kwargs.values()):
            raise _engine.Error(
                f"manual_backward was given {[*args, *kwargs]}, and takes only retain_graph; "
                "use torch.autograd.grad for other gradients"
            )
        self._trainer.require_call("manual_backward").model.backward(loss, bool(retain_graph))

    def clip_gradients(self, optimizer: Any, limit: float, algorithm: Any = "norm") -> None:
        if limit > 0:
            number = next(n for n, own in enumerate(self._trainer.optimizers) if vars(own) is vars(optimizer))
            self._trainer.require_call("clip_gradients").engine.clip_gradients(
                number, limit, algorithm == "value"
            )
