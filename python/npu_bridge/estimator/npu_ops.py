"""The ops that join and leave the job, and dropout."""

from typing import Any

import tensorflow as tf

from .._raw_ops import OPS

__all__ = ["dropout", "initialize_system", "shutdown_system"]


def initialize_system(name: str | None = None) -> tf.Operation:
    """An op that joins the job, unless this process is in it, and waits for the other ranks."""
    return _node("NPUInit", name)


def shutdown_system(name: str | None = None) -> tf.Operation:
    """An op that waits for this rank's sends, and then ends all its groups."""
    return _node("NPUShutdown", name)


def dropout(
    x: Any,
    keep_prob: Any,
    noise_shape: Any = None,
    seed: int | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """`tf.nn.dropout`, given the chance to keep an element rather than to drop it."""
    x = tf.convert_to_tensor(x)
    if tf.is_tensor(keep_prob):
        rate = tf.cast(1 - keep_prob, x.dtype)
    elif 0 < keep_prob <= 1:
        rate = 1 - float(keep_prob)
    else:
        raise ValueError(f"keep_prob is {keep_prob!r}; it must be above 0 and at most 1")
    return tf.nn.dropout(x, rate, noise_shape, seed, name)


def _node(kind: str, name: str | None) -> tf.Operation:
    if tf.executing_eagerly():
        raise RuntimeError(
            f"{kind} is for graphs; eager code joins the job by itself, and leaves it on exit"
        )
    return OPS[kind](name=name)
