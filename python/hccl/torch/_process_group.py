"""The backend as a whole process group, for PyTorch before 2.14.

Python code calls these methods directly, so they must offer what PyTorch's bindings do.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from ._group import Group, Method
from ._membership import Membership
from ._work import Work


def _bound(method: Method, options: Callable[[], Any], count: int) -> Callable[..., dist.Work]:
    """Takes `count` arguments and perhaps options, and always returns work."""

    def call(self: "ProcessGroup", *arguments: Any, opts: Any = None) -> dist.Work:
        if len(arguments) == count:
            arguments = (*arguments, opts or options())
        work = method(self, *arguments)
        return work or Work([], self._membership, None)

    return call


def _with_short_form(
    method: Method, options: Callable[[], Any], **fields: str
) -> Callable[..., dist.Work]:
    """Also takes bare tensors, followed by the `fields` of the options, which have short names."""
    long_form = _bound(method, options, 1)

    def call(self: "ProcessGroup", tensors: Any, *rest: Any, **named: Any) -> dist.Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        if "opts" in named or any(hasattr(argument, "asyncOp") for argument in rest):
            return long_form(self, tensors, *rest, **named)
        opts = options()
        for name, value in (dict(zip(fields, rest, strict=False)) | named).items():
            setattr(opts, fields[name], value)
        return long_form(self, tensors, opts)

    return call


class ProcessGroup(Group, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, membership: Membership) -> None:
        dist.ProcessGroup.__init__(self, membership.world.rank, membership.world.size)
        Group.__init__(self, membership)
        self._name = self._description = ""

    allreduce = _with_short_form(
        Group.allreduce, c10d.AllreduceOptions, op="reduceOp", timeout="timeout"
    )
    reduce = _with_short_form(
        Group.reduce, c10d.ReduceOptions, root="rootRank", op="reduceOp", timeout="timeout"
    )
    broadcast = _with_short_form(
        Group.broadcast, c10d.BroadcastOptions, root="rootRank", timeout="timeout"
    )
    allreduce_coalesced = _bound(Group.allreduce_coalesced, c10d.AllreduceCoalescedOptions, 1)
    allgather = _bound(Group.allgather, c10d.AllgatherOptions, 2)
    allgather_coalesced = _bound(Group.allgather_coalesced, c10d.AllgatherOptions, 2)
    _allgather_base = all_gather_single = _bound(Group.all_gather_single, c10d.AllgatherOptions, 2)
    allgather_into_tensor_coalesced = all_gather_single_coalesced = _bound(
        Group.all_gather_single_coalesced, c10d.AllgatherOptions, 2
    )
    gather = _bound(Group.gather, c10d.GatherOptions, 2)
    scatter = _bound(Group.scatter, c10d.ScatterOptions, 2)
    reduce_scatter = _bound(Group.reduce_scatter, c10d.ReduceScatterOptions, 2)
    _reduce_scatter_base = reduce_scatter_single = _bound(
        Group.reduce_scatter_single, c10d.ReduceScatterOptions, 2
    )
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced = _bound(
        Group.reduce_scatter_single_coalesced, c10d.ReduceScatterOptions, 2
    )
    alltoall = _bound(Group.alltoall, c10d.AllToAllOptions, 2)
    alltoall_base = all_to_all_single = _bound(Group.all_to_all_single, c10d.AllToAllOptions, 4)
    barrier = _bound(Group.barrier, c10d.BarrierOptions, 0)

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self._monitored_barrier(timeout, wait_all_ranks)

    def _start_coalescing(self, device: object) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: object) -> Work:
        return self.end_coalescing()

    # PyTorch's own group keeps these in its backends, and this one has none.
    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
