"""torch_timer.py SHARED_FILE OPERATION BACKEND BYTES...

As `c/timer.c`, for blocking `torch.distributed` calls on ordinary tensors. `hccl run` starts it.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
UNTIMED, FEWEST, MOST, TRAFFIC = 3, 5, 100, 200 << 20


def prepare(operation: str, data: torch.Tensor) -> tuple[Callable[[], object], Callable[[], bool]]:
    """A call and its check, for when rank r has filled `data` with r + 1."""
    block, out = len(data) // RANKS, torch.zeros_like(data)
    senders = torch.arange(1.0, RANKS + 1)
    total, by_sender = senders.sum(), senders.repeat_interleave(block)
    calls = {
        "AllReduce": (lambda: dist.all_reduce(data), data, total),
        "AllGather": (lambda: dist.all_gather_single(out, data[:block]), out, by_sender),
        "ReduceScatter": (
            lambda: dist.reduce_scatter_single(out[:block], data),
            out[:block],
            total,
        ),
        "Broadcast": (lambda: dist.broadcast(data, 0), data, senders[0]),
        "AlltoAll": (lambda: dist.all_to_all_single(out, data), out, by_sender),
    }
    call, result, expected = calls[operation]
    return call, lambda: bool(result.eq(expected).all())


def time_call(operation: str, size: int, meet: Callable[[], None]) -> float:
    data = torch.zeros(max(1, size // 4 // RANKS) * RANKS)
    (call, is_right), times = prepare(operation, data), []
    for _ in range(UNTIMED + min(max(TRAFFIC // size, FEWEST), MOST)):
        data.fill_(RANK + 1)
        meet()
        start = time.perf_counter_ns()
        call()
        times.append(time.perf_counter_ns() - start)
    if not is_right():
        sys.exit(f"rank {RANK}: the result of {operation} is wrong")
    slowest = torch.tensor(statistics.median(times[UNTIMED:]) / 1000)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def main(shared_file: str, operation: str, backend: str, *sizes: str) -> None:
    arrivals = np.memmap(shared_file, np.int64, "r+", shape=RANKS).view(np.ndarray)

    def meet() -> None:
        arrivals[RANK] += 1
        while arrivals.min() < arrivals[RANK]:
            os.sched_yield()

    torch.set_num_threads(1)
    store = f"file://{tempfile.gettempdir()}/timer-{os.environ['HCCL_JOB']}"
    dist.init_process_group(backend, store, rank=RANK, world_size=RANKS)
    for size in sizes:
        microseconds = time_call(operation, int(size), meet)
        if RANK == 0:
            # Python's own time hides how far apart the cores lie.
            print(size, microseconds, 1)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
