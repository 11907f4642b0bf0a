"""The backend, for PyTorch 2.14 and later."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed.distributed_c10d import SHRINK_ABORT

from . import _memory as memory
from . import _recorder as recorder
from ._errors import CAUGHT, translate
from ._group import Group
from ._joining import membership_of
from ._membership import Membership
from ._options import name_of, settings_of
from ._version import TORCH_VERSION


class Backend(Group, c10d.Backend):
    _TYPE = c10d.ProcessGroup.BackendType.CUSTOM

    def __init__(self, membership: Membership, is_recorded: bool = False) -> None:
        c10d.Backend.__init__(self, membership.world.rank, membership.world.size)
        Group.__init__(self, membership)
        self._awaits_name = False
        self._finished = recorder.finished_work()
        memory.offer_to_ddp()
        membership.is_recorded |= is_recorded

    def rank(self) -> int:
        return self._world.rank

    def size(self) -> int:
        return self._world.size

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        self._monitored_barrier(opts.timeout, wait_all_ranks)

    def split(self, store: object, ranks: list[int], opts: Any) -> "Backend | None":
        """All ranks call this, each with the `ranks` of the part that it may belong to."""
        if self._world.rank not in ranks:
            return None
        try:
            name = name_of(opts.group_name, getattr(opts, "group_desc", ""))
            settings = settings_of(None, opts._timeout, name)
            membership = Membership(self._world.subset(ranks, settings.of_group()), settings)
        except CAUGHT as error:
            raise translate(error) from None
        return self._like(membership, recorder.is_on())

    def _like(self, membership: Membership, is_recorded: bool = False) -> "Backend":
        return Backend(membership, is_recorded)

    def perform_nocolor_split(self, device: object) -> None:
        """A rank that is left out of a new group has nothing to do."""

    def shrink(
        self, ranks_to_exclude: list[int], shrink_flags: int = 0, opts_override: Any = None
    ) -> "Backend":
        """Only the ranks that stay call this. PyTorch then destroys or aborts this backend."""
        settings = replace(self._membership.settings)
        try:
            if isinstance(opts_override, c10d.Backend.Options):
                settings.timeout = opts_override._timeout
            elif opts_override is not None:
                settings = settings_of(opts_override, settings.timeout, settings.name)
            if shrink_flags & SHRINK_ABORT:
                # Peers may be held up in its calls.
                self._membership.fail()
            shrunk = self._like(self._membership.shrink(ranks_to_exclude, settings))
        except CAUGHT as error:
            raise translate(error) from None
        if membership_of(None) is self._membership:
            # PyTorch numbers all ranks anew.
            shrunk._world._set_global_ranks(range(shrunk.size()))
        shrunk._awaits_name = True
        return shrunk

    def _set_group_uid(self, name: str) -> None:
        super()._set_group_uid(name)  # type: ignore[misc]
        if self._awaits_name:
            self._awaits_name = False
            self._membership.rename(name_of(name, "shrunk"))
            self._use(self._membership)
            # PyTorch shows the new group to a backend in no other way.
            for value in sys._getframe(1).f_locals.values():
                if (
                    isinstance(value, c10d.ProcessGroup)
                    and membership_of(value) is self._membership
                ):
                    self.serve(value)

    def serve(self, group: c10d.ProcessGroup, devices: Iterable[str] = ("cpu",)) -> None:
        """Becomes the `group`'s backend, and one of its own type.

        `shrink_group` says that a CPU's backend is Gloo, and DDP would crash on casting it to that.
        """
        for device in devices:
            group._register_backend(torch.device(device), self._TYPE, self)
        group._set_default_backend(self._TYPE)

    def supports_tensor_alloc(self, device: torch.device | int) -> bool:
        """DDP gives an index, which for the CPU is -1."""
        if TORCH_VERSION < (2, 16):  # It cannot call `allocate_tensor`.
            return False
        return device == -1 if isinstance(device, int) else device.type == "cpu"

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type == "cpu":
            return memory.empty(size, dtype)
        return torch.empty(size, dtype=dtype, device=device)

    def register_abort_hook(self, hook_id: int, hook: Callable[[], None]) -> None:
        if hook_id in recorder.HOOK_IDS:
            self._membership.is_recorded = True
        else:
            self._membership.hooks.by_id[hook_id] = hook

    def unregister_abort_hook(self, hook_id: int) -> None:
        self._membership.hooks.by_id.pop(hook_id, None)

    # Their names in PyTorch 2.14.
    registerAbortHook, unregisterAbortHook = register_abort_hook, unregister_abort_hook

    @property
    def options(self) -> c10d.Backend.Options:
        """What `split` gets a copy of, and where the flight recorder finds the timeout."""
        return c10d.Backend.Options("hccl", self._membership.settings.timeout)

    # PyTorch 2.14 recurses without end on any of these that is left out. Sends and receives need no
    # coalescing, since none waits for another.
    supports_splitting = supports_shrinking = supports_abort_hooks = property(lambda _: True)
    supports_coalescing = supports_reconfigure = supports_window = property(lambda _: False)
    supports_time_estimate = _supports_time_estimate = supports_coalescing
