"""A process group that holds our backend and no other, for PyTorch 2.14 and later."""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C._autograd import _profiler_enabled

from .._native import Bypass
from . import _recorder as recorder
from ._backend import Backend
from ._journal import Journaled, journal_for
from ._shortcuts import METHODS
from ._work import Finished

# Before 2.16, `torch.distributed` calls some methods by other names.
_BYPASSED = {name: name for name in METHODS} | {
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "alltoall_base": "all_to_all_single",
}


class BackendGroup(dist.ProcessGroup):
    """Calls that this does not take itself reach the backend through PyTorch's dispatcher."""

    def __init__(
        self, store: c10d.Store, backend: Backend, devices: Sequence[str] = ("cpu",)
    ) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend = backend
        backend.serve(self, devices)

    # PyTorch's own group reads these from fields of the backend that Python cannot change.
    def getRank(self) -> int:
        return self._backend.rank()

    def getSize(self) -> int:
        return self._backend.size()

    def bypass_dispatcher(self, name: str, description: str) -> None:
        """Has the commonest calls from Python go straight to their shortcuts.

        That is only while nothing watches the dispatcher. The methods are built-in functions, which
        PyTorch's C++ does not take for overrides.
        """
        if recorder.is_configured():
            return
        _notice_nan_checks()
        backend, membership = self._backend, self._backend._membership
        journaled = Journaled(
            membership.backend_name, name, description, membership.settings, backend._shortcuts
        )
        shared = SimpleNamespace(
            shortcuts=backend._shortcuts,
            backend=backend,
            finished=Finished(membership),
            observers=[_profiler_enabled, torch._C._len_torch_dispatch_stack],
            async_observers=[c10d._allow_inflight_collective_as_graph_input],
            journal=journal_for(journaled) if recorder.is_on() else None,
        )
        for method, shortcut in _BYPASSED.items():
            if hasattr(dist.ProcessGroup, method):
                setattr(self, method, Bypass(shortcut, shared, self._dispatching(method)).call)

    def register_pre_hook(self, *arguments: Any, **named: Any) -> None:
        self._stop_bypassing()
        super().register_pre_hook(*arguments, **named)

    def register_post_hook(self, *arguments: Any, **named: Any) -> None:
        self._stop_bypassing()
        super().register_post_hook(*arguments, **named)

    def _stop_bypassing(self) -> None:
        for method in _BYPASSED:
            vars(self).pop(method, None)

    def _dispatching(self, method: str) -> Callable[..., Any]:
        # A cycle would keep the group's store, and so its port, after the group is destroyed.
        group, dispatch = weakref.ref(self), getattr(dist.ProcessGroup, method)
        return lambda *arguments, **named: dispatch(group(), *arguments, **named)


@functools.cache
def _notice_nan_checks() -> None:
    """They register their hook from C++."""
    if hook := getattr(c10d, "NanCheckHook", None):
        attach = hook.attach

        def attach_and_notice(pg: dist.ProcessGroup) -> Any:
            if isinstance(pg, BackendGroup):
                pg._stop_bypassing()
            return attach(pg)

        hook.attach = staticmethod(attach_and_notice)


def in_group(backend: Backend, description: Any, kind: type[BackendGroup] = BackendGroup) -> Any:
    """What the function that PyTorch has called to make a backend is to return.

    That is a group of this `kind`, or just the `backend` if PyTorch is to put it beside another or
    to wrap it.
    """
    # PyTorch tells a backend of the group's others in no other way.
    maker = sys._getframe(2).f_locals
    names = maker["backend_config"].get_device_backend_map() if "backend_config" in maker else {}
    if "cpu" not in names or len(set(names.values())) > 1:
        return backend
    is_checked = c10d.get_debug_level() == c10d.DebugLevel.DETAIL
    if is_checked and not description.enable_reconfigure:
        return backend
    group = kind(maker["pg"].get_group_store(), backend, list(names))
    group.bound_device_id = maker["pg"].bound_device_id
    if not description.enable_reconfigure:
        group.bypass_dispatcher(description.group_id, maker["group_desc"])
    return group
