"""Our backend with Gloo's name, constructor and habits."""

import sys
import threading
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C._autograd import _profiler_enabled
from torch.distributed.constants import default_pg_timeout

from .._native import Communicator, __version__
from . import _gloo_options
from ._backend import Backend
from ._gloo_options import GlooOptions, options_for
from ._gloo_profiling import recorded
from ._group import Method
from ._joining import join
from ._membership import Membership
from ._reconfiguring import ReconfigurableBackend

# A group holds one backend of each type. DDP would cast that of type GLOO to Gloo's own class, and
# another backend of the same group may be CUSTOM.
BACKEND_TYPE = dist.ProcessGroup.BackendType.UNDEFINED

# Users' abort hooks are unlikely to have this id.
_FAILURE_HOOK = -(1 << 63)
_announcing = threading.Lock()


def _overloaded(name: str, title: str, count: int, options_at: int | None = -1) -> Method:
    """A method that PyTorch calls with `count` arguments, and programs in any form that Gloo's has.

    PyTorch's binding knows those forms, and calls this again in the long one. The profiler
    shows it by its `title`.
    """
    method: Method = getattr(Backend, name)
    binding: Method = getattr(c10d.Backend, name, method)

    def call(self: "Gloo", *arguments: Any, **named: Any) -> dist.Work | None:
        is_long = len(arguments) == count and not named
        if not (is_long and (options_at is None or hasattr(arguments[options_at], "asyncOp"))):
            return binding(self, *arguments, **named)
        if not _profiler_enabled():
            return method(self, *arguments)
        with recorded(title, arguments):
            return method(self, *arguments)

    return call


class Gloo(Backend):
    _TYPE = BACKEND_TYPE

    def _use(self, membership: Membership) -> None:
        super()._use(membership)
        if isinstance(membership.world, Communicator):
            membership.world._accept_shorter_sends()
        membership.backend_name = "gloo"
        self._options, self._has_failed = GlooOptions(), threading.Event()
        membership.hooks.by_id[_FAILURE_HOOK] = self._has_failed.set

    def _like(self, membership: Membership, is_recorded: bool = False) -> Backend:
        return Gloo(membership, is_recorded)

    def merge(self, store: c10d.Store, opts: Any, rank: int, size: int) -> Backend:
        return make(*_describe(store, rank, size, opts._timeout), False)

    allreduce = _overloaded("allreduce", "all_reduce", 2)
    allreduce_sparse = _overloaded("allreduce_sparse", "sparse_all_reduce", 2)
    allreduce_coalesced = _overloaded("allreduce_coalesced", "all_reduce", 2)
    reduce = _overloaded("reduce", "reduce", 2)
    broadcast = _overloaded("broadcast", "broadcast", 2)
    allgather = _overloaded("allgather", "all_gather", 3)
    allgather_coalesced = _overloaded("allgather_coalesced", "all_gather", 3)
    all_gather_single = _overloaded("all_gather_single", "all_gather", 3)
    all_gather_single_coalesced = _overloaded("all_gather_single_coalesced", "all_gather", 3)
    gather = _overloaded("gather", "gather", 3)
    gather_single = _overloaded("gather_single", "gather", 3)
    scatter = _overloaded("scatter", "scatter", 3)
    reduce_scatter = _overloaded("reduce_scatter", "reduce_scatter", 3)
    reduce_scatter_single = _overloaded("reduce_scatter_single", "reduce_scatter", 3)
    reduce_scatter_single_coalesced = _overloaded(
        "reduce_scatter_single_coalesced", "reduce_scatter", 3
    )
    alltoall = _overloaded("alltoall", "all_to_all", 3)
    all_to_all_single = _overloaded("all_to_all_single", "all_to_all", 5)
    barrier = _overloaded("barrier", "barrier", 1)
    send = _overloaded("send", "send", 3, None)
    recv = _overloaded("recv", "recv", 3, None)
    recv_anysource = _overloaded("recv_anysource", "recvAnySource", 2, None)
    monitored_barrier = _overloaded("monitored_barrier", "monitored_barrier", 2, 0)  # type: ignore[assignment]

    def _monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool) -> None:
        is_unset = timeout < timedelta(0)
        limit = self._membership.settings.timeout if is_unset else timeout
        super()._monitored_barrier(limit, wait_all_ranks)

    def getBackendName(self) -> str:
        return "gloo"

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.set_timeout(timeout)

    def get_error(self) -> c10d.ErrorType:
        return c10d.ErrorType.COMM_ERROR if self._has_failed.is_set() else c10d.ErrorType.SUCCESS

    @property
    def options(self) -> GlooOptions:
        self._options._timeout = self._membership.settings.timeout
        return self._options


class _ReconfigurableGloo(Gloo, ReconfigurableBackend):
    pass


def make(group: Any, options: object, is_recorded: bool) -> Gloo:
    """`group` is what PyTorch tells the maker of a backend."""
    if group.enable_reconfigure:
        backend: Gloo = _ReconfigurableGloo(group, options, is_recorded)
    else:
        backend = Gloo(join(group, options), is_recorded)
    _introduce(backend, group)
    return backend


def _introduce(backend: Gloo, group: Any) -> None:
    """To PyTorch's C++, and the first one to the user."""
    # Once a group has held it, it lives while any C++ does, such as the checks of DETAIL.
    backend.serve(dist.ProcessGroup(group.store, group.group_rank, group.group_size))
    rank = dist.get_rank() if dist.is_initialized() else group.group_rank
    if rank == 0 and _announcing.acquire(blocking=False) and sys.stderr is not None:
        sys.stderr.write(f"hccl: hccl-rs {__version__} serves this program's Gloo groups\n")


class _CoversEveryGloo(type(c10d.Backend)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), Gloo if cls is ProcessGroupGloo else cls)


class ProcessGroupGloo(Gloo, metaclass=_CoversEveryGloo):
    """Takes the place of PyTorch's class of this name."""

    Device, _Options = _gloo_options.Device, GlooOptions
    create_device = staticmethod(_gloo_options.create_device)
    create_default_device = staticmethod(_gloo_options.create_default_device)

    def __new__(cls, *arguments: Any, **named: Any) -> Any:
        if cls is ProcessGroupGloo:
            group, options = _describe(*arguments, **named)
            if group.enable_reconfigure:
                return make(group, options, False)
        return super().__new__(cls)

    def __init__(self, store: c10d.Store, rank: int, size: int, *rest: Any, **named: Any) -> None:
        group, options = _describe(store, rank, size, *rest, **named)
        super().__init__(join(group, options))
        _introduce(self, group)
        # Its callers count on its end when they drop it.
        weakref.finalize(self, self._membership.close_soon).atexit = False


def _describe(
    store: c10d.Store,
    rank: int,
    size: int,
    timeout: Any = default_pg_timeout,
    enable_reconfigure: bool = False,
    *,
    options: Any = None,
) -> tuple[Any, object]:
    """The arguments of `make` for those of Gloo's constructors, whose fourth may be `options`."""
    if isinstance(timeout, c10d.Backend.Options):
        options = timeout
    group: Any = c10d._DistributedBackendOptions()
    group.store, group.group_rank, group.group_size, group.group_id = store, rank, size, "gloo"
    group.timeout = timeout if options is None else options._timeout
    group.enable_reconfigure = getattr(options, "enable_reconfigure", enable_reconfigure)
    return group, options_for(options, getattr(options, "_devices", ()))
