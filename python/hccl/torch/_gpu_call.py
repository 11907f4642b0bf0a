"""One call on tensors that stay on their GPU. All of it is queued on the current stream."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from ._call import Call, read, read_joined

if TYPE_CHECKING:
    from .._native import Communicator, GpuCommunicator, Request


class OnStream:
    """The methods of a communicator that `_collectives` uses, for the CUDA stream with this handle.

    One that sends is rank 0 of a pair, and one that receives rank 1.
    """

    def __init__(self, gpu: GpuCommunicator, world: Communicator, stream: int) -> None:
        self._gpu, self._stream = gpu, stream
        self.rank, self.size = world.rank, world.size

    def all_reduce(self, data: Tensor, **options: Any) -> None:
        self._in_place("all_reduce", data, **options)

    def reduce(self, data: Tensor, root: int, **options: Any) -> None:
        self._in_place("reduce", data, rank=root, **options)

    def broadcast(self, data: Tensor, root: int) -> None:
        self._in_place("broadcast", data, rank=root)

    def all_gather(self, data: Tensor, out: Tensor, **options: Any) -> None:
        self._apart("all_gather", data, out, **options)

    def reduce_scatter(self, data: Tensor, out: Tensor, **options: Any) -> None:
        self._apart("reduce_scatter", data, out, **options)

    def gather(self, data: Tensor, out: Tensor, root: int) -> None:
        self._apart("gather", data, out if self.rank == root else data.new_empty(0), rank=root)

    def scatter(self, data: Tensor, out: Tensor, root: int) -> None:
        self._apart("scatter", data, out, rank=root)

    def all_to_all(
        self, data: Tensor, out: Tensor, send_counts: list[int] | None = None, **options: Any
    ) -> None:
        self._apart("all_to_all", data, out, counts=send_counts, **options)

    def send(self, data: Tensor, destination: int, tag: int) -> None:
        self._in_place("send", data, rank=1)

    def recv(self, data: Tensor, source: int, tag: int) -> None:
        self._in_place("recv", data, rank=0)

    def _in_place(self, operation: str, data: Tensor, **options: Any) -> None:
        self._gpu.call(operation, self._stream, _like(data.dtype), None, _span(data), **options)

    def _apart(self, operation: str, data: Tensor, out: Tensor, **options: Any) -> None:
        if data.dtype != out.dtype:
            raise TypeError(f"data holds {data.dtype} but out {out.dtype}; give both one type")
        call = functools.partial(self._gpu.call, operation, self._stream, _like(data.dtype))
        try:
            call(_span(data), _span(out), **options)
        except ValueError:
            if data.untyped_storage().data_ptr() != out.untyped_storage().data_ptr():
                raise
            # They may overlap in any way.
            copy = data.detach().clone()
            call(_span(copy), _span(out), **options)


class GpuCall(Call):
    """Its `make` returns once the work is on the stream, so it keeps no requests."""

    __slots__ = ()

    def __init__(self, world: OnStream) -> None:
        super().__init__(cast("Communicator", world), True, ())

    def make(self, method: Callable[..., Request], *arrays: Any, **options: Any) -> None:
        method(*arrays, **options)

    def transform(
        self, method: Callable[..., Request], data: Tensor, out: Tensor, **options: Any
    ) -> None:
        method(data, out, **options)

    def on_lists(
        self, collective: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], **options: Any
    ) -> None:
        """A list's tensors are in different allocations, so they go through a joined copy."""
        sent, received = ([tensor.numel() for tensor in it] for it in (inputs, outputs))
        options |= {
            "all_gather": {"counts": received},
            "reduce_scatter": {"counts": sent},
            "all_to_all": {"send_counts": sent, "recv_counts": received},
        }.get(collective, {})
        data = out = (inputs or outputs)[0].new_empty(0)
        if inputs:
            data = read(inputs[0]) if len(inputs) == 1 else read_joined(inputs)
        if outputs:
            out = self.write(outputs[0]) if len(outputs) == 1 else self.write_joined(outputs)
        getattr(self.world, collective)(data, out, **options)


@functools.cache
def _like(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")


def _span(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.nbytes
