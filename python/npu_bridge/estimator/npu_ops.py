"""The ops that join and leave the job."""

import tensorflow as tf

from .._raw_ops import OPS

__all__ = ["initialize_system", "shutdown_system"]


def initialize_system(name: str | None = None) -> tf.Operation:
    """An op that joins the job, unless this process is in it, and waits for the other ranks."""
    return _node("NPUInit", name)


def shutdown_system(name: str | None = None) -> tf.Operation:
    """An op that waits for this rank's sends, and then ends all its groups."""
    return _node("NPUShutdown", name)


def _node(kind: str, name: str | None) -> tf.Operation:
    if tf.executing_eagerly():
        raise RuntimeError(
            f"{kind} is for graphs; eager code joins the job by itself, and leaves it on exit"
        )
    return OPS[kind](name=name)
