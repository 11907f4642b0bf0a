"""The backend of a group that was made with `enable_reconfigure`.

As with Gloo, ranks meet through the group's store, so a handle only names a process.
"""

import hashlib
import secrets
from dataclasses import dataclass, replace
from typing import Any, NoReturn, cast

from torch._C._distributed_c10d import PrefixStore

from .._native import Communicator
from ._backend import Backend
from ._errors import CAUGHT, ArgumentError, BackendError, translate
from ._hooks import AbortHooks
from ._joining import join_by_store, settings_for
from ._membership import Membership
from ._work import Work


@dataclass
class _Unconfigured:
    """Stands for the communicator until there is one."""

    rank: int
    size: int

    def abort(self) -> None:
        pass

    close = abort

    def lost_ranks(self) -> list[int]:
        return []

    def with_timeout(self, timeout: float) -> "_Unconfigured":
        return self

    def __getattr__(self, call: str) -> NoReturn:
        raise BackendError("hccl: the group is not initialized; call reconfigure first")


class ReconfigurableBackend(Backend):
    def __init__(self, group: Any, options: object, is_recorded: bool) -> None:
        """`group` is what PyTorch tells the maker of a backend."""
        try:
            settings = settings_for(group, options)
        except CAUGHT as error:
            raise translate(error) from None
        world = cast(Communicator, _Unconfigured(group.group_rank, group.group_size))
        super().__init__(Membership(world, settings), is_recorded)
        self._store, self._id, self._aborts = group.store, secrets.token_hex(8), 0

    supports_reconfigure = property(lambda _: True)

    def get_reconfigure_handle(self) -> str:
        # A set of handles is sorted, which keeps ranks in their order.
        return f"hccl:{self.rank():010}:{self._id}"

    def reconfigure(self, opts: Any) -> Work:
        """Returns when all have joined."""
        handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)
        ids = [handle.rpartition(":")[2] for handle in handles]
        if self._id not in ids or len(set(ids)) < len(ids):
            raise ArgumentError(
                f"hccl: rank {self.rank()}: reconfiguring: the handles must include this rank's, "
                "and each rank's only once"
            )
        digest = hashlib.sha256(" ".join(ids).encode()).hexdigest()[:16]
        store = PrefixStore(f"reconfigure/{opts.uuid}/{digest}", self._store)
        old, aborts = self._membership, self._aborts
        settings = replace(old.settings, join_timeout=opts.timeout or old.settings.timeout)
        try:
            new = join_by_store(store, ids.index(self._id), len(ids), settings)
            new.hooks, old.hooks = old.hooks, AbortHooks()
            new.is_recorded, old.is_recorded = old.is_recorded, False
            self._use(new)
        finally:
            # Any earlier, this could fail a call that has ended here and not yet on a peer.
            old.abort()
        if self._aborts != aborts:
            new.abort()
            raise BackendError(f"hccl: rank {self.rank()} aborted while reconfiguring; try again")
        return Work([], new, None)

    def abort(self) -> None:
        self._aborts += 1
        super().abort()
