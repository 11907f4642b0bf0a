"""The methods that PyTorch calls, whichever class it needs them on."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch.profiler import record_function

from .._native import Communicator, Request
from . import _collectives as ops
from ._call import Call
from ._devices import on_host
from ._errors import CAUGHT, BackendError
from ._gpu_work import GpuWork, requests_on_gpu
from ._membership import Membership
from ._monitored_barrier import monitored_barrier
from ._shortcuts import new_shortcuts
from ._watcher import watcher
from ._work import Work

Method = Callable[..., dist.Work | None]

_UNSET = timedelta(0)


def _collective(title: str, describe: Callable[..., None], shortcut: str | None = None) -> Method:
    """A method whose last argument is its options. If it has waited, it returns `_finished`."""
    through_host = on_host(title, describe)

    def run(self: "Group", *arguments: Any) -> dist.Work | None:
        opts, world = arguments[-1], self._world
        if (timeout := opts.timeout) > _UNSET:
            world = world.with_timeout(timeout.total_seconds())
        call = Call(world, not opts.asyncOp, self._copier.unfilled)
        try:
            if call.waits and call.unfilled:
                self._copier.finish_collectives()
            if self._gpu and (on_gpu := self._gpu.collective(title, describe, arguments)):
                self._shortcuts.collectives += 1
                if on_gpu.waits:
                    return self._finished
                return self._gpu_work(on_gpu, self._shortcuts.collectives)
            through_host(call, *arguments)
            self._shortcuts.collectives += 1
            if not call.waits:
                return self._work(call, self._shortcuts.collectives)
            if watcher.tasks:
                watcher.catch_up()
            if call.copies:
                call.copy_back()
        except CAUGHT as error:
            raise self._membership.report(error) from None
        return self._finished

    method = _profiled(title, run)
    return method if shortcut is None else _trying_first(shortcut, method)


def _trying_first(shortcut: str, method: Method) -> Method:
    def run(self: "Group", *arguments: Any) -> dist.Work | None:
        try:
            made = not _profiler_enabled() and self._shortcuts.attempt(shortcut, arguments)
        except CAUGHT as error:
            raise self._membership.report(error) from None
        if isinstance(made, tuple):
            return self._work_of(*made, is_dispatched=True)
        return self._finished if made else method(self, *arguments)

    return run


def _transfer(title: str, describe: Callable[..., None]) -> Method:
    through_host = on_host(title, describe)

    def run(self: "Group", *arguments: Any) -> Work:
        call = Call(self._world, False, self._copier.unfilled)
        try:
            if self._gpu and (on_gpu := self._gpu.transfer(title, describe, arguments)):
                return self._gpu_work(on_gpu, None)
            through_host(call, *arguments)
        except CAUGHT as error:
            raise self._membership.report(error) from None
        return self._work(call, None)

    return _profiled(title, run)


def _profiled(title: str, run: Method) -> Method:
    def method(*arguments: Any) -> dist.Work | None:
        if not _profiler_enabled():
            return run(*arguments)
        # A record that ended with an asynchronous call might end after its profiler has stopped,
        # and PyTorch would then write to freed memory.
        with record_function(f"hccl:{title}"):
            return run(*arguments)

    return method


class Group:
    def __init__(self, membership: Membership) -> None:
        self._shortcuts = new_shortcuts()
        self._use(membership)
        self._coalesced: list[Call] | None = None
        self._finished: dist.Work | None = None

    def _use(self, membership: Membership) -> None:
        self._membership, self._copier = membership, membership.copier
        self._gpu = membership.gpu
        self._use_world(membership.world)
        self._shortcuts.collectives = 0

    def _use_world(self, world: Communicator) -> None:
        self._world = world
        self._shortcuts.use_world(world if isinstance(world, Communicator) else None)

    allreduce = allreduce_sparse = _collective("all_reduce", ops.all_reduce, "allreduce")
    allreduce_coalesced = _collective("all_reduce", ops.all_reduce_coalesced)
    reduce = _collective("reduce", ops.reduce)
    broadcast = _collective("broadcast", ops.broadcast, "broadcast")
    allgather = _collective("all_gather", ops.all_gather)
    allgather_coalesced = _collective("all_gather", ops.all_gather_coalesced)
    all_gather_single = _collective("all_gather", ops.all_gather_single, "all_gather_single")
    all_gather_single_coalesced = _collective("all_gather", ops.all_gather_single_coalesced)
    gather = _collective("gather", ops.gather)
    gather_single = _collective("gather", ops.gather_single)
    scatter = _collective("scatter", ops.scatter)
    reduce_scatter = _collective("reduce_scatter", ops.reduce_scatter)
    reduce_scatter_single = _collective(
        "reduce_scatter", ops.reduce_scatter_single, "reduce_scatter_single"
    )
    reduce_scatter_single_coalesced = _collective(
        "reduce_scatter", ops.reduce_scatter_single_coalesced
    )
    alltoall = _collective("all_to_all", ops.all_to_all)
    all_to_all_single = _collective("all_to_all", ops.all_to_all_single, "all_to_all_single")
    barrier = _collective("barrier", ops.barrier)
    send = _transfer("send", ops.send)
    recv = _transfer("recv", ops.recv)
    recv_anysource = _transfer("recv", ops.recv_any_source)

    def start_coalescing(self) -> None:
        self._coalesced = []

    def end_coalescing(self) -> Work:
        calls, self._coalesced = self._coalesced or [], None
        return (GpuWork if requests_on_gpu(calls) else Work)(calls, self._membership, None)

    def _monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool) -> None:
        try:
            monitored_barrier(self._world, timeout, wait_all_ranks)
        except CAUGHT as error:
            raise self._membership.report(error) from None
        except BackendError:
            self._membership.hooks.run()
            raise
        watcher.catch_up()

    def set_timeout(self, timeout: timedelta) -> None:
        self._use_world(self._world.with_timeout(timeout.total_seconds()))
        self._membership.settings.timeout = timeout

    def _get_sequence_number_for_group(self) -> int:
        return self._shortcuts.collectives

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from 0, so there is nothing to agree on."""

    def getBackendName(self) -> str:
        return "hccl"

    def abort(self) -> None:
        self._membership.hooks.run()
        self._membership.abort()

    def shutdown(self) -> None:
        self._membership.close()

    def _explain(self, error: Exception) -> Exception:
        return self._membership.report(error) if isinstance(error, CAUGHT) else error

    def _work_of(
        self, request: Request, output: Tensor, number: int, is_dispatched: bool = False
    ) -> Work:
        """That of a shortcut. The flight recorder asks only about a call that `is_dispatched`."""
        call = Call(self._world, False, ())
        call.requests.append(request)
        call.outputs.append(output)
        return self._work(call, number, is_dispatched)

    def _gpu_work(self, call: Call, number: int | None) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(call)
        return GpuWork([call], self._membership, number)

    def _work(self, call: Call, number: int | None, is_dispatched: bool = True) -> Work:
        if call.copies:
            self._copier.follow(call, number is not None)
        if self._coalesced is not None:
            self._coalesced.append(call)
        return Work(
            [call], self._membership, number, is_dispatched and self._membership.is_recorded
        )
