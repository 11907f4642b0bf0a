"""A group's calls on CUDA tensors, with `HCCL_DEVICE=cuda`. This has never run on a GPU.

Nothing here waits for a GPU, but for a barrier and the group's end. A call can be queued on a
stream only once its peers have made theirs. A collective waits for that, and a send or a receive
leaves it to a thread.
"""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from .. import _native
from .._native import Communicator, Error
from ._call import Call
from ._gpu_call import GpuCall, OnStream
from ._options import Settings

if TYPE_CHECKING:
    from .._native import GpuCommunicator, Request

DEVICE_TYPE = "cuda"

_MOST_RANKS = 32
# Each direction between two ranks has a staging buffer of its own at both ends.
_PAIR_MEGABYTES = "16"

Describe = Callable[..., None]


class GpuRequest:
    """Has a request's methods. To wait for it holds up the current stream, and not the host."""

    def __init__(self, channel: Channel, source: int | None = None) -> None:
        self.channel, self.source = channel, source
        # Gives the event at the call's end, once that is on the stream.
        self.queued: Future[Any] = Future()

    def wait(self, timeout: float | None = None) -> bool:
        if not (self.queued.done() or wait([self.queued], timeout).done):
            return False
        streams, device = self.channel.streams, self.channel.device
        streams.current_stream(device).wait_event(self.queued.result())
        self.channel.check()
        return True

    def done(self) -> bool:
        queued = self.queued
        return queued.done() and (queued.exception() is not None or queued.result().query())


class Channel:
    """A communicator whose calls are on one GPU, and follow one another whatever their streams.

    A pair has `ends`: the group's numbers for its sender and its receiver.
    """

    def __init__(
        self, world: Communicator, device: torch.device, ends: tuple[int, int] | None
    ) -> None:
        self.world, self.device, self._ends = world, device, ends
        self.streams = getattr(torch, device.type)
        # For the calls that are not to hold up the caller's.
        self.stream = self.streams.Stream(device)
        self._gpu: GpuCommunicator | None = None
        self._last_event: Any = None
        self._lock = threading.Lock()
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def run(self, describe: Describe, arguments: Sequence[Any]) -> tuple[list[Tensor], Any]:
        """Queues a call on the current stream. Gives its outputs, and the event at its end."""
        stream = self.streams.current_stream(self.device)
        with self._lock, self._in_groups_numbers():
            if self._gpu is None:
                # Unlike the wait of attaching, this one ends at Ctrl-C or an abort.
                self.world.barrier()
                self._gpu = _native.GpuCommunicator(self.world, self.device.index)
            if self._last_event is not None:
                stream.wait_event(self._last_event)
            call = GpuCall(OnStream(self._gpu, self.world, stream.cuda_stream))
            describe(call, *arguments)
            call.copy_back()
            self._last_event = stream.record_event()
            return call.outputs, self._last_event

    def prepare(self, tensors: Sequence[Tensor]) -> Callable[..., tuple[list[Tensor], Any]]:
        """A `run` on its own stream, for any thread, after what the current one holds now."""
        start = self.streams.current_stream(self.device).record_event()
        for tensor in tensors:
            # Otherwise the allocator could give it out again while the call is using it.
            tensor.record_stream(self.stream)

        def run(describe: Describe, arguments: Sequence[Any]) -> tuple[list[Tensor], Any]:
            with self.streams.stream(self.stream):
                self.stream.wait_event(start)
                return self.run(describe, arguments)

        return run

    def post(self, task: Callable[[], None]) -> None:
        """Has its thread run the `task`, after those before."""
        if self._thread is None:
            # A daemon, because only the exit handler may end a task's wait.
            self._thread = threading.Thread(target=self._serve, name="hccl-gpu-pair", daemon=True)
            self._thread.start()
        self._tasks.put(task)

    def adopt_thread(self) -> None:
        """For one of the backend's own. Otherwise leaving a stream there would open GPU 0."""
        self.streams.set_device(self.device)

    def check(self) -> None:
        """Raises a failure that is known by now, which may have cut short any call on the GPU."""
        if self._gpu is not None and not self._is_closed:
            with self._in_groups_numbers():
                self._gpu.check()

    def finish(self) -> None:
        """Waits for the GPU to end the calls that are queued."""
        if self._last_event is not None:
            self._last_event.synchronize()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # Nothing runs on the GPU any more.
            self.finish()
        self._is_closed = True
        if self._gpu is None:
            # Closing would wait for the barrier of a transfer that has no other end.
            self.world.abort()
        self.world.close()
        if self._thread is not None:
            self._tasks.put(None)
            self._thread.join()

    @contextlib.contextmanager
    def _in_groups_numbers(self) -> Iterator[None]:
        """A pair's errors know only its own ranks, 0 and 1."""
        try:
            yield
        except Error as error:
            if ends := self._ends:
                error.ranks = sorted(ends[rank] for rank in error.ranks)
                pair = f"rank {ends[0]}, here called 0, to rank {ends[1]}, here called 1"
                error.args = (f"in a transfer from {pair}: {error}",)
            raise

    def _serve(self) -> None:
        self.adopt_thread()
        while task := self._tasks.get():
            task()
            del task


