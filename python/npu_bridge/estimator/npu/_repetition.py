"""Having a session repeat each run that includes a certain op.

A built step cannot be moved into a `tf.while_loop`. Its variables, conditions and fed tensors
belong to the graph around it, and whatever is fetched beside it, such as the loss, would take a
batch of its own. So the session makes the whole run again, and returns the last one's results.
"""

import warnings
from typing import Any

import numpy as np
import tensorflow as tf


def mark(train_op: Any) -> tuple[Any, tf.Tensor]:
    """An op or tensor that stands for `train_op`, and the placeholder by which it is known.

    Only a session that repeats it feeds that, so any other fails rather than train too little.
    """
    graph = tf.nest.flatten(train_op)[0].graph
    if graph.finalized:
        raise RuntimeError(
            "the graph is finalized; call IterationPerLoop().create_iteration_per_loop_var before "
            "that, and load_iteration_per_loop_var with the session"
        )
    with graph.as_default(), tf.name_scope("IterationPerLoop"):
        key = tf.compat.v1.placeholder(tf.bool, [], "not_set_or_loaded_for_this_session")
        with tf.control_dependencies([key]):
            return (tf.identity if tf.is_tensor(train_op) else tf.group)(train_op), key


def repeat(session: Any, key: tf.Tensor, count: int) -> None:
    session = _raw(session)
    if key.graph is not session.graph:
        raise ValueError("train_op is not in the session's graph; pass the session that runs it")
    if not is_repeating(session):
        session._do_run = _Repeater(session._do_run)
    session._do_run.set_count(key, count)


def is_repeating(session: Any) -> bool:
    return isinstance(getattr(_raw(session), "_do_run", None), _Repeater)


def _raw(session: Any) -> Any:
    """Beneath a monitored session's hooks, which so see the repeated runs as one."""
    if hasattr(session, "run_step_fn"):
        return session.run_step_fn(lambda step_context: step_context.session)
    return session


class _Repeater:
    """Takes the place of `Session._do_run`, which gets fetches and feeds as flat collections."""

    def __init__(self, run: Any) -> None:
        self._run = run
        #: By the op of each key.
        self._counts: dict[tf.Operation, int] = {}
        #: For a run's fetches, the keys that they need, and those that no later mark has replaced.
        self._keys: dict[frozenset[tf.Operation], tuple[list[Any], list[Any]]] = {}

    def set_count(self, key: tf.Tensor, count: int) -> None:
        if key.op not in self._counts:
            self._keys.clear()
        self._counts[key.op] = count

    def __call__(
        self, handle: Any, targets: Any, fetches: Any, feeds: Any, options: Any, metadata: Any
    ) -> Any:
        ends = frozenset([*targets, *(tensor.op for tensor in fetches)])
        if ends not in self._keys:
            self._keys[ends] = self._search(ends, passes_marks=True), self._search(ends)
        keys, latest = self._keys[ends]
        if handle is not None or not keys:
            return self._run(handle, targets, fetches, feeds, options, metadata)
        counts = {self._counts[key] for key in latest}
        if len(counts) > 1:
            raise ValueError(
                f"one run has ops with iterations_per_loop of {sorted(counts)}; run them apart"
            )
        (count,) = counts
        batches = [tensor.deref().name for tensor, value in feeds.items() if np.ndim(value)]
        if batches and count > 1:
            warnings.warn(
                f"all {count} steps of a run get the same fed {', '.join(batches)}; for a new "
                "batch in each, read from a tf.data iterator, or set iterations_per_loop to 1",
                stacklevel=4,
            )
        feeds = feeds | {key.outputs[0].ref(): np.array(True) for key in keys}
        for _ in range(count - 1):
            self._run(None, targets, fetches, feeds, options, None)
        return self._run(None, targets, fetches, feeds, options, metadata)

    def _search(self, ends: frozenset[tf.Operation], passes_marks: bool = False) -> list[Any]:
        found, seen, pending = [], set(ends), list(ends)
        while pending:
            op = pending.pop()
            keys = [it for it in op.control_inputs if it in self._counts]
            found += keys
            if passes_marks or not keys:
                earlier = {*op.control_inputs, *(tensor.op for tensor in op.inputs)} - seen
                seen |= earlier
                pending += earlier
        return found
