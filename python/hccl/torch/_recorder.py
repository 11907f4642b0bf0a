"""PyTorch's flight recorder. It lists each call itself, and asks its work for the outcome."""

import logging
import os

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ._version import TORCH_VERSION

# Those of the recorder's abort hooks, which count up from "FREC". They must never be called: one
# waits 15 s for a thread that needs the GIL, which its caller holds. `dump` takes their place.
HOOK_IDS = range(0x46524543, 0x46524543 + (1 << 20))


def is_on() -> bool:
    """Whether PyTorch has it record the groups that it makes now."""
    size = os.getenv("TORCH_FR_BUFFER_SIZE") or os.getenv("TORCH_NCCL_TRACE_BUFFER_SIZE") or "1"
    return TORCH_VERSION >= (2, 15) and int(size) > 0


def is_configured() -> bool:
    """Whether the user has set it up, and so is to get every call with its stack."""
    names = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_DUMP_TEMP_FILE")
    return is_on() and any(map(os.getenv, names))


def finished_work() -> dist.Work:
    """For blocking calls to return. Without any, the recorder would show them as unfinished.

    This one is written in C++, so asking it calls no Python.
    """
    return c10d.FakeWork()


def dump(backend: str) -> None:
    """Writes the record to a file, if the user has named one."""
    is_wanted = (
        os.getenv("TORCH_FR_DUMP_TEMP_FILE") and os.getenv("TORCH_FR_DUMP_ON_TIMEOUT") != "0"
    )
    if is_wanted and dist.is_initialized():
        try:
            c10d._dump_fr_trace_file(dist.get_rank(), backend=backend)
        except (RuntimeError, ValueError):
            logging.getLogger("hccl").exception("the flight recorder could not be dumped")
