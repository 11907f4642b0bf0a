"""A device named "standin", whose streams do nothing until they are synchronized.

Its tensors have no address, so only PyTorch's copies reach their values. A process can install it
once, and for good.
"""

import contextlib
import threading

import torch
from torch.utils import backend_registration

_CPU_KERNELS = torch.DispatchKeySet(torch.DispatchKey.CPU)
# Each storage, which is kept so that its key is not used again, and its bytes.
_memory = {}


class Stream:
    def __init__(self, device=None):
        self.queue, self._running = [], threading.Lock()

    def synchronize(self):
        with self._running:
            while self.queue:
                self.queue.pop(0)()


class _Module(backend_registration._DummyBackendModule):
    Stream = Stream

    def __init__(self):
        self._default, self._thread = Stream(), threading.local()

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self._default)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._thread.stream = self.current_stream(), stream
        yield
        self._thread.stream = before


module = _Module()
_kernels = torch.library.Library("aten", "IMPL")


def values(tensor):
    """What its memory holds now, as a tensor of the CPU."""
    if tensor.is_cpu:
        return tensor
    _, memory = _memory[tensor.untyped_storage()._cdata]
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _empty_strided(size, stride, dtype=None, **_):
    with torch.inference_mode(False):
        memory = torch.full((torch.Size(size).numel(),), 99, dtype=dtype or torch.float32)
    storage = torch._C._construct_storage_from_data_pointer(
        0, torch.device("standin:0"), memory.nbytes
    )
    tensor = torch._C._acc.create_empty_tensor((0,), memory.dtype)
    _on_cpu(torch.ops.aten.set_.source_Storage_storage_offset)(tensor, storage, 0, size, stride)
    _memory[storage._cdata] = (storage, memory)
    return tensor


def _empty(size, dtype=None, **_):
    return _empty_strided(size, torch.empty(size).stride(), dtype)


def _copy(source, target, non_blocking=False):
    def run():
        with torch.inference_mode():
            values(target).data.copy_(values(source))

    module.current_stream().queue.append(run)
    if not non_blocking:
        module.current_stream().synchronize()
    return target


def _on_cpu(operator):
    """For one that touches no values."""
    return lambda *arguments: operator.redispatch(_CPU_KERNELS, *arguments)


def install():
    backend_registration._setup_privateuseone_for_python_backend("standin", module)
    for name, kernel in {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "_copy_from": _copy,
        "as_strided": _on_cpu(torch.ops.aten.as_strided.default),
    }.items():
        _kernels.impl(name, kernel, "PrivateUse1")
