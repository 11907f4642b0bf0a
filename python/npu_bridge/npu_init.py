"""All that a script needs, for `from npu_bridge.npu_init import *`."""

from collections.abc import Iterable
from typing import Any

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
from .estimator.npu import npu_convert_dropout, util
from .estimator.npu.npu_callbacks import NPUBroadcastGlobalVariablesCallback
from .estimator.npu.npu_hook import NPUBroadcastGlobalVariablesHook
from .estimator.npu.npu_loss_scale_manager import (
    ExponentialUpdateLossScaleManager,
    FixedLossScaleManager,
)
from .estimator.npu.npu_loss_scale_optimizer import NPULossScaleOptimizer
from .estimator.npu.npu_optimizer import (
    NPUDistributedOptimizer,
    NPUOptimizer,
    allreduce,
    npu_allreduce,
    npu_distributed_optimizer_wrapper,
)
from .estimator.npu.util import IterationPerLoop, set_iteration_per_loop
from .estimator.npu_unary_ops import npu_unary_ops
from .hccl import hccl_ops

__all__ = [
    "ExponentialUpdateLossScaleManager",
    "FixedLossScaleManager",
    "IterationPerLoop",
    "NPUBroadcastGlobalVariablesCallback",
    "NPUBroadcastGlobalVariablesHook",
    "NPUDistributedOptimizer",
    "NPULossScaleOptimizer",
    "NPUOptimizer",
    "RewriterConfig",
    "allreduce",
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
    "npu_allreduce",
    "npu_callbacks_append",
    "npu_config_proto",
    "npu_convert_dropout",
    "npu_distributed_optimizer_wrapper",
    "npu_hooks_append",
    "npu_ops",
    "npu_tf_optimizer",
    "npu_unary_ops",
    "set_iteration_per_loop",
    "set_keras_session_npu_config",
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
    """Closes a session from `init_resource` or `set_keras_session_npu_config`."""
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


def npu_config_proto(
    config_proto: tf.compat.v1.ConfigProto | None = None,
) -> tf.compat.v1.ConfigProto:
    """The given config, or a new one. The ops need no setting."""
    return tf.compat.v1.ConfigProto() if config_proto is None else config_proto


def set_keras_session_npu_config(
    config: tf.compat.v1.ConfigProto | None = None,
) -> tf.compat.v1.Session:
    """A new session, which becomes Keras 2's. Keras 3 uses none."""
    session, backend = tf.compat.v1.Session(config=config), tf.compat.v1.keras.backend
    if hasattr(backend, "set_session"):
        backend.set_session(session)
    return session


def npu_hooks_append(hooks_list: Iterable[Any] | None = None) -> list[Any]:
    """These session hooks, and one that gives every rank the variables of rank 0."""
    return [*(hooks_list or ()), NPUBroadcastGlobalVariablesHook(0)]


def npu_callbacks_append(callbacks_list: Iterable[Any] | None = None) -> list[Any]:
    """These Keras callbacks, and one that gives every rank the variables of rank 0."""
    return [*(callbacks_list or ()), NPUBroadcastGlobalVariablesCallback(0)]


def npu_tf_optimizer(opt: Any) -> Any:
    """The same optimizer, which averages its gradients if the job has several ranks."""
    return npu_distributed_optimizer_wrapper(opt) if get_rank_size() > 1 else opt
