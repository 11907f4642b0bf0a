"""Refusing the computations that JAX's MPI interface would get wrong.

JAX makes a group's communicator with `MPI_Comm_split`, and tells it neither the group's size nor
its members. That is right only if each process calls it once. Otherwise the calls for different
groups meet, and the result is a hang or wrong numbers.

JAX keeps a communicator for each ordered list of devices, and splits only for a new one. So any two
divisions of the devices into groups must have all of their groups in common, or none. That holds
in whatever order the computations run.
"""

import threading
from typing import Any

from jax._src.interpreters import pxla

from . import _hlo

Group = tuple[int, ...]
Division = frozenset[Group]

# MPI's counts are C ints, and JAX casts to them unchecked.
COUNT_LIMIT = 2**31

_divisions: set[Division] = set()
_lock = threading.Lock()


def install() -> None:
    """Every executable is loaded here, whether compiled, cached or deserialized."""
    unloaded: Any = pxla.UnloadedMeshExecutable
    load = unloaded.load

    def checked(self: Any) -> Any:
        backend = self.backend
        is_shared = backend.platform == "cpu" and len(self.device_list) > 1
        if is_shared and (reason := _refusal(backend, self.xla_executable, list(self.device_list))):
            raise NotImplementedError(f"rank {backend.process_index()}: {reason}")
        return load(self)

    unloaded.load = checked


def _refusal(backend: Any, executable: Any, devices: list[Any]) -> str | None:
    texts = (module.to_string() for module in executable.hlo_modules())
    collectives = [it for text in texts for it in _hlo.collectives(text, len(devices))]
    if not collectives:
        return None
    ranks = [device.process_index for device in devices]
    divisions = [
        frozenset(tuple(ranks[place] for place in group) for group in groups)
        for groups in dict.fromkeys(it.groups for it in collectives)
    ]
    return _obstacle(backend, len(devices)) or _excess(collectives) or _admit(divisions)


def _excess(collectives: list[_hlo.Collective]) -> str | None:
    largest = max(collectives, key=lambda it: it.amount)
    if largest.amount < COUNT_LIMIT:
        return None
    return (
        f"this computation's {largest.kind} has {largest.amount} {largest.unit} for a process, and "
        f"JAX's MPI interface takes at most {COUNT_LIMIT - 1}; divide the array into smaller ones"
    )


def _admit(divisions: list[Division]) -> str | None:
    """Records all of a computation's divisions, or else says why it records none."""
    with _lock:
        known = set(_divisions)
        for division in divisions:
            if division in known:
                continue
            if other := next((it for it in known if it & division), None):
                return (
                    f"this computation groups the processes as {_text(division)}, and another "
                    f"collective as {_text(other)}, but JAX's MPI interface needs them to share "
                    "all groups or none; list the devices in the same order in each mesh, and in "
                    "axis_index_groups"
                )
            known.add(division)
        _divisions.update(known)
    return None


def _text(division: Division) -> str:
    return str(sorted(map(list, division)))


def _obstacle(backend: Any, used: int) -> str | None:
    devices, own = backend.device_count(), backend.local_device_count()
    if used == devices and own == 1:
        return None
    if own > 1:
        return (
            f"this process has {own} CPU devices, and collectives through hccl need exactly one; "
            "start more processes, and leave out jax_num_cpu_devices and "
            "--xla_force_host_platform_device_count"
        )
    return (
        f"this computation has collectives on {used} of the {devices} devices, and JAX's MPI "
        "interface needs all; use a mesh of all devices, with an axis for the smaller groups"
    )
