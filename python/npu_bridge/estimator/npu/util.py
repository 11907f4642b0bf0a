"""What Ascend scripts call to prepare a session."""

import operator

import tensorflow as tf

from . import _repetition

__all__ = ["IterationPerLoop", "set_iteration_per_loop"]


def set_iteration_per_loop(
    sess: tf.compat.v1.Session, train_op: tf.Operation, iterations_per_loop: int = 1
) -> tf.Operation:
    """An op of which each run in `sess` makes `iterations_per_loop` steps of `train_op`.

    Whatever else the run fetches is computed in each step, and returned from the last.
    """
    if _count(iterations_per_loop) == 1 and not _repetition.is_repeating(sess):
        return train_op
    loop = IterationPerLoop()
    repeated = loop.create_iteration_per_loop_var(train_op)
    loop.load_iteration_per_loop_var(sess, iterations_per_loop)
    return repeated


class IterationPerLoop:
    """`set_iteration_per_loop` in two parts, for a graph that is finalized before its session."""

    def __init__(self) -> None:
        self._keys: list[tf.Tensor] = []

    def create_iteration_per_loop_var(self, train_op: tf.Operation) -> tf.Operation:
        """The op to run in place of `train_op`."""
        repeated, key = _repetition.mark(train_op)
        self._keys.append(key)
        return repeated

    def load_iteration_per_loop_var(
        self, sess: tf.compat.v1.Session, iterations_per_loop: int = 1
    ) -> None:
        """Sets the steps that `sess` makes in each run of that op. It may be called again."""
        if not self._keys:
            raise RuntimeError("there is no op to repeat; call create_iteration_per_loop_var first")
        for key in self._keys:
            _repetition.repeat(sess, key, _count(iterations_per_loop))


def _count(iterations: int) -> int:
    if not hasattr(iterations, "__index__") or iterations < 1:
        raise ValueError(f"iterations_per_loop is {iterations!r}; pass an integer of at least 1")
    return operator.index(iterations)
