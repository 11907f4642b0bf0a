"""A process group's communicator, from its making to the end of the process."""

import atexit
import os
from typing import Any

import torch.distributed as dist

from .._exit import script_has_failed
from .._native import Communicator
from ._copier import Copier
from ._errors import CAUGHT, translate
from ._futures import Completer
from ._options import configs_of
from ._store import share_root_info
from ._watcher import watcher


class Membership:
    """This rank's part in one process group."""

    def __init__(self, world: Communicator) -> None:
        self.world = world
        # The default group keeps the communicator of which all groups are subsets. It makes
        # no calls, so they share its links and nothing else.
        self.job: Communicator | None = None
        self.completer, self.copier = Completer(), Copier()
        _open.add(self)

    def close(self) -> None:
        """Finishes the collectives, and lets the callbacks of all futures run."""
        if self in _open:
            _open.remove(self)
            self.job = None
            try:
                self.world.close()
            except CAUGHT as error:
                raise translate(error) from None
            finally:
                watcher.catch_up()
                self.completer.join()
                if not _open:
                    watcher.stop()


_open: set[Membership] = set()
_default: Membership | None = None


def join(group: Any, options: object) -> Membership:
    """`group` is what PyTorch tells the maker of a backend."""
    global _default
    members, rank, size = group.global_ranks_in_group, group.group_rank, group.group_size
    try:
        of_links, config = configs_of(options, group.timeout, f"process group {group.group_id}")
        job = _job_of_default_group() if members else None
        if job is None:
            root = share_root_info(group.store, rank, size, group.timeout)
            job, members = Communicator(root, rank, size, of_links), range(size)
        membership = Membership(job.subset(members, config))
    except CAUGHT as error:
        raise translate(error) from None
    if not dist.is_initialized():
        _default, membership.job = membership, job
    return membership


def _job_of_default_group() -> Communicator | None:
    is_ours = dist.is_initialized() and "cpu:hccl" in dist.get_backend_config()
    return _default.job if _default and is_ours else None


@atexit.register
def _close_all() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    memberships = list(_open)
    if script_has_failed():
        # Its peers should hear of that now.
        for membership in memberships:
            membership.world.abort()
    for membership in memberships:
        membership.close()


os.register_at_fork(after_in_child=_open.clear)
