"""Data-parallel training with any `tf.compat.v1.train.Optimizer`."""

from typing import Any

import tensorflow as tf

from hccl.manage.api import get_rank_size

from ...hccl import hccl_ops

__all__ = ["NPUDistributedOptimizer"]


class NPUDistributedOptimizer(tf.compat.v1.train.Optimizer):  # type: ignore[misc]
    """Has `optimizer` apply the average of all ranks' gradients. Sparse ones become dense."""

    def __init__(self, optimizer: tf.compat.v1.train.Optimizer, name: str | None = None) -> None:
        super().__init__(use_locking=False, name=name or f"Distributed{type(optimizer).__name__}")
        self._optimizer = optimizer
        self._track_trackable(optimizer, "optimizer")

    def compute_gradients(self, *values: Any, **named: Any) -> list[tuple[Any, tf.Variable]]:
        pairs = self._optimizer.compute_gradients(*values, **named)
        ranks = get_rank_size()
        with tf.name_scope(self.get_name()):
            # Split strategies count in this order, which is roughly that of the backward pass.
            return [
                (None if ours is None else hccl_ops.allreduce(ours, "sum") / ranks, variable)
                for ours, variable in reversed(pairs)
            ][::-1]

    def apply_gradients(self, *values: Any, **named: Any) -> tf.Operation:
        return self._optimizer.apply_gradients(*values, **named)

    def get_slot(self, *values: Any, **named: Any) -> tf.Variable | None:
        return self._optimizer.get_slot(*values, **named)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()
