"""A barrier at which rank 0 calls the roll. Its messages keep the phrases that Gloo's have."""

import math
import time
from datetime import timedelta

from .._native import Communicator, Error
from ._errors import BackendError

# Beyond the tags that PyTorch has.
_TAG = 1 << 32
_ADVICE = "see what holds it up"


def monitored_barrier(world: Communicator, timeout: timedelta, wait_all_ranks: bool) -> None:
    if world.rank == 0:
        # A receive that outlives this call must not fail the group.
        _call_roll(world.with_timeout(math.inf), timeout, wait_all_ranks)
    else:
        _answer(world)


def _call_roll(world: Communicator, timeout: timedelta, wait_all_ranks: bool) -> None:
    others, deadline = range(1, world.size), time.monotonic() + timeout.total_seconds()
    limit = f"in {timeout // timedelta(milliseconds=1)} ms"
    try:
        answers = {rank: world.recv(bytearray(), rank, tag=_TAG, wait=False) for rank in others}
        late = [
            rank
            for rank, answer in answers.items()
            if not answer.wait(max(0.0, deadline - time.monotonic()))
        ]
        verdict = bytes(rank in late for rank in range(world.size))
        for rank in others:
            world.send(verdict, rank, tag=_TAG, wait=rank not in late)
    except Error as error:
        message = f"{_failed(error.ranks, wait_all_ranks)} {limit}: {error}"
        raise BackendError(f"hccl: {message}", error.ranks) from None
    if late and not timeout:
        raise BackendError(f"hccl: Rank 0 timed out in monitoredBarrier {limit}; allow more", late)
    if late:
        raise BackendError(f"hccl: {_failed(late, wait_all_ranks)} {limit}; {_ADVICE}", late)


def _answer(world: Communicator) -> None:
    verdict = bytearray(world.size)
    reached = (
        f"hccl: Rank {world.rank} successfully reached monitoredBarrier, but received errors while "
        "waiting for send/recv from rank 0"
    )
    try:
        world.send(b"", 0, tag=_TAG)
        world.recv(verdict, 0, tag=_TAG)
    except Error as error:
        raise BackendError(f"{reached}: {error}", error.ranks) from None
    if late := [rank for rank, is_late in enumerate(verdict) if is_late]:
        raise BackendError(f"{reached}: {_failed(late, len(late) > 1)}; {_ADVICE}", late)


def _failed(ranks: list[int], names_all: bool) -> str:
    who = f"Ranks {', '.join(map(str, ranks))}" if names_all else f"Rank {min(ranks, default=0)}"
    return f"{who} failed to pass monitoredBarrier"
