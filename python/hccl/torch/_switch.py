"""Putting our backend wherever PyTorch and programs look for Gloo."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed.distributed_c10d import _world

from . import _gloo as gloo
from . import _recorder as recorder
from ._backend import Backend
from ._backend_group import BackendGroup, in_group
from ._devices import device_types
from ._errors import ArgumentError
from ._gloo_options import options_for
from ._joining import membership_of
from ._rebinding import rebind

_CPU = torch.device("cpu")
# In a tuple, where `rebind` does not look. PyTorch may be built without Gloo.
_ORIGINAL: tuple[Any, Any] = (
    getattr(c10d, "ProcessGroupGloo", None),
    dist.ProcessGroup.BackendType.GLOO,
)


class GlooGroup(BackendGroup):
    """A group that has no other backend."""

    def __init__(self, store: c10d.Store, backend: Backend, devices: Sequence[str]) -> None:
        super().__init__(store, backend, devices)
        # A backend can be given only with a device, which the last line takes back.
        self._register_backend(_CPU, _ORIGINAL[1], _inert_gloo())
        backend.serve(self, devices)

    def getBackendName(self) -> str:
        return "gloo"


@functools.cache
def _inert_gloo() -> Any:
    """Gloo's own backend, with no thread, socket or peer.

    DDP's log reads the number of threads from one, in any group that has Gloo's name.
    """
    original = _ORIGINAL[0]
    options = original._Options()
    threads, options._threads, options.enable_reconfigure = options._threads, 0, True
    options._devices = [original.create_device(interface="lo")]
    inert = original(c10d.HashStore(), 0, 1, options)
    options._threads, options._devices = threads, []
    return inert


def replace() -> None:
    original = _ORIGINAL[0]
    if original is None:
        raise ArgumentError("hccl: this PyTorch has no Gloo to replace; use the backend hccl")
    if vars(dist)["ProcessGroupGloo"] is gloo.ProcessGroupGloo:
        return
    for group, config in _world.pg_backend_config.items():
        if ":gloo" in config:
            raise ArgumentError(
                f"hccl: Gloo already serves process group {group.group_name}; "
                "call replace_gloo before making any"
            )
    dist.Backend.register_backend("gloo", _create, extended_api=True, devices=["cpu"])
    dist.Backend.backend_capability["gloo"] = device_types()
    dist.Backend.backend_type_map["gloo"] = gloo.BACKEND_TYPE
    # For programs that put a group together themselves, as torchft does.
    for holder in (dist.ProcessGroup, dist.ProcessGroup.BackendType):
        setattr(holder, "GLOO", gloo.BACKEND_TYPE)  # noqa: B010
    for method in ("name", "_get_backend_name"):
        setattr(dist.ProcessGroup, method, _naming_gloo(getattr(dist.ProcessGroup, method)))
    rebind((original, gloo.ProcessGroupGloo))


def _create(group: Any, options: object) -> Any:
    return in_group(gloo.make(group, options_for(options), recorder.is_on()), group, GlooGroup)


def _naming_gloo(name_of: Callable[[dist.ProcessGroup], str]) -> Callable[..., str]:
    """PyTorch's own groups take their name from their default backend's type."""

    def name(group: dist.ProcessGroup) -> str:
        given = name_of(group)
        membership = membership_of(group) if given == "undefined" else None
        return membership.backend_name if membership else given

    return name
