"""JAX's CPU backend, on this library's MPI."""

import atexit
import functools
import os
from typing import Any

import jax
from jax._src import distributed, xla_bridge

from .. import _native
from .._exit import script_has_failed
from . import _job, _meshes


def initialize() -> None:
    install()
    if not jax.distributed.is_initialized():
        _job.start(jax.distributed.initialize)
    _job.communicator()


@functools.cache
def install() -> None:
    """Takes over the making of the CPU backend, which JAX leaves until it first computes."""
    if not _native.jax_is_loaded():
        raise RuntimeError(
            "jaxlib picks its MPI library as it is imported, which was before hccl.jax was; "
            "put `import hccl.jax` above `import jax`, or use `hccl run --jax`"
        )
    if xla_bridge.backends_are_initialized():
        raise RuntimeError(
            "JAX has made its backend already; call hccl.jax.initialize() before any computation "
            "and before jax.devices()"
        )
    factory = functools.partial(_make_client, os.getpid())
    xla_bridge.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)
    _meshes.install()


def _make_client(rank_process: int) -> Any:
    # A forked worker is no rank.
    if os.getpid() != rank_process and not jax.distributed.is_initialized():
        return xla_bridge.make_cpu_client()
    if not jax.distributed.is_initialized():
        # The public function takes a lock that JAX holds now.
        _job.start(distributed.global_state.initialize)
    _native.jax_serve(_job.communicator())
    atexit.register(_tell_peers_of_failure)
    # Only now, since scripts often ask for Gloo by name.
    jax.config.update("jax_cpu_collectives_implementation", "mpi")  # type: ignore[no-untyped-call]
    return xla_bridge.make_cpu_client()


def _tell_peers_of_failure() -> None:
    """JAX keeps a process alive until all have ended, and the others may be waiting for it."""
    if script_has_failed():
        _native.jax_abort()
