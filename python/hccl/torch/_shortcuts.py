"""The commonest calls, made in Rust on their tensors just as they are.

A shortcut declines anything unusual, and its namesake in `_collectives` copies or explains.
"""

from datetime import timedelta
from types import SimpleNamespace

import torch
from torch._C import _increment_version

from .._native import Shortcuts
from ._call import OPS
from ._watcher import watcher

# The methods that have one, each with its name in the flight recorder.
METHODS = {
    "allreduce": "all_reduce",
    "broadcast": "broadcast",
    "all_gather_single": "_all_gather_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "all_to_all_single": "all_to_all_single",
}

_READER = SimpleNamespace(
    tensors=[torch.Tensor, torch.nn.Parameter],
    reductions=OPS,
    no_timeout=timedelta(0),
)


def new_shortcuts() -> Shortcuts:
    return Shortcuts(_READER, _increment_version, watcher.tasks)
