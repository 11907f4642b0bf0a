"""Passing root info through PyTorch's store.

The store may outlive a group, and even its processes, so it can hold root info that is long dead.
Hence rank 0 opens a round under a new name, and gives out root info only when every rank has
signed in to that round. A rank that finds its own signature there knows that the round is old.
"""

import secrets
import time
from collections.abc import Callable
from datetime import timedelta

from torch._C._distributed_c10d import Store

from .._native import Config, root_info
from ._errors import BackendError

_SHORTEST_PAUSE = 0.001
_LONGEST_PAUSE = 0.1
_MOST_NAMED = 8


def share_root_info(
    store: Store, rank: int, size: int, timeout: timedelta, config: Config
) -> bytes:
    """Waits for the other ranks, and returns the same bytes on all."""
    prefix = f"hccl/{size}"
    if rank == 0:
        return _host(store, prefix, size, timeout, config)
    return _visit(store, prefix, rank, timeout)


def _host(store: Store, prefix: str, size: int, timeout: timedelta, config: Config) -> bytes:
    round_ = f"{prefix}/{secrets.token_hex(8)}"
    store.set(f"{prefix}/round", round_)
    signatures = {rank: f"{round_}/{rank}" for rank in range(1, size)}
    if signatures and not _poll(lambda: store.check([*signatures.values()]), timeout):
        missing = [rank for rank, key in signatures.items() if not store.check([key])]
        if missing:
            named = ", ".join(f"rank {rank}" for rank in missing[:_MOST_NAMED])
            more = ", ..." * (len(missing) > _MOST_NAMED)
            message = f"missing after {timeout}: {named}{more}; check that all have started"
            raise BackendError(f"hccl: rank 0: joining: {message}", missing)
    root = root_info(config)
    store.set(f"{round_}/root", root.hex())
    return root


def _visit(store: Store, prefix: str, rank: int, timeout: timedelta) -> bytes:
    round_, is_new = None, False

    def has_root() -> bool:
        nonlocal round_, is_new
        if round_ is None and not store.check([f"{prefix}/round"]):
            return False
        if round_ != (latest := store.get(f"{prefix}/round").decode()):
            round_, is_new = latest, store.add(f"{latest}/{rank}", 1) == 1
        return is_new and store.check([f"{round_}/root"])

    if not _poll(has_root, timeout):
        who = "rank 0 or a rank that its own error names" if is_new else "rank 0"
        message = f"missing after {timeout}: {who}; check that all have started"
        raise BackendError(f"hccl: rank {rank}: joining: {message}", [] if is_new else [0])
    return bytes.fromhex(store.get(f"{round_}/root").decode())


def _poll(condition: Callable[[], bool], timeout: timedelta) -> bool:
    """The store's own waits are deaf to Ctrl-C."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited >= timeout.total_seconds():
            return False
        time.sleep(min(_SHORTEST_PAUSE + waited / 8, _LONGEST_PAUSE))
    return True
