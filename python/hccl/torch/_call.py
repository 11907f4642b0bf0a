"""One call of PyTorch's, and the copies that stand in for its awkward tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._native import Communicator, Request, call_on_lists
from . import _memory as memory
from ._devices import fill

if TYPE_CHECKING:
    from .._native import _Op

# By a reduction's hash, which is its kind's number, and far quicker to get than its `op`.
OPS: dict[int, _Op] = {
    hash(ReduceOp(op)): name  # type: ignore[misc]
    for op, name in [
        (ReduceOp.SUM, "sum"),
        (ReduceOp.AVG, "avg"),
        (ReduceOp.PRODUCT, "prod"),
        (ReduceOp.MIN, "min"),
        (ReduceOp.MAX, "max"),
        (ReduceOp.BAND, "band"),
        (ReduceOp.BOR, "bor"),
        (ReduceOp.BXOR, "bxor"),
    ]
}
# The 8-bit floats that the library only moves.
_FLOAT8 = {
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and str(dtype).startswith("torch.float8")
} - {torch.float8_e4m3fn, torch.float8_e5m2}


class Call:
    """`waits` says whether each request is waited for as it is made.

    Earlier calls have yet to copy into the `unfilled` storages.
    """

    __slots__ = ("copies", "outputs", "requests", "sequels", "unfilled", "waits", "world")

    def __init__(self, world: Communicator, waits: bool, unfilled: Collection[int]) -> None:
        self.world, self.waits, self.unfilled = world, waits, unfilled
        self.requests: list[Request] = []
        self.outputs: list[Tensor] = []
        # Each gives requests that can be made only when those above are over.
        self.sequels: list[Callable[[], Iterator[Request]]] = []
        # Each output that has a stand-in, and that or what makes it.
        self.copies: list[tuple[Tensor, Tensor | Callable[[], Tensor]]] = []

    def all_requests(self) -> Iterator[Request]:
        """Each must be over before the next is asked for."""
        yield from self.requests
        for sequel in self.sequels:
            yield from sequel()

    def is_over_within(self, timeout: float | None) -> bool:
        """The `timeout` is for each request."""
        return all(request.wait(timeout) for request in self.all_requests())

    def make(self, method: Callable[..., Request], *arrays: Any, **options: Any) -> None:
        self.requests.append(method(*arrays, wait=self.waits, **options))

    def transform(
        self, method: Callable[..., Request], data: Tensor, out: Tensor, **options: Any
    ) -> None:
        """As `make`, for a call whose `data` may overlap its `out` in any way."""
        try:
            request = method(data, out, wait=self.waits, **options)
        except ValueError:
            if storage_of(data) != storage_of(out):
                raise
            request = method(data.detach().clone(), out, wait=self.waits, **options)
        self.requests.append(request)

    def on_lists(
        self, collective: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], **options: Any
    ) -> None:
        """Uses each tensor where it lies. Only those that overlap need a joined copy."""

        def make(data: Sequence[Tensor], out: Sequence[Tensor]) -> None:
            self.make(call_on_lists, self.world, collective, data, out, **options)

        written, copied = len(self.outputs), len(self.copies)
        try:
            make([read(it) for it in inputs], [self.write(it) for it in outputs])
        except (TypeError, ValueError):
            del self.outputs[written:], self.copies[copied:]
            make(
                _split_like(read_joined(inputs), inputs) if inputs else [],
                _split_like(self.write_joined(outputs), outputs) if outputs else [],
            )

    def write(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Where to write what `tensor` is to hold, in elements of `dtype`."""
        is_plain = _is_plain(tensor) and dtype in (None, tensor.dtype)
        # Only a copy is sure to come after an earlier call's.
        if is_plain and not (self.unfilled and storage_of(tensor) in self.unfilled):
            self.outputs.append(tensor)
            return tensor
        return self.write_via(
            tensor, torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=tensor.device)
        )

    def write_via(self, tensor: Tensor, data: Tensor) -> Tensor:
        """Has `tensor` get the final contents of `data`, which may be itself."""
        self.outputs.append(tensor)
        if data is not tensor:
            self.copies.append((tensor, data))
        return data

    def write_joined(self, tensors: Sequence[Tensor], data: Tensor | None = None) -> Tensor:
        """Where to write what `tensors` are to hold, one after another: `data`, if it is given."""
        counts = [_dense(tensor).numel() for tensor in tensors]
        if data is None:
            data = torch.empty(sum(counts), dtype=_dtype_of(tensors), device=tensors[0].device)
        for tensor, part in zip(tensors, data.split_with_sizes(counts), strict=True):
            self.write_via(tensor, part.view(tensor.shape))
        return data

    def read_operand(self, tensor: Tensor, reduction: Any) -> tuple[Tensor, _Op]:
        """What to reduce in place of `tensor`, and how."""
        data, op = read(tensor), OPS.get(hash(reduction))
        if op is None and not (
            reduction.op == ReduceOp.PREMUL_SUM and (data.is_floating_point() or data.is_complex())
        ):
            raise ValueError(f"{reduction.op} does not apply to {data.dtype}")
        # PyTorch cannot scale any 8-bit float.
        if data.dtype in _FLOAT8 or (op is None and data.element_size() == 1):
            # An empty call has the ranks compare their types, which the conversion hides.
            self.make(self.world.all_gather, data.new_empty(0), data.new_empty(0))
            data = data.detach().float()
        if op is not None:
            return data, op
        _, factor = reduction.__getstate__()
        return data.detach() * (factor.item() if isinstance(factor, Tensor) else factor), "sum"

    def copy_back(self) -> None:
        """Fills the outputs from their stand-ins. The call must have succeeded."""
        # This goes unseen by autograd, whatever the thread's mode.
        with torch.inference_mode():
            for tensor, data in self.copies:
                if callable(data):
                    _fill_sparse(tensor, data)
                elif tensor.device == data.device:
                    tensor.data.copy_(data)
                else:
                    fill(tensor, data)
        self.copies = []


