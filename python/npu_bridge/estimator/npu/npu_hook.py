"""Starting every rank from the same variables."""

import tensorflow as tf

from ..._replicas import assign_from_root

__all__ = ["NPUBroadcastGlobalVariablesHook"]


class NPUBroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):  # type: ignore[misc]
    """Gives every rank the root's global variables, once they are initialized or restored.

    `index`, the caller's own rank, is not needed.
    """

    def __init__(self, root_rank: int = 0, index: int | None = None) -> None:
        self._root_rank = root_rank
        self._assignments: list[tf.Operation] = []

    def begin(self) -> None:
        variables = tf.compat.v1.global_variables()
        with tf.name_scope(type(self).__name__):
            self._assignments = list(map(tf.group, assign_from_root(variables, self._root_rank)))

    def after_create_session(
        self, session: tf.compat.v1.Session, coord: tf.train.Coordinator
    ) -> None:
        session.run(self._assignments)
