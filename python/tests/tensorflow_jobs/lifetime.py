"""Joining a job, and leaving it."""

import json
import os

import numpy as np
import pytest
import tensorflow as tf

from hccl import _native
from npu_bridge import npu_init
from npu_bridge.estimator.npu.util import set_iteration_per_loop
from npu_bridge.npu_init import RewriterConfig, get_rank_id, get_rank_size, hccl_ops, npu_ops

from .harness import job, v1


def start_from(**variables):
    del os.environ["HCCL_RANK"]
    os.environ.update({name: str(value) for name, value in variables.items()})


def start_from_rank_table(rank):
    devices = [{"device_id": str(4 + it), "rank_id": str(it)} for it in range(rank.size)]
    # Jobs with equal tables would meet one another.
    server = {"server_id": f"server-{os.getppid()}", "device": devices}
    path = rank.folder / f"table-{rank.index}.json"
    path.write_text(json.dumps({"status": "completed", "version": "1.0", "server_list": [server]}))
    start_from(RANK_TABLE_FILE=path, RANK_ID=rank.index, RANK_SIZE=rank.size)


@job(2)
def check_an_ascend_script_with_a_rank_table(rank):
    start_from_rank_table(rank)
    v1.disable_v2_behavior()
    start, stop = npu_ops.initialize_system(), npu_ops.shutdown_system("stop")
    config = v1.ConfigProto()
    optimizer = config.graph_options.rewrite_options.custom_optimizers.add()
    optimizer.name = "NpuOptimizer"
    optimizer.parameter_map["use_off_line"].b = True
    config.graph_options.rewrite_options.remapping = RewriterConfig.OFF
    config.graph_options.rewrite_options.memory_optimization = RewriterConfig.OFF
    total = hccl_ops.allreduce(np.float32([1, rank.index]), "sum") * 2 + 1 - 1

    with v1.Session(config=config) as running:
        for _ in range(2):
            running.run(start)
            assert (get_rank_id(), get_rank_size()) == (rank.index, 2)
            npu_init.create_group("both", 2, [0, 1])
            assert running.run(set_iteration_per_loop(running, total, 1)).tolist() == [4, 2]
            running.run(stop)
            with pytest.raises(RuntimeError, match="initialize_system"):
                get_rank_id()
        assert running.run(total).tolist() == [4, 2]
        assert running.run(set_iteration_per_loop(running, total, 10)).tolist() == [4, 2]


@job(2)
def check_init_resource_under_torchrun_variables(rank):
    start_from(RANK=rank.index, WORLD_SIZE=2, LOCAL_WORLD_SIZE=2, TORCHELASTIC_RUN_ID=os.getppid())
    v1.disable_eager_execution()

    def place():
        calls = ("get_npu_rank_id", "get_npu_local_rank_id", "get_npu_rank_size")
        return [getattr(npu_init, name)() for name in calls]

    assert place() == [0, 0, 1]
    running, stop = npu_init.init_resource()
    assert place() == [rank.index, rank.index, 2]
    npu_init.shutdown_resource(running, stop)
    npu_init.close_session(running)
    assert place() == [0, 0, 1]
    with pytest.raises(RuntimeError, match="closed Session"):
        running.run(stop)


@job(1)
def check_the_star_import_and_eager_start_up(rank):
    names = {}
    exec("from npu_bridge.npu_init import *", names)
    assert {"npu_ops", "hccl_ops", "RewriterConfig", "NPUDistributedOptimizer"} <= names.keys()
    assert {"get_group_rank_from_world_rank", "set_split_strategy_by_size"} <= names.keys()
    for make in (npu_ops.initialize_system, npu_ops.shutdown_system):
        with pytest.raises(RuntimeError, match="is for graphs"):
            make()


@job(1)
def check_a_lone_process_is_a_job_unless_told_of_others(rank):
    start_from()
    for variable in ("RANK_SIZE", "CM_WORKER_SIZE"):
        os.environ[variable] = "8"
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"{variable} is 8"):
            hccl_ops.allreduce(5, "sum")
        os.environ[variable] = "1"
    assert hccl_ops.allreduce(5, "sum") == 5


@job(2)
def check_the_optimizer_and_the_hook_train_as_one_process_would(rank):
    v1.disable_v2_behavior()
    features = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)

    def train(rows, start, wrap, hooks):
        with tf.Graph().as_default():
            weights, table = v1.Variable([start] * 3), v1.Variable([start] * 8)
            v1.Variable(start, name="unused")
            output = tf.linalg.matvec(features[rows], weights) + tf.gather(table, rows)
            optimizer = wrap(v1.train.MomentumOptimizer(0.1, 0.5))
            counter = v1.train.get_or_create_global_step()
            step = optimizer.minimize(tf.reduce_mean((output - 1) ** 2), counter)
            assert optimizer.get_slot_names() == ["momentum"]
            assert optimizer.get_slot(weights, "momentum").name in str(optimizer.variables())
            with v1.train.MonitoredTrainingSession(hooks=hooks) as running:
                for _ in range(5):
                    running.run(step)
                return np.hstack(running.run([weights, table, counter]))

    hook = npu_init.NPUBroadcastGlobalVariablesHook(1, rank.index)
    rows = np.arange(8)
    found = train(rows[rank.index :: 2], rank.index + 1.0, npu_init.NPUDistributedOptimizer, [hook])
    np.testing.assert_allclose(found, train(rows, 2.0, lambda it: it, []), atol=1e-5)


@job(2, statuses=[0, 0])
def check_an_exit_waits_for_sends(rank):
    get_rank_id()
    if rank.index == 0:
        hccl_ops.send(tf.range(1 << 20), 0, 1)
        rank.reach("exiting")
    else:
        rank.wait_until(0, "exiting")
        assert (hccl_ops.receive([1 << 20], tf.int32, 0, 0).numpy() == np.arange(1 << 20)).all()


@job(2, statuses=[1, 0])
def check_an_uncaught_exception_does_not(rank):
    get_rank_id()
    if rank.index == 0:
        hccl_ops.send(tf.range(1 << 20), 0, 1)
        raise KeyError("on purpose")
    rank.wait_until(0, "exited")
    with pytest.raises(tf.errors.UnknownError, match="rank 0 has exited"):
        hccl_ops.allreduce(1, "sum")


@job(2, statuses=[0, 0])
def check_a_shutdown_reports_a_send_that_nobody_received(rank):
    v1.disable_eager_execution()
    running, stop = npu_init.init_resource()
    if rank.index == 0:
        running.run(hccl_ops.send(tf.range(1 << 20), 3, 1))
        rank.reach("sent")
        with pytest.raises(tf.errors.UnknownError, match=r"Send #0 to rank 1.*has exited"):
            running.run(stop)
    else:
        rank.wait_until(0, "sent")
        running.run(stop)


@job(2)
def check_a_forked_child_is_refused_and_leaves_the_job_alone(rank):
    length, peer = 1 << 20, 1 - rank.index
    hccl_ops.send(np.full(length, rank.index), 0, peer)
    child = os.fork()
    if child == 0:
        try:
            with pytest.raises(RuntimeError, match="before a fork"):
                get_rank_id()
            with pytest.raises(tf.errors.FailedPreconditionError, match="before a fork"):
                hccl_ops.allreduce(1, "sum")
            _native.tf_finish_sends()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    rank.meet("forked")
    assert (hccl_ops.receive([length], tf.int64, 0, peer).numpy() == peer).all()