class GpuCalls:
    """Its methods give None for a call that is left to the host. All ranks must decide alike."""

    def __init__(self, world: Communicator, settings: Settings) -> None:
        # Ranks make their pairs in any order, so those need a parent that has no other subsets.
        self._world, self._pairs = (
            world.subset(range(world.size), settings.of_group()) for _ in range(2)
        )
        self._settings, self._lock = settings, threading.Lock()
        # By sender and receiver, or by None for the collectives.
        self._channels: dict[tuple[int, int] | None, Channel] = {}

    @classmethod
    def if_chosen(cls, world: object, settings: Settings) -> GpuCalls | None:
        if os.getenv("HCCL_DEVICE", "").strip() != "cuda" or not isinstance(world, Communicator):
            return None
        if not hasattr(_native, "GpuCommunicator"):
            warnings.warn(
                "HCCL_DEVICE is cuda, but hccl was built without the `cuda` feature; CUDA tensors "
                "go through the host",
                stacklevel=1,
            )
            return None
        # Otherwise the library would relay their data, and an asynchronous call wait for that.
        is_supported = world.size <= _MOST_RANKS and not any(world.servers)
        return cls(world, settings) if is_supported else None

    def collective(self, title: str, describe: Describe, arguments: Sequence[Any]) -> Call | None:
        """One that is not asynchronous goes on the current stream, and has no request."""
        if title == "barrier":
            self._finish_collectives()
        tensors, opts = list(_tensors_in(arguments[:2])), arguments[-1]
        if not _are_on_gpu(tensors):
            return None
        channel = self._channel(None, tensors)
        call = Call(self._world, not opts.asyncOp, ())
        if call.waits:
            call.outputs, _ = channel.run(describe, arguments)
        else:
            call.outputs, end = channel.prepare(tensors)(describe, arguments)
            request = GpuRequest(channel)
            request.queued.set_result(end)
            call.requests.append(cast("Request", request))
        return call

    def transfer(self, title: str, describe: Describe, arguments: Sequence[Any]) -> Call | None:
        tensors, *peers, tag = arguments
        if tag != 0 or not _are_on_gpu(tensors) or peers == [self._world.rank]:
            return None
        if not peers:
            raise ValueError("a receive on a GPU must name its source; or give both ends a tag")
        if not 0 <= peers[0] < self._world.size:
            return None
        ends = (self._world.rank, peers[0]) if title == "send" else (peers[0], self._world.rank)
        channel = self._channel(ends, tensors)
        run = channel.prepare(tensors)
        request = GpuRequest(channel, None if title == "send" else peers[0])

        def task() -> None:
            try:
                request.queued.set_result(run(describe, arguments)[1])
            except Exception as error:
                # The pair's next transfer would take this one's place.
                channel.world.abort()
                request.queued.set_exception(error)

        with self._lock:
            channel.post(task)
        call = Call(self._world, False, ())
        call.outputs += tensors
        call.requests.append(cast("Request", request))
        return call

    def abort(self) -> None:
        rank, peers = self._world.rank, set(range(self._world.size)) - {self._world.rank}
        self._world.abort()
        with self._lock, contextlib.suppress(Error):  # It has been aborted or closed before.
            for channel in self._channels.values():
                channel.world.abort()
            # A peer may be waiting in a pair that this rank has yet to make.
            pairs = {ends for peer in peers for ends in [(rank, peer), (peer, rank)]}
            for ends in pairs - set(self._channels):
                self._pair(ends).abort()
            self._pairs.close()

    def close(self) -> None:
        self._pairs.close()
        for channel in list(self._channels.values()):
            channel.close()
        self._world.close()

    def _finish_collectives(self) -> None:
        if channel := self._channels.get(None):
            channel.finish()
            channel.check()

    def _channel(self, ends: tuple[int, int] | None, tensors: Sequence[Tensor]) -> Channel:
        with self._lock:
            if (channel := self._channels.get(ends)) is None:
                world = self._world if ends is None else self._pair(ends)
                channel = self._channels[ends] = Channel(world, tensors[0].device, ends)
        if others := {tensor.device for tensor in tensors} - {channel.device}:
            raise ValueError(
                f"a tensor is on {others.pop()}, but this rank's calls in the group are on "
                f"{channel.device}; make a group for each GPU"
            )
        return channel

    def _pair(self, ends: tuple[int, int]) -> Communicator:
        name = f"{self._settings.own_name or self._settings.name}, from {ends[0]} to {ends[1]}"
        variables = self._settings.variables | {"HCCL_BUFFSIZE": _PAIR_MEGABYTES}
        settings = replace(self._settings, own_name=name, variables=variables)
        return self._pairs.subset(ends, settings.of_group())


def _tensors_in(items: Sequence[Any]) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from _tensors_in(item)


def _are_on_gpu(tensors: Sequence[Tensor]) -> bool:
    kinds = {(tensor.device.type, tensor.layout) for tensor in tensors}
    return kinds == {(DEVICE_TYPE, torch.strided)}
