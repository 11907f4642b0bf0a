"""All that a script needs, for `from npu_bridge.npu_init import *`."""

import tensorflow as tf
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig

from hccl import _native
from hccl.manage.api import (
    create_group,
    destroy_group,
    get_group_rank_from_world_rank,
    get_local_rank_id,
    get_local_rank_size,
    get_rank_id,
    get_rank_size,
    get_world_rank_from_group_rank,
)
from hccl.split.api import set_split_strategy_by_idx, set_split_strategy_by_size

from .estimator import npu_ops
from .estimator.npu import util
from .estimator.npu.npu_hook import NPUBroadcastGlobalVariablesHook
from .estimator.npu.npu_optimizer import NPUDistributedOptimizer
from .hccl import hccl_ops

__all__ = [
    "NPUBroadcastGlobalVariablesHook",
    "NPUDistributedOptimizer",
    "RewriterConfig",
    "close_session",
    "create_group",
    "destroy_group",
    "get_group_rank_from_world_rank",
    "get_local_rank_id",
    "get_local_rank_size",
    "get_npu_local_rank_id",
    "get_npu_rank_id",
    "get_npu_rank_size",
    "get_rank_id",
    "get_rank_size",
    "get_world_rank_from_group_rank",
    "hccl_ops",
    "init_resource",
    "npu_ops",
    "set_split_strategy_by_idx",
    "set_split_strategy_by_size",
    "shutdown_resource",
    "util",
]


def init_resource() -> tuple[tf.compat.v1.Session, tf.Operation]:
    """Joins the job, and returns a session on the default graph and the op that leaves the job."""
    start, stop = npu_ops.initialize_system(), npu_ops.shutdown_system()
    session = tf.compat.v1.Session()
    session.run(start)
    return session, stop


def shutdown_resource(sess: tf.compat.v1.Session, shutdown_op: tf.Operation) -> None:
    """Leaves the job that `init_resource` has joined."""
    sess.run(shutdown_op)


def close_session(sess: tf.compat.v1.Session) -> None:
    """Closes the session that `init_resource` has made."""
    sess.close()


def get_npu_rank_id() -> int:
    """This rank's number, or 0 while it is in no job."""
    return get_rank_id() if _native.tf_is_initialized() else 0


def get_npu_local_rank_id() -> int:
    """This rank's number on its server, or 0 while it is in no job."""
    return get_local_rank_id() if _native.tf_is_initialized() else 0


def get_npu_rank_size() -> int:
    """The number of ranks, or 1 while this one is in no job."""
    return get_rank_size() if _native.tf_is_initialized() else 1
