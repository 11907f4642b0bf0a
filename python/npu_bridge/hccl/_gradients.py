"""Each op's adjoint: the gradient of the sum of all ranks' losses by this rank's input.

Each is made of collectives in the op's own group, and so can be differentiated again.
"""

from typing import Any

import tensorflow as tf

from . import hccl_ops


def _all_reduce(op: tf.Operation, gradient: tf.Tensor) -> tf.Tensor:
    return _through_reduction(op, _combine(op, gradient, "sum"))


def _reduce(op: tf.Operation, gradient: tf.Tensor) -> tf.Tensor:
    [roots] = hccl_ops.broadcast([gradient], op.get_attr("root_rank"), 0, -1, _group(op))
    return _through_reduction(op, roots)


def _reduce_scatter(op: tf.Operation, gradient: tf.Tensor) -> tf.Tensor:
    whole = hccl_ops.allgather(gradient, op.get_attr("rank_size"), _group(op))
    return _through_reduction(op, whole)


def _all_gather(op: tf.Operation, gradient: tf.Tensor) -> tf.Tensor:
    return hccl_ops.reduce_scatter(gradient, "sum", op.get_attr("rank_size"), _group(op))


def _broadcast(op: tf.Operation, *gradients: tf.Tensor | None) -> list[tf.Tensor | None]:
    def back(tensor: tf.Tensor, gradient: tf.Tensor | None) -> tf.Tensor:
        # Another rank may use the output that this one does not.
        gradient = tf.zeros_like(tensor) if gradient is None else gradient
        return hccl_ops.reduce(gradient, "sum", op.get_attr("root_rank"), group=_group(op))

    pairs = zip(op.inputs, gradients, strict=True)
    return [back(tensor, it) if tensor.dtype.is_floating else None for tensor, it in pairs]


def _all_to_all_v(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor | None]:
    data, counts, starts, received_counts, received_starts = op.inputs
    packed_starts = tf.cumsum(counts, exclusive=True)
    packed = hccl_ops.all_to_all_v(
        gradient, received_counts, received_starts, counts, packed_starts, _group(op)
    )
    # An element may have gone to several ranks, or to none.
    places = tf.ragged.range(starts, starts + counts).flat_values
    flat = tf.math.unsorted_segment_sum(packed, places, tf.size(data, tf.int64))
    return [_shaped_like(data, flat), None, None, None, None]


def _all_to_all_v_c(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor | None]:
    data, matrix = op.inputs
    rank, group = op.get_attr("rank"), _group(op)
    sent = hccl_ops.all_to_all_v_c(gradient, tf.transpose(matrix), rank, group=group)
    unsent = tf.zeros([tf.size(data, tf.int64) - tf.size(sent, tf.int64)], data.dtype)
    return [_shaped_like(data, tf.concat([sent, unsent], 0)), None]


def _through_reduction(op: tf.Operation, gradient: tf.Tensor) -> tf.Tensor:
    """From the gradient of the whole reduction to that of this rank's operand."""
    ours, reduction = op.inputs[0], tf.compat.as_str(op.get_attr("reduction"))
    if reduction == "sum":
        return gradient
    if reduction == "prod":
        # The product of the others', without dividing by a zero.
        is_zero = tf.equal(ours, 0)
        zeroes, factor = tf.cast(is_zero, tf.int32), tf.where(is_zero, tf.ones_like(ours), ours)
        others = _combine(op, factor, "prod") / factor
        has_other_zero = _combine(op, zeroes, "sum") > zeroes
        return gradient * tf.where(has_other_zero, tf.zeros_like(ours), others)
    # Ranks that tie share equally, as in `tf.reduce_max`.
    best = op.outputs[0] if op.type == "HcomAllReduce" else _combine(op, ours, reduction)
    wins = tf.cast(tf.equal(ours, best), tf.int32)
    return gradient * tf.cast(wins / _combine(op, wins, "sum"), ours.dtype)


def _combine(op: tf.Operation, tensor: tf.Tensor, reduction: str) -> tf.Tensor:
    return hccl_ops.allreduce(tensor, reduction, fusion=0, group=_group(op))


def _group(op: tf.Operation) -> Any:
    return tf.compat.as_str(op.get_attr("group"))


def _shaped_like(data: tf.Tensor, flat: tf.Tensor) -> tf.Tensor:
    return tf.reshape(flat, tf.shape(data, tf.int64))


tf.RegisterGradient("HcomAllReduce")(_all_reduce)
tf.RegisterGradient("HcomReduce")(_reduce)
tf.RegisterGradient("HcomReduceScatter")(_reduce_scatter)
tf.RegisterGradient("HcomAllGather")(_all_gather)
tf.RegisterGradient("HcomBroadcast")(_broadcast)
tf.RegisterGradient("HcomAllToAllV")(_all_to_all_v)
tf.RegisterGradient("HcomAllToAllVC")(_all_to_all_v_c)
