"""Making a process group's communicator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from .._native import Communicator
from ._errors import CAUGHT, translate
from ._membership import Membership
from ._options import Options, Settings, name_of, settings_of
from ._store import share_root_info


@dataclass
class Joined:
    """The `pg_options` of a default group whose ranks have met already."""

    ranks: Communicator
    options: Options | None


def join(group: Any, options: object) -> Membership:
    """`group` is what PyTorch tells the maker of a backend."""
    members = group.global_ranks_in_group
    try:
        if isinstance(options, Joined):
            job = options.ranks.subset(range(group.group_size))
            job._set_global_ranks(range(job.size))
            return Membership.of(job, settings_for(group, options.options))
        settings = settings_for(group, options)
        default = membership_of(None) if members and dist.is_initialized() else None
        if default and (whole := default.job):
            return Membership(whole.subset(members, settings.of_group()), settings)
    except CAUGHT as error:
        raise translate(error) from None
    return join_by_store(group.store, group.group_rank, group.group_size, settings, members)


def settings_for(group: Any, options: object) -> Settings:
    name = name_of(group.group_id, getattr(group, "group_desc", ""))
    return settings_of(options, group.timeout, name)


def join_by_store(
    store: Store, rank: int, size: int, settings: Settings, global_ranks: Sequence[int] = ()
) -> Membership:
    """With links of its own. `hccl status` shows the `global_ranks`, if each rank has one."""
    try:
        timeout, config = settings.join_timeout or settings.timeout, settings.of_links()
        job = Communicator(share_root_info(store, rank, size, timeout, config), rank, size, config)
        if len(global_ranks) == size:
            job._set_global_ranks(global_ranks)
        return Membership.of(job, settings)
    except CAUGHT as error:
        raise translate(error) from None


def membership_of(group: dist.ProcessGroup | None) -> Membership | None:
    """`None` if another backend serves its CPU tensors. With no `group`, the default one's."""
    holder: Any = group or dist.group.WORLD
    if holder is not None and not hasattr(holder, "_membership"):
        try:
            holder = holder._get_backend(torch.device("cpu"))
        except (AttributeError, RuntimeError):
            return None
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps a backend.
    return getattr(getattr(holder, "wrapped_pg", holder), "_membership", None)
