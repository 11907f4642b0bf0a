"""A default process group that loses ranks and takes them back."""

import sys
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from torch.distributed.constants import default_pg_timeout
from torch.distributed.distributed_c10d import _abort_process_group, _world

from .._native import Communicator, Error
from ._errors import CAUGHT, ArgumentError, translate
from ._joining import Joined, membership_of
from ._options import Options, settings_of

# The kinds of a failed shrink that add ranks to the lost.
_RETRIED = ("peer_lost", "timeout", "mismatch")


class ElasticJob:
    """Takes the place of `init_process_group` in a job whose ranks may be started again.

    It joins the launcher's job, or waits to be admitted if that is running already. Each change of
    the ranks makes a new default group, and ends all other groups. No store is shared, so any rank
    may be lost.
    """

    def __init__(
        self, timeout: timedelta = default_pg_timeout, options: Options | None = None
    ) -> None:
        if dist.is_initialized():
            raise ArgumentError(
                "hccl: an ElasticJob makes the default group; destroy this one first"
            )
        self._timeout, self._options = timeout, options
        try:
            self._world = Communicator.join(settings_of(options, timeout, "elastic job").of_links())
        except CAUGHT as error:
            raise translate(error) from None
        self._make_default_group()

    def grow(self) -> bool:
        """Admits the ranks that wait, and tells whether there were any. All members call it."""
        try:
            grown = self._world.with_timeout(self._timeout.total_seconds()).grow()
        except CAUGHT as error:
            raise translate(error) from None
        if grown is None:
            return False
        self._replace(grown)
        return True

    def shrink(self) -> list[int]:
        """Goes on without the lost ranks, and returns their old numbers. All others call it.

        If there are none, the failure had another cause, and would probably come again.
        """
        # Only the group that has waited for a frozen rank knows of it.
        lost: set[int] = set()
        for group in _world.pg_map:
            if membership := membership_of(group):
                lost.update(dist.get_global_rank(group, it) for it in membership.lost_ranks())
        # Peers may be held up in a call of any of these.
        self._world.abort()
        if dist.is_initialized():
            _abort_process_group()
        while True:
            excluded = sorted(lost.union(self._world.lost_ranks()))
            try:
                shrunk = self._world.shrink(excluded)
            except CAUGHT as error:
                if not (isinstance(error, Error) and error.kind in _RETRIED):
                    raise translate(error) from None
            else:
                self._replace(shrunk)
                return excluded

    def _replace(self, world: Communicator) -> None:
        old, self._world = self._world, world
        if dist.is_initialized():
            dist.destroy_process_group()
        old.close()
        self._make_default_group()

    def _make_default_group(self) -> None:
        world, hook = self._world, sys.excepthook
        dist.init_process_group(
            "hccl",
            timeout=self._timeout,
            world_size=world.size,
            rank=world.rank,
            store=HashStore(),
            pg_options=Joined(world, self._options),
        )
        # PyTorch wraps it once more each time, to put a rank's number before every line.
        sys.excepthook = hook
