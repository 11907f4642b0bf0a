"""The handle of asynchronous calls whose tensors stay on their GPU."""

from torch import Tensor
from torch.futures import Future

from ._call import Call
from ._gpu import GpuRequest
from ._membership import Membership
from ._work import Work


class GpuWork(Work):
    """As with NCCL, its future is complete once the calls are on their streams.

    PyTorch then has each stream that waits for the future, or runs its callbacks, wait for those.
    """

    def __init__(self, calls: list[Call], membership: Membership, number: int | None) -> None:
        super().__init__(calls, membership, number)
        self._channel = requests_on_gpu(calls)[0].channel

    def _new_future(self) -> Future[list[Tensor]]:
        return Future(devices=[self._channel.device])

    def _have_completed(self, future: Future[list[Tensor]]) -> None:
        def complete() -> None:
            # The future stands for all that the current stream holds as it gets its result.
            with self._channel.streams.stream(self._channel.stream):
                self._complete(future, None)

        def complete_later() -> None:
            self._channel.adopt_thread()
            complete()

        if all(isinstance(it, GpuRequest) and it.queued.done() for it in self._requests()):
            complete()
        else:
            completer, last = self._membership.completer, requests_on_gpu(self._calls)[-1]
            last.queued.add_done_callback(lambda _: completer.run_soon(complete_later))


def requests_on_gpu(calls: list[Call]) -> list[GpuRequest]:
    requests: list[object] = [request for call in calls for request in call.requests]
    return [request for request in requests if isinstance(request, GpuRequest)]
