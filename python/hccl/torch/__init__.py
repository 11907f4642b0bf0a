"""The `torch.distributed` backend "hccl". Importing this registers it."""

import os
from typing import Any

import torch.distributed as dist

import _hccl_autoload

from . import _recorder
from ._devices import device_types as _device_types
from ._elastic import ElasticJob
from ._errors import ArgumentError as _ArgumentError
from ._errors import BackendError
from ._joining import join as _join
from ._joining import membership_of as _membership_of
from ._options import Options
from ._version import TORCH_VERSION as _TORCH_VERSION

__all__ = ["BackendError", "ElasticJob", "Options", "lost_ranks", "register", "replace_gloo"]

# Only since 2.14 can a backend be written in Python. Before, it must be the whole process group.
if _TORCH_VERSION >= (2, 14):
    from . import _switch
    from ._backend import Backend as _Backend
    from ._backend_group import in_group as _in_group
    from ._reconfiguring import ReconfigurableBackend as _ReconfigurableBackend
else:
    from ._process_group import ProcessGroup as _ProcessGroup


def register() -> None:
    """Registers the backend. PyTorch 2.14 and later call this when its name is first used."""
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["cpu"])
    # Given above, they would also get it as their default backend.
    dist.Backend.backend_capability["hccl"] = _device_types()


def replace_gloo() -> None:
    """Serves every Gloo group from now on, as `HCCL_REPLACE_GLOO=1` does.

    It sets that variable, for the processes that this one starts.
    """
    if _TORCH_VERSION < (2, 14):
        raise _ArgumentError(
            "hccl: replacing Gloo needs PyTorch 2.14 or later; upgrade it, or unset "
            f"{_hccl_autoload.VARIABLE} and name the backend hccl"
        )
    _switch.replace()
    os.environ[_hccl_autoload.VARIABLE] = "1"


def lost_ranks(group: dist.ProcessGroup | None = None) -> list[int]:
    """The ranks that are known to have exited, to be unresponsive or to have missed a shrink.

    They are numbered as in the `group`, or else in the default one.
    """
    if (membership := _membership_of(group)) is None:
        raise _ArgumentError("hccl: lost_ranks needs a process group with the backend hccl")
    return membership.lost_ranks()


def _create(group: Any, options: object) -> Any:
    if _TORCH_VERSION < (2, 14):
        return _ProcessGroup(_join(group, options))
    if group.enable_reconfigure:
        return _in_group(_ReconfigurableBackend(group, options, _recorder.is_on()), group)
    return _in_group(_Backend(_join(group, options), _recorder.is_on()), group)


def _follow_variable() -> None:
    if (value := _hccl_autoload.setting()) == "1":
        replace_gloo()
    elif value is not None:
        raise _ArgumentError(f"hccl: {_hccl_autoload.VARIABLE} is {value!r}; set it to 0 or 1")


register()
_follow_variable()