def _fill_sparse(tensor: Tensor, values: Callable[[], Tensor]) -> None:
    """Its indices and values are replaced, and only an inference tensor may get such as those."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values())


def native_op(tensor: Tensor, reduction: Any) -> _Op | None:
    """How to reduce `tensor`, unless it must first be scaled or converted."""
    return None if tensor.dtype in _FLOAT8 else OPS.get(hash(reduction))


def _split_like(joined: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return joined.split_with_sizes([tensor.numel() for tensor in tensors])


def read(tensor: Tensor) -> Tensor:
    """The values of `tensor`, contiguous."""
    if _is_plain(tensor):
        return tensor
    if not tensor.is_cpu:
        return tensor.new_empty(tensor.shape).copy_(tensor.detach())
    return memory.stand_in(tensor.shape, tensor.dtype).copy_(tensor.detach())


def read_joined(tensors: Sequence[Tensor]) -> Tensor:
    """A copy of the values of `tensors`, one after another."""
    _dtype_of(tensors)
    return torch.cat([_dense(tensor).detach().reshape(-1) for tensor in tensors])


def storage_of(tensor: Tensor) -> int:
    """A sparse tensor, or another device's, may have no address."""
    has_address = tensor.is_cpu and not tensor.is_sparse
    return tensor.untyped_storage().data_ptr() if has_address else id(tensor)


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """The places in `tensors` of those that may share memory with another."""
    found, furthest, reach = set(), 0, 0
    for (start, end), place in sorted((_span(it), place) for place, it in enumerate(tensors)):
        if start < min(end, reach):
            found |= {place, furthest}
        if end > reach:
            furthest, reach = place, end
    return found


def _span(tensor: Tensor) -> tuple[int, int]:
    """From its first byte to just past its last."""
    if tensor.layout is not torch.strided or not tensor.numel():
        return 0, 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((extent - 1) * stride for extent, stride in steps)
    return tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size()


def check_even_rows(tensor: Tensor, ranks: int) -> None:
    """The communicator sees only elements, and would cut a row in two."""
    if tensor.ndim > 1 and tensor.shape[0] % ranks:
        raise ValueError(f"{tensor.shape[0]} rows cannot be split among {ranks} ranks")


def _is_plain(tensor: Tensor) -> bool:
    return _dense(tensor).is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _dense(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        raise ValueError(
            f"a tensor has the layout {tensor.layout}, but only all_reduce takes sparse tensors, "
            "in COO layout and to be summed; call to_dense() first"
        )
    return tensor


def _dtype_of(tensors: Sequence[Tensor]) -> torch.dtype:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) != 1:
        raise ValueError(f"a list of tensors has the types {dtypes}; give them all one type")
    return dtypes.pop()
