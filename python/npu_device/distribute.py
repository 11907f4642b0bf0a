"""Data-parallel training, eagerly or in `tf.function`."""

import warnings
from typing import Any, TypeVar

import tensorflow as tf

from hccl.manage.api import WORLD, get_rank_id, get_rank_size
from npu_bridge._autograph import unconverted
from npu_bridge._optimizers import distribute
from npu_bridge._replicas import AllReduce, assign_from_root

__all__ = [
    "all_reduce",
    "broadcast",
    "npu_distributed_keras_optimizer_wrapper",
    "shard_and_rebatch_dataset",
]

_Optimizer = TypeVar("_Optimizer")


@unconverted
def all_reduce(
    values: Any, reduction: str = "mean", fusion: int = 1, fusion_id: int = -1, group: str = WORLD
) -> Any:
    """The `"mean"`, `"sum"`, `"prod"`, `"max"` or `"min"` of a tensor, or of each in a collection.

    A `None` stays, and a sparse gradient becomes dense.
    """
    return AllReduce(reduction, fusion, fusion_id, group).of(values)


@unconverted
def broadcast(
    values: Any, root_rank: int = 0, fusion: int = 2, fusion_id: int = 0, group: str = WORLD
) -> None:
    """Overwrites a variable, or each in a collection, with the root's."""
    variables = tf.nest.flatten(values)
    for it in variables:
        if not hasattr(it, "assign"):
            raise TypeError(
                f"values has a {type(it).__name__}; pass variables, or use hccl_ops.broadcast"
            )
    assign_from_root(variables, root_rank, fusion=fusion, fusion_id=fusion_id, group=group)


def npu_distributed_keras_optimizer_wrapper(
    optimizer: _Optimizer,
    reduce_reduction: str = "mean",
    fusion: int = 1,
    fusion_id: int = -1,
    group: str = WORLD,
) -> _Optimizer:
    """The same optimizer, which now all-reduces gradients before it clips and applies them."""
    distribute(optimizer, AllReduce(reduce_reduction, fusion, fusion_id, group))
    return optimizer


def shard_and_rebatch_dataset(
    dataset: tf.data.Dataset, global_bs: int
) -> tuple[tf.data.Dataset, int]:
    """This rank's elements of `dataset`, not yet batched, and its share of the batch size."""
    ranks = get_rank_size()
    share, rest = divmod(global_bs, ranks)
    if share < 1:
        raise ValueError(f"global_bs is {global_bs}; give at least 1 for each of {ranks} ranks")
    if rest:
        message = f"{ranks} ranks cannot share a batch of {global_bs}, so it is {share * ranks}"
        warnings.warn(message, stacklevel=2)
    return dataset.shard(ranks, get_rank_id()), share
