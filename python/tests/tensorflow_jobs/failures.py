"""Mistakes and lost ranks end in errors that say what to do."""

import os
import signal

import pytest
import tensorflow as tf

import hccl
from hccl.manage.api import create_group, get_rank_id
from npu_bridge.hccl import hccl_ops

from .harness import MODES, in_session, job, session, v1

Invalid = tf.errors.InvalidArgumentError


@job(1)
def check_a_communicator_reads_tensors_but_never_writes_them(rank):
    with hccl.Communicator.from_env() as world:
        for dtype in (tf.float32, tf.bfloat16):
            ones, zeros = tf.constant([1, 1], dtype), tf.constant([0, 0], dtype)
            with pytest.raises(ValueError, match="out is read-only"):
                world.all_reduce(ones, zeros)
            world.broadcast(ones, root=0)


@job(1)
def check_bad_arguments_are_refused_as_the_op_is_made(rank):
    v1.disable_eager_execution()
    ones = tf.ones([3])
    for make, error, message in [
        (lambda: hccl_ops.allreduce(ones, "mean"), ValueError, "use 'sum'"),
        (lambda: hccl_ops.allreduce(ones, "sum", 3), ValueError, "fusion is 3"),
        (lambda: hccl_ops.allreduce(ones, "sum", "group"), TypeError, "fusion is 'group'"),
        (lambda: hccl_ops.allreduce(ones, "sum", 2, -2), ValueError, "fusion_id is -2"),
        (lambda: hccl_ops.allreduce(ones, "sum", group=0), TypeError, "give its name"),
        (lambda: hccl_ops.allreduce([True], "sum"), TypeError, "bool"),
        (lambda: hccl_ops.allgather(["text"], 1), TypeError, "string"),
        (lambda: hccl_ops.allgather(ones, 1, fusion=1), ValueError, "fusion is 1"),
        (lambda: hccl_ops.allgather(1.0, 1), ValueError, "scalar"),
        (lambda: hccl_ops.allgather(ones, 0), ValueError, "rank_size is 0"),
        (lambda: hccl_ops.reduce_scatter(ones, "sum", 2), ValueError, "multiple of 2"),
        (lambda: hccl_ops.reduce(ones, "sum", -1), ValueError, "root_rank is -1"),
        (lambda: hccl_ops.broadcast(ones, 0), TypeError, "pass a list"),
        (lambda: hccl_ops.send(ones, 0.5, 0), TypeError, "sr_tag is 0.5"),
        (lambda: hccl_ops.receive([None], tf.int8, 0, 0), ValueError, "every axis"),
        (lambda: hccl_ops.all_to_all_v_c(ones, [[1.5]], 0), TypeError, "must be integers"),
    ]:
        with pytest.raises(error, match=message):
            make()
    assert hccl_ops.broadcast([], 0) == []


@job(2)
def check_bad_arguments_that_show_only_in_a_run_lose_nothing(rank):
    ones, huge = tf.ones([4]), 2**62

    def unknown(operator, value):
        return tf.function(operator, input_signature=[tf.TensorSpec(None)], autograph=False)(value)

    def exchange(*layout):
        return hccl_ops.all_to_all_v(ones, *layout)

    for call, message in [
        (lambda: hccl_ops.allgather(ones, 3), "rank_size is 3; in this group it must be 2"),
        (lambda: hccl_ops.reduce_scatter(ones, "sum", 4), "rank_size is 4"),
        (lambda: hccl_ops.reduce(ones, "sum", 2), "root is 2"),
        (lambda: hccl_ops.broadcast([ones], 2), "root is 2"),
        (lambda: hccl_ops.send(ones, 0, 2), "destination is 2"),
        (lambda: hccl_ops.receive([1], tf.int8, 0, 2), "source is 2"),
        (lambda: hccl_ops.receive([huge], tf.int64, 0, 0), "no tensor can have"),
        (lambda: hccl_ops.receive([1] * 300, tf.int64, 0, 0), "no tensor can have"),
        (lambda: hccl_ops.allreduce(["text"], "sum"), "string"),
        (lambda: unknown(lambda it: hccl_ops.allgather(it, 2), 1.0), "scalar"),
        (lambda: unknown(lambda it: hccl_ops.reduce_scatter(it, "sum", 2), ones[:3]), "length 3"),
        (lambda: exchange([1], [0, 1], [1, 1], [0, 1]), "send_counts has the shape"),
        (lambda: exchange([1, 1], [0, -1], [1, 1], [0, 1]), "send_displacements has -1"),
        (lambda: exchange([2, 2], [0, 3], [2, 2], [0, 2]), "has 4 elements"),
        (lambda: exchange([2, 2], [0, 2], [2, 2], [0, 1]), "overlap"),
        (lambda: exchange([2, 2], [0, 2], [2, huge], [0, huge]), "no tensor can have"),
        (lambda: hccl_ops.all_to_all_v_c(ones, [2, 2, 2, 2], rank.index), "has the shape"),
        (lambda: hccl_ops.all_to_all_v_c(ones, [[3, 3], [3, 3]], rank.index), "has 4 elements"),
        (lambda: hccl_ops.all_to_all_v_c(ones, [[2, 2], [2, 2]], 1 - rank.index), "rank is"),
    ]:
        with pytest.raises(Invalid, match=message):
            call()
    with pytest.raises(tf.errors.ResourceExhaustedError):
        hccl_ops.receive([2**56], tf.int8, 0, 0)
    assert hccl_ops.allreduce(1, "sum") == 2


@job(2)
def check_a_mismatch_fails_its_group_alone(rank):
    for mode in MODES:
        group = mode.__name__
        create_group(group, 2, [0, 1])
        for _ in range(2):
            with pytest.raises(Invalid, match=r"the count is \d on rank \d but \d on rank \d"):
                mode(
                    lambda group=group: hccl_ops.allreduce(
                        [1] * (rank.index + 1), "sum", group=group
                    )
                )
    with pytest.raises(Invalid, match="the operation is"):
        [hccl_ops.allreduce, lambda it, _: hccl_ops.allgather(it, 2)][rank.index]([1], "sum")


@job(2)
def check_a_timeout_names_the_node_and_the_late_rank(rank):
    os.environ["HCCL_EXEC_TIMEOUT"] = "1"
    get_rank_id()

    def build():
        with tf.name_scope("lonely"):
            return hccl_ops.allreduce(1, "sum")

    if rank.index == 0:
        message = r'rank 1.*every rank must run a node named "lonely/HcomAllReduce"'
        with pytest.raises(tf.errors.DeadlineExceededError, match=message):
            in_session(build)


@job(2, statuses=[0, -signal.SIGKILL])
def check_a_killed_rank_ends_all_waiting_ops(rank):
    v1.disable_eager_execution()
    get_rank_id()
    if rank.index == 1:
        rank.wait_until(0, "running")
        os.kill(os.getpid(), signal.SIGKILL)
    sums = [hccl_ops.allreduce(tf.ones([number**3]), "sum") for number in range(50)]
    signal_op = tf.numpy_function(lambda: rank.reach("running"), [], [])
    with pytest.raises(tf.errors.UnknownError, match="rank 1 has exited"):
        session().run([sums, signal_op])
