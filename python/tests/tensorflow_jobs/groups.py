"""`hccl.manage.api` and `hccl.split.api`."""

import os

import numpy as np
import pytest
import tensorflow as tf

from hccl import _native
from hccl.manage import api
from hccl.split.api import set_split_strategy_by_idx, set_split_strategy_by_size
from npu_bridge.hccl import hccl_ops

from .harness import job

WORLD = "hccl_world_group"


@job(3)
def check_a_groups_ranks_keep_their_order(rank):
    assert (api.get_rank_id(), api.get_rank_size()) == (rank.index, 3)
    assert (api.get_local_rank_id(), api.get_local_rank_size()) == (rank.index, 3)
    if rank.index == 1:
        with pytest.raises(ValueError, match="must include the caller"):
            api.create_group("ends", 2, [2, 0])
        with pytest.raises(ValueError, match='in no group named "ends"'):
            api.get_rank_size("ends")
        with pytest.raises(tf.errors.InvalidArgumentError, match='in no group named "ends"'):
            hccl_ops.allreduce(1, "sum", group="ends")
        return
    for members in ([2, 0], [0, 2], [2, 0]):
        api.create_group("ends", 2, np.array(members))
        ours = members.index(rank.index)
        assert (api.get_rank_id("ends"), api.get_rank_size("ends")) == (ours, 2)
        assert (api.get_local_rank_id("ends"), api.get_local_rank_size("ends")) == (ours, 2)
        assert [api.get_world_rank_from_group_rank("ends", it) for it in (0, 1)] == members
        assert [api.get_group_rank_from_world_rank(it, "ends") for it in members] == [0, 1]
        assert hccl_ops.allgather([rank.index], 2, "ends").numpy().tolist() == members
        assert hccl_ops.broadcast([rank.index], 1, group="ends")[0] == members[1]
        hccl_ops.send(rank.index, 0, 1 - ours, "ends")
        assert hccl_ops.receive([], tf.int32, 0, 1 - ours, "ends") == 2 - rank.index
        with pytest.raises(ValueError, match="not a member"):
            api.get_group_rank_from_world_rank(1, "ends")
        api.destroy_group("ends")
        with pytest.raises(ValueError, match="in no group"):
            api.get_rank_id("ends")


@job(2)
def check_over_tcp_each_rank_is_a_server(rank):
    os.environ.update(HCCL_LINK="tcp", HCCL_SOCKET_IFNAME="lo")
    assert (api.get_local_rank_id(), api.get_local_rank_size()) == (0, 1)
    assert (hccl_ops.allreduce(tf.ones([300_000]), "sum").numpy() == 2).all()


@job(2)
def check_groups_made_in_different_orders_yield_no_data(rank):
    for name in ["a", "b"][:: 1 if rank.index else -1]:
        api.create_group(name, 2, [0, 1])
    with pytest.raises(tf.errors.InvalidArgumentError, match="the group's name"):
        hccl_ops.allreduce(1, "sum", group="ab"[1 - rank.index])


@job(1)
def check_bad_groups_are_refused(rank):
    api.create_group("x" * 127, 1, [0])
    for call, arguments, message in [
        (api.create_group, (WORLD, 1, [0]), "already named"),
        (api.create_group, ("x" * 127, 1, [0]), "already named"),
        (api.create_group, ("é" * 64, 1, [0]), "128 bytes"),
        (api.create_group, ("", 1, [0]), "0 bytes"),
        (api.create_group, ("new", 2, [0]), "rank_num is 2"),
        (api.create_group, ("new", 2, [0, 0]), "rank 0 twice"),
        (api.create_group, ("new", 2, [0, 1]), "a member is 1"),
        (api.create_group, ("new", 2, [0, -1]), "negative"),
        (api.create_group, ("new", 0, []), "must include the caller"),
        (api.destroy_group, (WORLD,), "cannot be destroyed"),
        (api.destroy_group, ("new",), "in no group"),
        (api.get_world_rank_from_group_rank, (WORLD, -1), "ranks 0 to 0"),
        (api.get_world_rank_from_group_rank, (WORLD, 1), "ranks 0 to 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(*arguments)


@job(1)
def check_split_strategies(rank):
    assert _native.tf_split(WORLD) == [96.54, 3.46]
    set_split_strategy_by_idx([20, 100, 159])
    assert _native.tf_split(WORLD) == [20, 100, 159]
    assert not _native.tf_is_initialized()
    set_split_strategy_by_size([60, 20, 20])
    set_split_strategy_by_idx([5])
    for call, segments, message in [
        (set_split_strategy_by_idx, [], "0 segments"),
        (set_split_strategy_by_idx, range(9), "9 segments"),
        (set_split_strategy_by_idx, [3, 3], "greater than"),
        (set_split_strategy_by_idx, [-1, 3], "negative"),
        (set_split_strategy_by_size, [10] * 10, "10 segments"),
        (set_split_strategy_by_size, [60, 30], "sum to 100"),
        (set_split_strategy_by_size, [110, -10], "negative"),
        (set_split_strategy_by_size, [float("nan")], "sum to 100"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(segments)
    with pytest.raises(ValueError, match="in no group"):
        set_split_strategy_by_size([100], "own")

    api.create_group("own", 1, [0])
    set_split_strategy_by_idx([7], "own")
    assert (_native.tf_split(WORLD), _native.tf_split("own")) == ([60, 20, 20], [7])
    api.destroy_group("own")
    assert _native.tf_split("own") == [96.54, 3.46]
