"""Starting every rank's Keras model from the same variables."""

import contextlib
from typing import Any

import tensorflow as tf

from ..._replicas import assign_from_root

__all__ = ["NPUBroadcastGlobalVariablesCallback"]


class NPUBroadcastGlobalVariablesCallback(tf.keras.callbacks.Callback):  # type: ignore[misc]
    """Gives every rank the root's weights and optimizer state, before the first step of a `fit`."""

    def __init__(self, root_rank: int) -> None:
        super().__init__()
        self._root_rank = root_rank

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        train = getattr(model, "train_function", None)
        if train is None or not tf.executing_eagerly():
            self._broadcast()
            return

        # Keras may not know the variables' shapes before it has the data.
        def first_step(iterator: Any) -> Any:
            model.train_function = train
            self._build(iterator)
            count = self._broadcast()
            logs = train(iterator)
            if len(self._variables()) != count:
                self._broadcast()
            return logs

        model.train_function = first_step

    def _build(self, iterator: Any) -> None:
        """Makes the variables that a step would, by tracing one without running it."""
        model = self.model
        if model.run_eagerly or (model.built and getattr(model.optimizer, "built", False)):
            return
        # The real step may do without a trace like this one, and otherwise reports the error.
        with contextlib.suppress(Exception):
            tf.function(model.train_step).get_concrete_function(iterator.element_spec)

    def _variables(self) -> list[Any]:
        """Not the state of random generators, so that ranks keep their own dropout masks."""
        state = getattr(getattr(self.model, "optimizer", None), "variables", [])
        return [*self.model.weights, *(state() if callable(state) else state)]

    def _broadcast(self) -> int:
        variables = self._variables()
        with tf.name_scope(type(self).__name__):
            assignments = assign_from_root(variables, self._root_rank)
        if not tf.executing_eagerly():
            tf.compat.v1.keras.backend.get_session().run(assignments)
        return len(variables)
