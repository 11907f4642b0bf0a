"""What Ascend scripts call to prepare a session."""

import tensorflow as tf

__all__ = ["set_iteration_per_loop"]


def set_iteration_per_loop(
    sess: tf.compat.v1.Session, train_op: tf.Operation, iterations_per_loop: int = 1
) -> tf.Operation:
    """Returns `train_op`. A session takes one step in each run, so no other number is accepted."""
    if iterations_per_loop != 1:
        raise ValueError(
            f"iterations_per_loop is {iterations_per_loop!r}, but only an Ascend chip repeats a "
            "step by itself; pass 1, and run the op that many times"
        )
    return train_op
