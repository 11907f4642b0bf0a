"""Whether a collective gains by going on in the background.

One within a server is all work for a core. Unless one is free, another thread must take it from
the caller's computation or a peer's, and the call then takes twice as long.
"""

import os
from collections.abc import Iterable

import torch
from torch import Tensor

from .._native import Communicator
from ._errors import CAUGHT
from ._watcher import LINGER

# A few times what a collective takes. One that lasts longer is waiting for a late rank.
_SECONDS_PER_BYTE = 0.5e-9
_LONGEST = 0.05
# `os.cpu_count` reads a file each time.
_MACHINE_CORES = os.cpu_count() or 1


def linger_for(world: Communicator, outputs: Iterable[Tensor]) -> float:
    """The seconds for which its caller's thread works on a collective before it hands that on."""
    seconds = _SECONDS_PER_BYTE * sum(it.nbytes for it in outputs if not it.is_sparse)
    if seconds <= LINGER or _has_free_core(world.size) or not _is_on_one_server(world):
        return LINGER
    return min(seconds, _LONGEST)


def _has_free_core(ranks: int) -> bool:
    cores = min(len(os.sched_getaffinity(0)), _MACHINE_CORES // ranks)
    return cores > torch.get_num_threads()


def _is_on_one_server(world: Communicator) -> bool:
    try:
        return not any(world.servers)
    except CAUGHT:  # It is closed, so its calls are over.
        return False
