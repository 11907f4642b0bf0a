"""The base of optimizers that add to another."""

from typing import Any

import tensorflow as tf


class Wrapper(tf.compat.v1.train.Optimizer):  # type: ignore[misc]
    """Leaves everything to `optimizer`."""

    def __init__(self, optimizer: tf.compat.v1.train.Optimizer, name: str) -> None:
        super().__init__(use_locking=False, name=name)
        self._optimizer = optimizer
        self._track_trackable(optimizer, "optimizer")

    def compute_gradients(self, *values: Any, **named: Any) -> list[tuple[Any, tf.Variable]]:
        return list(self._optimizer.compute_gradients(*values, **named))

    def apply_gradients(self, *values: Any, **named: Any) -> tf.Operation:
        return self._optimizer.apply_gradients(*values, **named)

    def get_slot(self, *values: Any, **named: Any) -> tf.Variable | None:
        return self._optimizer.get_slot(*values, **named)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()
