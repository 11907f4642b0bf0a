"""Gloo's options, devices and `GLOO_SOCKET_IFNAME`, in our terms."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from torch._C import _distributed_c10d as c10d

from ._errors import ArgumentError
from ._options import LinkOptions


@dataclass(frozen=True)
class Device:
    """Where to listen. With neither field, that is left to the variables."""

    address: str = ""
    interface: str = ""


class GlooOptions(c10d.Backend.Options):
    def __init__(self) -> None:
        super().__init__("gloo")
        self._devices: list[Device] = []
        self._threads = 2


def create_device(hostname: str = "", interface: str = "", lazy_init: bool | None = None) -> Device:
    if not (hostname or interface):
        raise ArgumentError("hccl: a device needs a hostname or an interface; give one")
    if not hostname:
        return Device(interface=interface)
    try:
        *_, (address, *_) = socket.getaddrinfo(hostname, None, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"hccl: {hostname!r} has no address ({error}); name another") from None
    return Device(address=str(address))


def create_default_device(lazy_init: bool | None = None) -> Device:
    return Device()


def options_for(given: object, devices: Sequence[object] = ()) -> LinkOptions:
    """Gloo ignores whatever `pg_options` are `given`, which may be meant for NCCL."""
    return LinkOptions(getattr(given, "hccl_config", {}), _variables(devices))


def _variables(devices: Sequence[object]) -> dict[str, str]:
    ours = [device for device in devices if isinstance(device, Device)]
    if len(ours) < len(devices):
        raise ArgumentError("hccl: a device is Gloo's own; call replace_gloo before making it")
    if addresses := [device.address for device in ours if device.address]:
        return {"HCCL_IF_IP": addresses[0]}
    if names := ",".join(device.interface for device in ours if device.interface):
        return {"HCCL_IF_IP": "", "HCCL_SOCKET_IFNAME": f"={names}"}
    names = os.getenv("GLOO_SOCKET_IFNAME", "").strip()
    if names and not os.getenv("HCCL_SOCKET_IFNAME"):
        return {"HCCL_SOCKET_IFNAME": f"={names}"}
    return {}
