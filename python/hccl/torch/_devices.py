"""Calls on tensors of other devices, as the same calls on copies in the host's memory.

The copies are made as the call is, after all that the current stream holds. The results go back on
a stream of their own, and are there for every stream by the time that the call is over.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

if TYPE_CHECKING:
    from ._call import Call

_PINNING = ("cuda", "xpu")


def device_types() -> list[str]:
    """Those that a group serves if it names none. Naming the accelerator does not start it."""
    accelerator = torch.accelerator.current_accelerator()
    return list(dict.fromkeys(["cpu", "cuda", accelerator.type if accelerator else "cpu"]))


def on_host(title: str, describe: Callable[..., None]) -> Callable[..., None]:
    """Has `describe`, which is of the operation with this `title`, take tensors of any device."""

    def run(call: Call, *arguments: Any) -> None:
        if _is_on_host(arguments[:2]):
            return describe(call, *arguments)
        reads, writes = _uses_of_first(title, call.world.rank, arguments)
        # Whatever the thread's mode, the copies must count their writes.
        with torch.inference_mode(False):
            outputs, inputs = _Copies(reads), _Copies(True)
            staged = [outputs.of(arguments[0]), *map(inputs.of, arguments[1:])]
        for device in {tensor.device for tensor, _ in outputs.pairs + inputs.pairs}:
            if streams := _streams_of(device):
                streams.current_stream(device).synchronize()
        versions = [copy._version for _, copy in outputs.pairs]
        describe(call, *staged)
        for (tensor, copy), version in zip(outputs.pairs, versions, strict=True):
            if copy._version != version:
                increment_version(tensor)
        originals = {id(copy): tensor for tensor, copy in outputs.pairs}
        call.outputs = [originals.get(id(output), output) for output in call.outputs]
        if writes:
            call.copies += outputs.pairs

    return run


def fill(tensor: Tensor, data: Tensor) -> None:
    """Copies `data` from the host, on any thread, without waiting for the program's streams."""
    streams, device = _streams_of(tensor.device), tensor.device
    with streams.stream(_own_stream(device)) if streams else contextlib.nullcontext():
        if tensor.is_sparse:
            # Its indices and values are replaced, and must be of its own kind.
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(data)
        else:
            tensor.data.copy_(data)
    if streams:
        _own_stream(device).synchronize()


class _Copies:
    """Tensors and their copies, which get their values if the call `reads` those."""

    def __init__(self, reads: bool) -> None:
        self._reads = reads
        self.pairs: list[tuple[Tensor, Tensor]] = []

    def of(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self.of(item) for item in argument]
        if not isinstance(argument, Tensor) or argument.is_cpu:
            return argument
        device = argument.device
        if argument.layout is not torch.strided:
            copy = argument.detach().to("cpu")
        else:
            is_pinned = device.type in _PINNING
            copy = torch.empty(
                argument.shape, dtype=argument.dtype, device="cpu", pin_memory=is_pinned
            )
            if self._reads:
                copy.copy_(argument.detach(), non_blocking=_streams_of(device) is not None)
        self.pairs.append((argument, copy))
        return copy


def _is_on_host(items: Sequence[Any]) -> bool:
    for item in items:
        if isinstance(item, Tensor):
            if not item.is_cpu:
                return False
        elif isinstance(item, list | tuple) and not _is_on_host(item):
            return False
    return True


def _uses_of_first(title: str, rank: int, arguments: Sequence[Any]) -> tuple[bool, bool]:
    """Whether a call reads its first argument, and whether it writes it. It only reads the rest."""
    is_root = getattr(arguments[-1], "rootRank", None) == rank
    uses = {
        "all_reduce": (True, True),
        "reduce": (True, is_root),
        "broadcast": (is_root, not is_root),
        "gather": (False, is_root),
        "send": (True, False),
        # A shorter send leaves the rest as it was.
        "recv": (True, True),
    }
    return uses.get(title, (False, True))


def _streams_of(device: torch.device) -> Any:
    """The device's module, such as `torch.cuda`, if it has streams."""
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "current_stream") and hasattr(module, "stream") else None


@functools.cache
def _own_stream(device: torch.device) -> Any:
    return _streams_of(device).Stream(device)
