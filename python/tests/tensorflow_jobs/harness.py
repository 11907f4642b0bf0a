"""A rank's means to run its part of a job."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


def job(ranks, statuses=None):
    """With `statuses`, the ranks exit as any script does, and must end with those."""

    def describe(check):
        check.statuses, check.exits_normally = statuses or [0] * ranks, statuses is not None
        return check

    return describe


@dataclass
class Rank:
    index: int
    size: int
    folder: Path

    def reach(self, event):
        (self.folder / f"{event}-{self.index}").touch()

    def wait_until(self, peer, event):
        while not (self.folder / f"{event}-{peer}").exists():
            time.sleep(0.005)

    def meet(self, event):
        """A barrier that does not touch the library."""
        self.reach(event)
        for peer in range(self.size):
            self.wait_until(peer, event)


def session(threads=2):
    config = v1.ConfigProto(inter_op_parallelism_threads=threads, use_per_session_threads=True)
    return v1.Session(config=config)


def eagerly(build):
    return tf.nest.map_structure(np.asarray, build())


def in_function(build):
    return eagerly(tf.function(build, autograph=False))


def in_session(build, threads=2):
    with tf.Graph().as_default(), session(threads) as running:
        return tf.nest.map_structure(np.asarray, running.run(build()))


MODES = (eagerly, in_function, in_session)


def assert_same(found, expected, what=""):
    """Equal in structure, shapes, types and values."""
    tf.nest.assert_same_structure(found, expected)
    pairs = zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True)
    for place, (ours, theirs) in enumerate(pairs):
        np.testing.assert_array_equal(ours, theirs, err_msg=f"{what} #{place}", strict=True)
