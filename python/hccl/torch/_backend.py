"""The backend, for PyTorch 2.14 and later."""

from typing import Any

from torch._C import _distributed_c10d as c10d

from ._errors import CAUGHT, translate
from ._group import Group
from ._joining import Membership
from ._options import configs_of


class Backend(Group, c10d.Backend):
    def __init__(self, membership: Membership) -> None:
        c10d.Backend.__init__(self, membership.world.rank, membership.world.size)
        Group.__init__(self, membership)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        self._monitored_barrier(opts.timeout, wait_all_ranks)

    def split(self, store: object, ranks: list[int], opts: Any) -> "Backend | None":
        """All ranks call this, each with the `ranks` of the part that it may belong to."""
        if self._world.rank not in ranks:
            return None
        try:
            _, config = configs_of(None, opts._timeout, f"process group {opts.group_name}")
            return Backend(Membership(self._world.subset(ranks, config)))
        except CAUGHT as error:
            raise translate(error) from None

    def perform_nocolor_split(self, device: object) -> None:
        """A rank that is left out of a new group has nothing to do."""

    @property
    def options(self) -> c10d.Backend.Options:
        """What `split` gets a copy of."""
        return c10d.Backend.Options("hccl")

    # PyTorch 2.14 recurses without end on any of these that is left out. Sends and receives need no
    # coalescing, since none waits for another.
    supports_splitting = property(lambda _: True)
    supports_coalescing = supports_shrinking = property(lambda _: False)
    supports_reconfigure = supports_window = supports_abort_hooks = supports_coalescing
    supports_time_estimate = _supports_time_estimate = supports_coalescing
