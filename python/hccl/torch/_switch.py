"""Putting our backend wherever PyTorch and programs look for Gloo."""

import functools
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed.distributed_c10d import _world

from . import _gloo as gloo
from . import _recorder as recorder
from ._backend_group import BackendGroup
from ._devices import device_types
from ._errors import ArgumentError
from ._gloo_options import options_for
from ._joining import membership_of

_CPU = torch.device("cpu")
# In a tuple, where `_rebind` does not look. PyTorch may be built without Gloo.
_ORIGINAL: tuple[Any, Any] = (
    getattr(c10d, "ProcessGroupGloo", None),
    dist.ProcessGroup.BackendType.GLOO,
)


class GlooGroup(BackendGroup):
    """A group that has no other backend."""

    def __init__(self, plain: Any, backend: gloo.Gloo, devices: Iterable[str]) -> None:
        super().__init__(plain.get_group_store(), backend)
        self.bound_device_id = plain.bound_device_id
        # A backend can be given only with a device, which the next lines take back.
        self._register_backend(_CPU, _ORIGINAL[1], _inert_gloo())
        for device in ("cpu", *devices):
            self._register_backend(torch.device(device), gloo.BACKEND_TYPE, backend)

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
    _rebind(original, gloo.ProcessGroupGloo)


def _create(group: Any, options: object) -> Any:
    backend = gloo.make(group, options_for(options), recorder.is_on())
    # PyTorch tells a backend of the group's others in no other way.
    config = sys._getframe(1).f_locals.get("backend_config")
    names = config.get_device_backend_map() if config else {}
    is_alone = "cpu" in names and set(names.values()) == {"gloo"}
    is_checked = c10d.get_debug_level() == c10d.DebugLevel.DETAIL and not group.enable_reconfigure
    if is_alone and not is_checked:
        return GlooGroup(group.process_group, backend, names)
    return backend


def _naming_gloo(name_of: Callable[[dist.ProcessGroup], str]) -> Callable[..., str]:
    """PyTorch's own groups take their name from their default backend's type."""

    def name(group: dist.ProcessGroup) -> str:
        given = name_of(group)
        membership = membership_of(group) if given == "undefined" else None
        return membership.backend_name if membership else given

    return name


def _rebind(old: object, new: object) -> None:
    """In all modules, since each that has imported `old` has a name of its own for it."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Any other way to them would load a lazy module.
            names = object.__getattribute__(module, "__dict__")
            names.update({name: new for name, value in list(names.items()) if value is old})
