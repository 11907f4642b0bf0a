"""A device for PyTorch, "simulated", whose memory, streams and events are the driver's.

It stands in for `torch.cuda` on the simulated driver, and can only copy.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_size_t, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration

from driver import Driver

NAME = "simulated"
cuda = Driver()
# The storages that the allocator was told of, each with the stream.
recorded: set[tuple[int, int]] = set()

_ARENA_BYTES = 64 << 20
_arena = iter(range(start := cuda.allocate(_ARENA_BYTES).value, start + _ARENA_BYTES, 256))
_allocating = threading.Lock()
# The sources of copies from the host, which may run at any later time.
_kept: list[Tensor] = []
_kernels = torch.library.Library("aten", "IMPL")


class Event:
    def __init__(self) -> None:
        self.handle = cuda.get(c_void_p, "cuEventCreate", 0)

    def query(self) -> bool:
        return cuda.call("cuEventQuery", self.handle)

    def synchronize(self) -> None:
        cuda.call("cuEventSynchronize", self.handle)


class Stream:
    def __init__(self, device: object = None) -> None:
        self.handle = cuda.stream()
        self.cuda_stream = self.handle.value

    def record_event(self) -> Event:
        cuda.call("cuEventRecord", (event := Event()).handle, self.handle)
        return event

    def wait_event(self, event: Event) -> None:
        cuda.call("cuStreamWaitEvent", self.handle, event.handle, 0)

    def synchronize(self) -> None:
        cuda.call("cuStreamSynchronize", self.handle)


class _Module(backend_registration._DummyBackendModule):
    Stream = Stream

    def __init__(self) -> None:
        self._default, self._thread = Stream(), threading.local()

    def set_device(self, device: object) -> None:
        """There is only one."""

    def current_stream(self, device: object = None) -> Stream:
        return getattr(self._thread, "stream", self._default)

    @contextlib.contextmanager
    def stream(self, stream: Stream) -> Iterator[None]:
        before, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = before


module = _Module()


class Future(torch.futures.Future):
    """With `follow`, what PyTorch's own does for the devices that it knows."""

    def __init__(self, devices: object) -> None:
        super().__init__()

    def set_result(self, result: list[Tensor]) -> None:
        for tensor in result:
            tensor.ready = module.current_stream().record_event()
        super().set_result(result)


def follow(result: list[Tensor]) -> None:
    """Ends the wait for a future. PyTorch may have wrapped that in one of its own class."""
    for event in [tensor.ready for tensor in result if hasattr(tensor, "ready")]:
        module.current_stream().wait_event(event)


def _on_cpu(operator: Any) -> Callable[..., Tensor]:
    """For one that touches no values."""
    keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
    return lambda *arguments: operator.redispatch(keys, *arguments)


def _empty_strided(
    size: Sequence[int], stride: Sequence[int], dtype: Any = None, **_: Any
) -> Tensor:
    dtype = dtype or torch.float32
    length = torch.Size(size).numel() * dtype.itemsize
    with _allocating:
        start, *_ = (next(_arena) for _ in range(length // 256 + 1))
    storage = torch._C._construct_storage_from_data_pointer(start, torch.device(NAME, 0), length)
    tensor = torch._C._acc.create_empty_tensor((0,), dtype)
    _on_cpu(torch.ops.aten.set_.source_Storage_storage_offset)(tensor, storage, 0, size, stride)
    return tensor


def _empty(size: Sequence[int], dtype: Any = None, **_: Any) -> Tensor:
    return _empty_strided(size, torch.empty(size, device="meta").stride(), dtype)


def _addresses(tensor: Tensor) -> list[int]:
    offsets = [0]
    for extent, stride in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = [offset + step * stride for offset in offsets for step in range(extent)]
    return [tensor.data_ptr() + offset * tensor.element_size() for offset in offsets]


def _copy(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    assert (source.dtype, source.shape) == (target.dtype, target.shape)
    stream = module.current_stream()
    if source.is_cpu:
        _kept.append(source := source.clone())
    if source.is_contiguous() and target.is_contiguous():
        pieces = [(target.data_ptr(), source.data_ptr(), source.nbytes)]
    else:
        pairs = zip(_addresses(target), _addresses(source), strict=True)
        pieces = [(*pair, source.element_size()) for pair in pairs]
    for into, start, length in pieces:
        cuda.call("cuMemcpyAsync", c_uint64(into), c_uint64(start), c_size_t(length), stream.handle)
    if (source.is_cpu or target.is_cpu) and not non_blocking:
        stream.synchronize()
    return target


def _cat(tensors: Sequence[Tensor], dimension: int = 0) -> Tensor:
    counts = [tensor.numel() for tensor in tensors]
    joined = _empty([sum(counts)], tensors[0].dtype)
    for tensor, part in zip(tensors, joined.split_with_sizes(counts), strict=True):
        _copy(tensor, part)
    return joined


def _record_stream(tensor: Tensor, stream: Stream) -> None:
    recorded.add((tensor.untyped_storage().data_ptr(), stream.cuda_stream))


def install() -> None:
    backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    aten = torch.ops.aten
    for name, kernel in {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "_copy_from": _copy,
        "cat": _cat,
        "as_strided": _on_cpu(aten.as_strided.default),
        "view": _on_cpu(aten.view.default),
        "view_as_real": _on_cpu(aten.view_as_real.default),
        "_reshape_alias": _on_cpu(aten._reshape_alias.default),
    }.items():
        _kernels.impl(name, kernel, "PrivateUse1")
    Tensor.record_stream = _record_stream

    from hccl.torch import _gpu, _gpu_work

    _gpu.DEVICE_TYPE, _gpu_work.Future = NAME, Future
