"""The `torch.distributed` backend "hccl". Importing this registers it."""

from typing import Any

import torch.distributed as dist

from ._errors import BackendError
from ._joining import join as _join
from ._options import Options
from ._version import TORCH_VERSION as _TORCH_VERSION

__all__ = ["BackendError", "Options", "register"]

# Only since 2.14 can a backend be written in Python. Before, it must be the whole process group.
if _TORCH_VERSION >= (2, 14):
    from ._backend import Backend as _Group
else:
    from ._process_group import ProcessGroup as _Group  # type: ignore[assignment]


def register() -> None:
    """Registers the backend. PyTorch 2.14 and later call this when its name is first used."""
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["cpu"])


def _create(group: Any, options: object) -> _Group:
    return _Group(_join(group, options))


register()
