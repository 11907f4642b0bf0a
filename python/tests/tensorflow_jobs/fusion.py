"""The hints decide which calls are made, and never what they return."""

import os
import re
import time

import numpy as np
import tensorflow as tf

from hccl.manage.api import create_group
from hccl.split.api import set_split_strategy_by_idx, set_split_strategy_by_size
from npu_bridge.hccl import hccl_ops

from .harness import assert_same, in_function, in_session, job, session, v1

GRAPHS = (in_function, in_session)


class Calls:
    """The library's own log of this rank's calls on `float32`."""

    def __init__(self, rank):
        os.environ["HCCL_ENTRY_LOG_ENABLE"] = "1"
        self.log, self.seen = rank.folder / f"rank-{rank.index}.log", 0

    def latest(self):
        calls = re.findall(r"Entry-Hccl(\w+) #.*: count (\d+), type f32", self.log.read_text())
        new, self.seen = calls[self.seen :], len(calls)
        return sorted((name, int(count)) for name, count in new)

    def counts(self):
        return [count for _, count in self.latest()]


def sums(rank, lengths, hints=lambda index: {}):
    inputs = (tf.fill([length], index + rank.index + 0.0) for index, length in enumerate(lengths))
    return [hccl_ops.allreduce(it, "sum", **hints(index)) for index, it in enumerate(inputs)]


def totals(lengths):
    return [np.full(length, 2 * index + 1, np.float32) for index, length in enumerate(lengths)]


@job(2)
def check_split_strategies_cut_the_segments(rank):
    calls, lengths = Calls(rank), [10] * 30
    create_group("own", 2, [0, 1])
    for choose, group, expected in [
        (lambda: None, "own", [10, 290]),
        (lambda: set_split_strategy_by_idx([1, 6, 29], "own"), "own", [20, 50, 230]),
        (lambda: set_split_strategy_by_size([60, 30, 10], "own"), "own", [30, 90, 180]),
        (lambda: set_split_strategy_by_idx([9]), "hccl_world_group", [100, 200]),
    ]:
        choose()
        for mode in GRAPHS:
            found = mode(lambda group=group: sums(rank, lengths, lambda _: {"group": group}))
            assert_same(found, totals(lengths))
            assert calls.counts() == expected, mode


@job(2)
def check_ids_merge_small_nodes_and_zero_merges_none(rank):
    calls, lengths = Calls(rank), [1, 2, 4, 8, 16, 32, 64, 100_000]
    hints = [{"fusion": 2, "fusion_id": index % 2} for index in range(8)]
    hints[4] = hints[6] = {"fusion": 0}
    # In a function, an op that is not merged keeps its place between the others.
    for mode, expected in [(in_session, [5, 16, 42, 64]), (in_function, [5, 10, 16, 32, 64])]:
        assert_same(mode(lambda: sums(rank, lengths, hints.__getitem__)), totals(lengths))
        assert calls.counts() == [*expected, 100_000]


@job(2)
def check_every_kind_merges(rank):
    calls, matrix = Calls(rank), [[1, 2], [3, 0]]

    def build(fusion):
        hints = {"fusion": fusion, "fusion_id": 3}
        inputs = [tf.range(length, dtype=tf.float32) + 10 * rank.index for length in (4, 6)]
        return [
            [hccl_ops.allreduce(it, "max", **hints) for it in inputs],
            [hccl_ops.reduce(it, "sum", 1, **hints) for it in inputs],
            [hccl_ops.allgather(it, 2, **hints) for it in inputs],
            [hccl_ops.reduce_scatter(it, "sum", 2, **hints) for it in inputs],
            [hccl_ops.broadcast([it, rank.index, it + 1], 1, **hints) for it in inputs],
            [hccl_ops.all_to_all_v_c(it, matrix, rank.index, **hints) for it in inputs],
        ]

    for mode in GRAPHS:
        expected = mode(lambda: build(0))
        assert len(calls.latest()) == 14
        assert_same(mode(lambda: build(2)), expected)
        merged = [("AllGather", 10), ("AllReduce", 10), ("AlltoAllVC", 0), ("Broadcast", 20)]
        assert calls.latest() == [*merged, ("Reduce", 10), ("ReduceScatter", 5)]


@job(2)
def check_nodes_that_depend_on_one_another_on_any_rank_stay_apart(rank):
    calls = Calls(rank)

    def build():
        def total(tensor, number):
            return hccl_ops.allreduce(tensor, "sum", fusion=2, fusion_id=number)

        first, second = total(tf.ones([1]), 0), total(tf.ones([2]), 0)
        both = [total(tf.tile(first, [4]), 0), total(tf.tile(second, [4]), 0)]
        third = total(tf.ones([16]), 1)
        fourth = total(tf.tile(third / 2, [2]) if rank.index else tf.ones([32]), 1)
        return [tf.reduce_sum(it) for it in (*both, third, fourth)]

    assert list(map(float, in_session(build))) == [16, 32, 32, 64]
    assert calls.counts() == [3, 12, 16, 32]
    assert list(map(float, in_function(build))) == [16, 32, 32, 64]


@job(2)
def check_a_session_merges_only_what_a_run_needs(rank):
    v1.disable_v2_behavior()
    calls, running = Calls(rank), session()
    inputs = [v1.placeholder(tf.float32, [None]) for _ in range(3)]
    flag = v1.placeholder(tf.bool, [])

    def total(tensor):
        return hccl_ops.allreduce(tensor, "sum", fusion=2, fusion_id=0)

    first, second, third = map(total, inputs)
    doubled, branch = third * 2, tf.cond(flag, lambda: total(inputs[0]), lambda: inputs[0])
    fed = {inputs[0]: [1], inputs[1]: [1, 1]}
    for fetches, more, expected, counts in [
        ([first, second], {}, [2, 4], [3]),
        ([first, second, doubled], {inputs[2]: [1] * 4}, [2, 4, 16], [7]),
        ([first, second, doubled], {third: [5]}, [2, 4, 10], [3]),
        ([first, second, branch], {flag: False}, [2, 4, 1], [3]),
        ([first, second, branch], {flag: True}, [2, 4, 2], [1, 3]),
        ([second], {}, [4], [2]),
    ]:
        assert [it.sum() for it in running.run(fetches, fed | more)] == expected
        assert calls.counts() == counts


@job(2)
def check_a_functions_other_ops_keep_their_order_with_merged_nodes(rank):
    def late():
        rank.wait_until(0, "started")
        time.sleep(0.2)
        rank.reach("arrived")

    def build():
        tf.numpy_function(late if rank.index else lambda: rank.reach("started"), [], [])
        sums(rank, [1, 1, 1], lambda index: {"fusion": 2, "fusion_id": index // 2})
        return tf.numpy_function((rank.folder / "arrived-1").exists, [], tf.bool)

    assert in_function(build)


@job(2)
def check_a_node_that_waits_for_a_peers_result_stays_apart(rank):
    def build():
        first = hccl_ops.allreduce([1.0], "sum", 2, 0)
        if rank.index == 0:
            with tf.control_dependencies([hccl_ops.send(first, 0, 1)]):
                first = tf.identity(first)
        given = hccl_ops.receive([1], tf.float32, 0, 0) if rank.index else [1.0]
        return [first, hccl_ops.allreduce(given, "sum", 2, 0)]

    assert_same(in_session(build), [np.float32([2]), np.float32([3])])
