"""What keeps the ranks' copies of a model equal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from hccl.manage.api import WORLD, get_rank_size

from .hccl import hccl_ops

_REDUCTIONS = ("mean", "sum", "prod", "max", "min")


@dataclass(frozen=True)
class AllReduce:
    """The arguments of an `allreduce`, which may also take the mean."""

    reduction: str = "mean"
    fusion: int = 1
    fusion_id: int = -1
    group: str = WORLD

    def __post_init__(self) -> None:
        if self.reduction not in _REDUCTIONS:
            raise ValueError(f"reduction is {self.reduction!r}; use one of {_REDUCTIONS}")

    def of(self, values: Any) -> Any:
        """Keeps the nesting, the types and each `None`. Sparse gradients become dense."""
        return tf.nest.map_structure(self._of_one, values)

    def of_gradients(self, gradients: Sequence[Any]) -> list[Any]:
        # Split strategies count in this order, which is roughly that of the backward pass.
        return [self._of_one(it) for it in reversed(list(gradients))][::-1]

    def of_pairs(self, pairs: Any) -> list[tuple[Any, Any]]:
        """For an optimizer's gradients, each with its variable."""
        pairs = list(pairs)
        gradients = self.of_gradients([gradient for gradient, _ in pairs])
        return list(zip(gradients, (variable for _, variable in pairs), strict=True))

    def _of_one(self, value: Any) -> Any:
        if value is None:
            return None
        tensor, hints = tf.convert_to_tensor(value), (self.fusion, self.fusion_id, self.group)
        if self.reduction != "mean":
            return hccl_ops.allreduce(tensor, self.reduction, *hints)
        ranks = get_rank_size(self.group)
        if not tensor.dtype.is_integer:
            return hccl_ops.allreduce(tensor, "sum", *hints) / ranks
        # The sum of narrow integers may wrap.
        wide = tf.cast(tensor, tf.uint64 if tensor.dtype.is_unsigned else tf.int64)
        return tf.cast(tf.truncatediv(hccl_ops.allreduce(wide, "sum", *hints), ranks), tensor.dtype)


def assign_from_root(variables: Sequence[Any], root_rank: int, **hints: Any) -> list[Any]:
    """Overwrites each variable with the root's. In a graph it returns what a session must run."""
    values = hccl_ops.broadcast(list(variables), root_rank, **hints)
    return [variable.assign(value) for variable, value in zip(variables, values, strict=True)]


def on_all_ranks(condition: tf.Tensor) -> tf.Tensor:
    """Whether a scalar condition holds on every rank."""
    return tf.cast(hccl_ops.allreduce(tf.cast(condition, tf.int32), "min", fusion=0), tf.bool)
