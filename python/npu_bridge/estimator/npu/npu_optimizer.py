"""Data-parallel training with any `tf.compat.v1.train.Optimizer`."""

from typing import Any, TypeVar

import tensorflow as tf

from hccl.manage.api import WORLD

from ..._autograph import unconverted
from ..._optimizers import distribute
from ..._replicas import AllReduce
from ._wrapper import Wrapper
from .npu_loss_scale_manager import LossScaleManager
from .npu_loss_scale_optimizer import NPULossScaleOptimizer

__all__ = [
    "NPUDistributedOptimizer",
    "NPUOptimizer",
    "allreduce",
    "npu_allreduce",
    "npu_distributed_optimizer_wrapper",
]

_Optimizer = TypeVar("_Optimizer")


class NPUDistributedOptimizer(Wrapper):
    """Has `optimizer` apply the average of all ranks' gradients. Sparse ones become dense."""

    def __init__(self, optimizer: tf.compat.v1.train.Optimizer, name: str | None = None) -> None:
        super().__init__(optimizer, name or f"Distributed{type(optimizer).__name__}")

    def compute_gradients(self, *values: Any, **named: Any) -> list[tuple[Any, tf.Variable]]:
        pairs = super().compute_gradients(*values, **named)
        with tf.name_scope(self.get_name()):
            return AllReduce().of_pairs(pairs)


class NPUOptimizer(Wrapper):
    """`NPUDistributedOptimizer` and `NPULossScaleOptimizer`, each behind its switch.

    `is_tailing_optimization` changes nothing.
    """

    def __init__(
        self,
        opt: tf.compat.v1.train.Optimizer,
        loss_scale_manager: LossScaleManager | None = None,
        is_distributed: bool = False,
        is_loss_scale: bool = False,
        is_tailing_optimization: bool = False,
        name: str | None = None,
    ) -> None:
        name = name or f"NPU{type(opt).__name__}"
        if is_distributed:
            opt = NPUDistributedOptimizer(opt)
        if is_loss_scale:
            if loss_scale_manager is None:
                raise ValueError("is_loss_scale is set; pass a loss_scale_manager too")
            opt = NPULossScaleOptimizer(opt, loss_scale_manager, is_distributed)
        super().__init__(opt, name)


def npu_distributed_optimizer_wrapper(optimizer: _Optimizer) -> _Optimizer:
    """The same optimizer, of `tf.compat.v1.train` or Keras, which now averages its gradients."""
    distribute(optimizer, AllReduce())
    return optimizer


@unconverted
def npu_allreduce(
    values: Any, reduction: str = "mean", fusion: int = 1, fusion_id: int = -1, group: str = WORLD
) -> Any:
    """The reduction of a tensor, or of each in a list. A `None` stays."""
    return AllReduce(reduction, fusion, fusion_id, group).of(values)


@unconverted
def allreduce(tensor: Any) -> Any:
    """The mean of all ranks' tensors."""
    return AllReduce().of(tensor)
