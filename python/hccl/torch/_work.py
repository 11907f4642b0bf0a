"""The handle of an asynchronous call."""

import time
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C import Future as BareFuture
from torch._C._autograd import _profiler_enabled
from torch.futures import Future
from torch.profiler import record_function

from .._native import Request
from . import _interrupts as interrupts
from ._call import Call
from ._deferred import deferred
from ._errors import CAUGHT, BackendError, StallError
from ._membership import Membership
from ._overlap import linger_for
from ._version import TORCH_VERSION
from ._watcher import LINGER, watcher

_NO_TIMEOUT = timedelta(0)
# The values of PyTorch's `WorkResult`.
_SUCCESS, _TIMEOUT, _COMM_ERROR = range(3)


class Work(dist.Work):
    """`number` is its place among the group's collectives, if it is one.

    If it `is_recorded`, the first to ask for its result is the flight recorder.
    """

    def __init__(
        self,
        calls: list[Call],
        membership: Membership,
        number: int | None,
        is_recorded: bool = False,
    ) -> None:
        super().__init__()
        self._calls, self._membership, self._number = calls, membership, number
        self._future: Future[list[Tensor]] | None = None
        self._is_recorded = is_recorded
        # The recorder's future, until a thread takes it out to complete it.
        self._records: list[Any] = []

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        seconds = timeout.total_seconds() if timeout > _NO_TIMEOUT else None
        if _profiler_enabled():
            with record_function("hccl:wait"):
                is_over = self._is_over_within(seconds)
        else:
            is_over = self._is_over_within(seconds)
        if not is_over:
            raise BackendError(
                f"hccl: rank {self._membership.world.rank}: Timed out waiting {timeout} for a "
                "call, which goes on; wait without a timeout to learn which rank is late"
            )
        return True

    def is_completed(self) -> bool:
        if not all(request.done() for request in self._requests()):
            return False
        self.exception()
        return True

    def exception(self) -> BackendError | None:
        try:
            self._is_over_within(0)
        except BackendError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs()

    def source_rank(self) -> int:
        first = next(self._requests(), None)
        source = first.source if first else None
        if source is None:
            raise BackendError("hccl: only a receive has a source rank, once it is over")
        return source

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            inner = self._new_future()
            # Older DDP crashes on a future whose exception was set directly.
            self._future = inner if TORCH_VERSION >= (2, 16) else inner.then(_value_of)
            self._have_completed(inner)
        return self._future

    def get_future_result(self) -> Any:
        if not self._is_recorded:
            return self.get_future().then(lambda _: self._outcome())
        # The recorder asks at every call, and takes any value from Python for success.
        self._is_recorded = False
        future: Any = BareFuture([])
        self._records.append(future)
        deferred.add(self, self._record_when_over)
        return future

    def _new_future(self) -> Future[list[Tensor]]:
        return Future()

    def _outcome(self) -> int:
        if (error := self.exception()) is None:
            return _SUCCESS
        return _TIMEOUT if isinstance(error, StallError) else _COMM_ERROR

    def _record_when_over(self) -> None:
        watcher.watch(self._requests(), self._record_outcome)

    def _record_outcome(self) -> None:
        try:
            for request in self._requests():
                request.wait()
        except CAUGHT as error:
            self._record(error)
        else:
            self._record(None)

    def _record(self, error: Exception | None) -> None:
        try:
            future = self._records.pop()
        except IndexError:
            return
        deferred.tasks.pop(self, None)
        if error is None:
            future.set_result(_SUCCESS)
        else:
            future._set_exception(error)

    def _have_completed(self, future: Future[list[Tensor]]) -> None:
        complete, completer = partial(self._complete, future, None), self._membership.completer
        if self._number is not None:
            # Behind other futures, a peer is late already, and their callbacks must come first.
            world = self._membership.world
            linger = LINGER if completer.backlog else linger_for(world, self._outputs())
            if self._complete(future, linger):
                return
            interrupts.listen()
            interrupts.unfinished[id(future)] = world
            if completer.serve_in_order(complete, self._number):
                return
        # To wait for a send or a receive would run its clock.
        elif all(request.done() for request in self._requests()):
            complete()
            return
        watcher.watch(self._requests(), partial(completer.run_soon, complete))

    def _complete(self, future: Future[list[Tensor]], timeout: float | None) -> bool:
        try:
            if not self._is_over_within(timeout):
                return False
        except Exception as error:
            if id(future) in interrupts.interrupted and TORCH_VERSION >= (2, 16):
                # PyTorch may swallow the signal's own exception as it passes this one on.
                future._set_exception(KeyboardInterrupt())
            else:
                future.set_exception(error)  # type: ignore[arg-type]
        else:
            future.set_result(self._outputs())
        interrupts.forget(future)
        return True

    def _is_over_within(self, timeout: float | None) -> bool:
        start = time.monotonic()
        try:
            for request in self._requests():
                left = timeout and max(0.0, timeout - (time.monotonic() - start))
                if not request.wait(left):
                    return False
            if self._records:
                self._record(None)
            if watcher.tasks:
                watcher.catch_up()
            for call in self._calls:
                if call.copies:
                    call.copy_back()
        except CAUGHT as error:
            raise self._membership.report(error) from None
        return True

    def _requests(self) -> Iterator[Request]:
        """Each must be over before the next is asked for."""
        for call in self._calls:
            yield from call.all_requests()

    def _outputs(self) -> list[Tensor]:
        return [output for call in self._calls for output in call.outputs]


class Finished(Work):
    """That of any blocking call, which PyTorch waits for at once."""

    def __init__(self, membership: Membership) -> None:
        super().__init__([], membership, None)

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        return True


def _value_of(future: Future[list[Tensor]]) -> list[Tensor]:
    return future.wait()
