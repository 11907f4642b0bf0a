"""Ops meet their own counterparts, in whatever order each rank runs them."""

import os
import time

import numpy as np
import tensorflow as tf

from hccl.manage.api import create_group
from npu_bridge.hccl import hccl_ops

from .harness import MODES, assert_same, in_session, job, session, v1


def shuffled(rank, count, length):
    """Tensors that hold their own numbers, and become ready in an order that is this rank's own."""
    tensors, latest = [None] * count, v1.placeholder_with_default(0.0, [])
    for number in np.random.default_rng(rank.index).permutation(count):
        with tf.control_dependencies([latest]):
            latest = tf.random.uniform([], 0, 0)
        tensors[number] = tf.fill([length], float(number)) + latest
    return tensors


def totals(rank, count, length):
    return [np.full(length, rank.size * number, np.float32) for number in range(count)]


@job(3)
def check_fifty_allreduces_with_one_thread_or_eight(rank):
    for threads, length in [(1, 4), (8, 4), (1, 70_000), (8, 70_000)]:
        with tf.Graph().as_default(), session(threads) as running:
            sums = [hccl_ops.allreduce(it, "sum") for it in shuffled(rank, 50, length)]
            for _ in range(10 if length == 4 else 2):
                assert_same(running.run(sums), totals(rank, 50, length))


@job(2)
def check_a_thousand_waiting_ops_cost_no_threads_and_hold_up_no_other(rank):
    """Rank 1 ends each op before it starts the next, from the last to the first."""
    counts = []

    def count_threads():
        counts.append(len(os.listdir("/proc/self/task")))
        return np.float32(1)

    def build():
        one, sums = tf.numpy_function(count_threads, [], tf.float32), {}
        for number in reversed(range(1000)):
            earlier = [sums[number + 1]] if rank.index and sums else []
            with tf.control_dependencies(earlier):
                sums[number] = hccl_ops.allreduce(one * number, "sum")
            if number == 500:
                with tf.control_dependencies([sums[number]]):
                    halfway = tf.numpy_function(count_threads, [], tf.float32)
        return tf.stack([sums[number] for number in range(1000)]) * halfway

    hccl_ops.allreduce(0, "sum")
    assert_same(in_session(build, threads=1), 2 * np.arange(1000, dtype=np.float32))
    assert counts[1] <= counts[0]


@job(2)
def check_calls_of_one_function_in_a_session(rank):
    total = tf.function(lambda tensor: hccl_ops.allreduce(tensor, "sum"), autograph=False)
    for threads in (1, 8):
        found = in_session(lambda: [total(it) for it in shuffled(rank, 20, 2)], threads)
        assert_same(found, totals(rank, 20, 2))


@job(2)
def check_parallel_iterations_of_nested_loops(rank):
    def delayed(number):
        time.sleep(0.004 * (number if rank.index else 8 - number))
        return number

    def total(number):
        late = tf.numpy_function(delayed, [number], tf.int32, stateful=False)
        return hccl_ops.allreduce(tf.ensure_shape(late, []), "sum")

    def build():
        numbers = tf.reshape(tf.range(9), [3, 3])
        return tf.map_fn(lambda row: tf.map_fn(total, row), numbers)

    for enable in (v1.enable_control_flow_v2, v1.disable_control_flow_v2):
        enable()
        assert_same(in_session(build, 8), 2 * np.arange(9, dtype=np.int32).reshape(3, 3))


@job(3)
def check_graphs_may_differ_in_other_nodes_and_groups(rank):
    if rank.index < 2:
        create_group("first two: Ω", 2, [0, 1])

    def build():
        ours, extra = tf.constant(rank.index + 1), []
        for _ in range(rank.index):
            extra.append(
                tf.cond(tf.random.uniform([]) < 2, lambda: ours, lambda: -ours, name="own")
            )
        if rank.index < 2:
            extra.append(hccl_ops.allreduce(ours, "sum", group="first two: Ω"))
        total = hccl_ops.allreduce(ours, "sum")
        branch = tf.cond(total > 0, lambda: hccl_ops.allreduce(ours, "max"), lambda: ours)
        looped = tf.while_loop(lambda it: it < 20, lambda it: [hccl_ops.allreduce(it, "sum")], [1])
        return [total, branch, *looped, *extra]

    expected = [[6, 3, 27, 3], [6, 3, 27, 2, 3], [6, 3, 27, 3, 3]][rank.index]
    for mode in MODES:
        assert list(map(int, mode(build))) == expected


@job(2)
def check_name_scopes_match_ops_built_in_different_orders(rank):
    def build():
        sums = {}
        for number in [1, 2, 3][:: 1 if rank.index else -1]:
            with tf.name_scope(f"layer{number}"):
                sums[number] = hccl_ops.allreduce(number, "sum")
        return sums

    assert in_session(build) == {1: 2, 2: 4, 3: 6}


@job(2)
def check_both_send_first_and_tags_match_out_of_order(rank):
    peer, lengths = 1 - rank.index, {7: 3, 0: 3, 2**40: 300_000, 3: 300_000}

    def payload(source, tag):
        return np.full(lengths[tag], tag + source, np.int64)

    def build():
        earlier, received = [], {}
        for tag in lengths:
            with tf.control_dependencies(earlier):
                sent = hccl_ops.send(tf.fill([lengths[tag]], np.int64(tag + rank.index)), tag, peer)
            earlier = [sent] if sent else []
        for tag in reversed(lengths):
            with tf.control_dependencies(earlier):
                received[tag] = hccl_ops.receive([lengths[tag]], tf.int64, tag, peer)
            earlier = [received[tag]]
        return received

    for mode in MODES:
        assert_same(mode(build), {tag: payload(peer, tag) for tag in lengths})


@job(2)
def check_sends_of_one_tag_keep_their_order_and_their_values(rank):
    v1.disable_v2_behavior()
    variable, running = v1.Variable(tf.zeros([100_000])), session()
    running.run([variable.initializer, hccl_ops.allreduce(0, "sum")])
    if rank.index == 0:
        with tf.control_dependencies([hccl_ops.send(variable, 1, 1)]):
            step = variable.assign_add(tf.ones([100_000]))
        for _ in range(5):
            running.run(step)
        rank.reach("sent")
    else:
        received = hccl_ops.receive([100_000], tf.float32, 1, 0)
        rank.wait_until(0, "sent")
        assert [set(running.run(received)) for _ in range(5)] == [{0}, {1}, {2}, {3}, {4}]


@job(2)
def check_a_sender_that_is_far_ahead_waits(rank):
    hccl_ops.allreduce(0, "sum")
    shape = [257, 1 << 20]
    if rank.index == 0:
        hccl_ops.send(tf.ones(shape, tf.int8), 0, 1)
        rank.reach("first")
        hccl_ops.send(tf.ones([1 << 20]), 1, 1)
        assert (rank.folder / "receiving-1").exists()
    else:
        rank.wait_until(0, "first")
        time.sleep(0.2)
        rank.reach("receiving")
        assert tf.reduce_min(hccl_ops.receive([1 << 20], tf.float32, 1, 0)) == 1
        assert hccl_ops.receive(shape, tf.int8, 0, 0).numpy().all()
