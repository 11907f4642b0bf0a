"""The handle of an asynchronous call."""

import time
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._native import Error
from ._call import Call
from ._errors import BackendError, translate
from ._joining import Membership
from ._version import TORCH_VERSION

# Handing a call to another thread costs about this many seconds, so it first gets that long here.
_LINGER = 50e-6
_NO_TIMEOUT = timedelta(0)


class Work(dist.Work):
    """`number` is its place among the group's collectives, if it is one."""

    def __init__(self, calls: list[Call], membership: Membership, number: int | None) -> None:
        super().__init__()
        self._calls, self._membership, self._number = calls, membership, number
        self._requests = [request for call in calls for request in call.requests]
        self._future: Future[list[Tensor]] | None = None

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        if not self._is_over_within(timeout.total_seconds() if timeout > _NO_TIMEOUT else None):
            raise BackendError(
                f"hccl: rank {self._membership.world.rank}: Timed out waiting {timeout} for a "
                "call, which goes on; wait without a timeout to learn which rank is late"
            )
        return True

    def is_completed(self) -> bool:
        if not all(request.done() for request in self._requests):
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
        source = self._requests[0].source if self._requests else None
        if source is None:
            raise BackendError("hccl: only a receive has a source rank, once it is over")
        return source

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            inner: Future[list[Tensor]] = Future()
            # Older DDP crashes on a future whose exception was set directly.
            self._future = inner if TORCH_VERSION >= (2, 16) else inner.then(_value_of)
            if not self._complete(inner, _LINGER):
                self._membership.completer.run(lambda: self._complete(inner, None), self._number)
        return self._future

    def _complete(self, future: Future[list[Tensor]], timeout: float | None) -> bool:
        try:
            if not self._is_over_within(timeout):
                return False
        except Exception as error:
            future.set_exception(error)  # type: ignore[arg-type]
        else:
            future.set_result(self._outputs())
        return True

    def _is_over_within(self, timeout: float | None) -> bool:
        start = time.monotonic()
        try:
            for request in self._requests:
                left = timeout and max(0.0, timeout - (time.monotonic() - start))
                if not request.wait(left):
                    return False
        except Error as error:
            raise translate(error) from None
        for call in self._calls:
            if call.copies:
                self._membership.copier.copy_back(call)
        return True

    def _outputs(self) -> list[Tensor]:
        return [output for call in self._calls for output in call.outputs]


def _value_of(future: Future[list[Tensor]]) -> list[Tensor]:
    return future.wait()
