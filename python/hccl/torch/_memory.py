"""Tensors that the ranks of one server read in place, for DDP's buckets and FSDP2's buffers."""

import contextlib
import os
import weakref
from collections import deque

import torch
from torch import Tensor

from .._native import ShareableBytes
from ._errors import CAUGHT

# FSDP2 asks again for every layer, and fresh pages would cost more than the copy that they save.
_MOST_KEPT = 8
_kept: deque[tuple[int, ShareableBytes]] = deque(maxlen=_MOST_KEPT)
# Only a length that is asked for again is worth keeping. DDP's first bucket holds the whole model.
_freed_lengths: deque[int] = deque(maxlen=8 * _MOST_KEPT)
# In bytes. Smaller ones gain little, and larger ones are too large to keep.
_SHARED_STAND_INS = range(1 << 20, (32 << 20) + 1)


def empty(count: int, dtype: torch.dtype) -> Tensor:
    """As `torch.empty`, but its storage cannot be resized."""
    length = count * dtype.itemsize
    block = None
    # Ordinary memory is only slower.
    with contextlib.suppress(*CAUGHT):
        block = (_take(length) or ShareableBytes(length)) if length else None
    if block is None:
        return torch.empty(count, dtype=dtype, device="cpu")
    view = memoryview(block)
    finalizer = weakref.finalize(view, _give, length, block, length in _freed_lengths, os.getpid())
    finalizer.atexit = False
    return torch.frombuffer(view, dtype=dtype)


def stand_in(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Where to pack a strided input. Peers read a large one there, which spares the usual copy."""
    if shape.numel() * dtype.itemsize in _SHARED_STAND_INS:
        return empty(shape.numel(), dtype).view(shape)
    return torch.empty(shape, dtype=dtype, device="cpu")


def release() -> None:
    """Frees what is kept."""
    _kept.clear()
    _freed_lengths.clear()


def offer_to_ddp() -> None:
    """DDP asks for memory only under this variable, which would change NCCL's buckets as well."""
    if "DDP_DISABLE_COMM_MEM" not in os.environ and not torch.accelerator.device_count():
        os.environ["DDP_DISABLE_COMM_MEM"] = "0"


def _take(length: int) -> ShareableBytes | None:
    """A finalizer may run at any moment, so this takes no lock, and each step is atomic."""
    for item in reversed(_kept.copy()):
        if item[0] == length:
            try:
                _kept.remove(item)
            except (ValueError, IndexError, RuntimeError):
                continue
            return item[1]
    return None


def _give(length: int, block: ShareableBytes, is_recurring: bool, process: int) -> None:
    # In a forked child, it is private memory.
    if is_recurring and process == os.getpid():
        _kept.append((length, block))
    elif length not in _freed_lengths:
        _freed_lengths.append(length)


os.register_at_fork(after_in_child=release)
