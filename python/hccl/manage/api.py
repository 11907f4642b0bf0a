"""Making groups of ranks, and asking about them.

The first call joins the job, unless an op has, and so waits for the other ranks. A bad argument,
or a group that this rank is not in, is a `ValueError`.
"""

from collections.abc import Iterable

from .. import _native

__all__ = [
    "create_group",
    "destroy_group",
    "get_group_rank_from_world_rank",
    "get_local_rank_id",
    "get_local_rank_size",
    "get_rank_id",
    "get_rank_size",
    "get_world_rank_from_group_rank",
]

WORLD = "hccl_world_group"


def create_group(group: str, rank_num: int, rank_ids: Iterable[int]) -> None:
    """Makes a group of `rank_num` ranks of the world, numbered in the order given.

    Only its members call this, and it does not wait for them.
    """
    members = list(rank_ids)
    if len(members) != rank_num:
        raise ValueError(f"rank_num is {rank_num!r}, but rank_ids lists {len(members)} ranks")
    _native.tf_create_group(group, members)


def destroy_group(group: str) -> None:
    """Forgets a group that `create_group` has made. Its unfinished ops go on."""
    _native.tf_destroy_group(group)


def get_rank_size(group: str = WORLD) -> int:
    """The number of ranks in the group."""
    return len(_native.tf_members(group))


def get_rank_id(group: str = WORLD) -> int:
    """This rank's number in the group."""
    return _native.tf_rank(group)


def get_local_rank_size(group: str = WORLD) -> int:
    """The number of the group's ranks on this server."""
    return len(_native.tf_local_ranks(group))


def get_local_rank_id(group: str = WORLD) -> int:
    """This rank's number among the group's ranks on this server."""
    return _native.tf_local_ranks(group).index(get_rank_id(group))


def get_world_rank_from_group_rank(group: str, group_rank_id: int) -> int:
    """The number in the world of the group's rank `group_rank_id`."""
    members = _native.tf_members(group)
    if group_rank_id not in range(len(members)):
        last = len(members) - 1
        raise ValueError(f"group_rank_id is {group_rank_id!r}; {group!r} has ranks 0 to {last}")
    return members[group_rank_id]


def get_group_rank_from_world_rank(world_rank_id: int, group: str) -> int:
    """The number in the group of the world's rank `world_rank_id`."""
    members = _native.tf_members(group)
    if world_rank_id not in members:
        raise ValueError(f"rank {world_rank_id!r} of the world is not a member of {group!r}")
    return members.index(world_rank_id)
