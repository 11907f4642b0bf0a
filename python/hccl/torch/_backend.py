"""The backend, for PyTorch 2.14 and later."""

from typing import Any

from torch._C import _distributed_c10d as c10d

from ._group import Group
from ._joining import Membership


class Backend(Group, c10d.Backend):
    def __init__(self, membership: Membership) -> None:
        c10d.Backend.__init__(self, membership.world.rank, membership.world.size)
        Group.__init__(self, membership)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        self._monitored_barrier(opts.timeout, wait_all_ranks)

    # PyTorch 2.14 recurses without end on any of these that is left out. Sends and receives need no
    # coalescing, since none waits for another.
    supports_coalescing = supports_splitting = supports_shrinking = property(lambda _: False)
    supports_reconfigure = supports_window = supports_abort_hooks = supports_coalescing
    supports_time_estimate = _supports_time_estimate = supports_coalescing
