"""One set of processes, both as JAX's distributed system and as a communicator."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any

import numpy
from jax._src import distributed

from .._native import Communicator, jax_is_on_one_server, root_info

# Enough for a host's name and a port.
ADDRESS_BYTES = 512
ROOT_KEY, ROOT_TIMEOUT_MS = "hccl/root_info", 300_000
LOOPBACK = ("localhost", "127.0.0.1", "::1")

_launched: Communicator | None = None


def start(initialize: Callable[..., None], **options: Any) -> None:
    """Calls JAX's `initialize`, with the launcher's job for the `options` that are missing."""
    global _launched
    has_place = "process_id" in options and "num_processes" in options
    has_address = "coordinator_address" in options or os.environ.get("JAX_COORDINATOR_ADDRESS")
    if (has_place and has_address) or distributed.is_initialized():
        return initialize(**_kept_local(options))
    world = Communicator.from_env()
    place = {"process_id": world.rank, "num_processes": world.size}
    for name, value in place.items():
        if options.get(name, value) != value:
            raise ValueError(
                f"rank {world.rank}: {name} is {options[name]}, but the launcher says {value}; "
                "leave it out, or give coordinator_address, num_processes and process_id"
            )
    with contextlib.ExitStack() as stack:
        addresses = {} if has_address else stack.enter_context(_coordinator(world))
        # JAX's own detection may find an outer launcher.
        undetected = {"cluster_detection_method": "deactivate"}
        initialize(**_kept_local(addresses | options | place | undetected))
    _launched = world


@functools.cache
def communicator() -> Communicator:
    """That of JAX's processes, once its distributed system has started."""
    if _launched is not None:
        return _launched
    state = distributed.global_state
    assert state.client is not None
    if state.process_id == 0:
        state.client.key_value_set_bytes(ROOT_KEY, root_info())
    root = state.client.blocking_key_value_get_bytes(ROOT_KEY, ROOT_TIMEOUT_MS)
    world = Communicator(root, state.process_id, state.num_processes)
    if world.rank == 0:
        state.client.key_value_delete(ROOT_KEY)
    return world


def _kept_local(options: dict[str, Any]) -> dict[str, Any]:
    """The coordinator admits anyone, and JAX has it listen on every interface unless told."""
    address = options.get("coordinator_address") or os.environ.get("JAX_COORDINATOR_ADDRESS", "")
    is_local = address.rpartition(":")[0].strip("[]") in LOOPBACK
    if is_local and "JAX_COORDINATOR_BIND_ADDRESS" not in os.environ:
        return {"coordinator_bind_address": address} | options
    return options


@contextlib.contextmanager
def _coordinator(world: Communicator) -> Iterator[dict[str, str]]:
    """The options that put JAX's coordinator on rank 0."""
    is_local = jax_is_on_one_server(world)
    # While this holds the port, the kernel picks it for nobody else, but gRPC can listen on it.
    with socket.socket() as reservation:
        address = ""
        if world.rank == 0:
            reservation.bind(("", 0))
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            port = os.environ.get("JAX_COORDINATOR_PORT") or reservation.getsockname()[1]
            address = f"{'127.0.0.1' if is_local else _own_host()}:{port}"
        text = numpy.array([address], f"S{ADDRESS_BYTES}")
        world.broadcast(text.view("uint8"), root=0)
        yield {"coordinator_address": text[0].decode()}


def _own_host() -> str:
    host = os.environ.get("MASTER_ADDR", "").strip().strip("[]")
    # `hccl run` has one machine, even where `HCCL_LINK` makes each rank count as a server.
    if not host or (host in LOOPBACK and "HCCL_JOB" not in os.environ):
        return socket.gethostname()
    return f"[{host}]" if ":" in host else host
