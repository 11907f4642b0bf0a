"""Refusing the computations that JAX's MPI interface would get wrong.

JAX makes a group's communicator with `MPI_Comm_split`, and tells it neither the group's size nor
its members. That is right only if each process calls it once. Otherwise the calls for different
groups meet, and the result is a hang or wrong numbers.
"""

import re
from typing import Any

from jax._src import compiler

COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?\("
)


def install() -> None:
    compile_or_get_cached = compiler.compile_or_get_cached

    def checked(backend: Any, computation: Any, devices: Any, *more: Any, **options: Any) -> Any:
        executable = compile_or_get_cached(backend, computation, devices, *more, **options)
        obstacle = backend.platform == "cpu" and _obstacle(backend, devices.size)
        if obstacle and any(COLLECTIVE.search(it.to_string()) for it in executable.hlo_modules()):
            raise NotImplementedError(f"rank {backend.process_index()}: {obstacle}")
        return executable

    compiler.compile_or_get_cached = checked


def _obstacle(backend: Any, used: int) -> str | None:
    devices, own = backend.device_count(), backend.local_device_count()
    if used == 1 or (used == devices and own == 1):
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
