"""What the programs here share. `hccl run` starts each as `PROGRAM SHARED_FILE ORDER`.

The order is JSON. Rank 0 prints a line of JSON for each turn: contender, operation, size and
microseconds.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
UNTIMED, FEWEST, MOST, TRAFFIC = 3, 5, 100, 200 << 20


class Trial(NamedTuple):
    """Only `call` is timed."""

    call: Callable[[], object]
    before: Callable[[], object] = lambda: None
    is_right: Callable[[], bool] = lambda: True


class Turns:
    def __init__(self, shared_file: str, rounds: int) -> None:
        self._arrivals = np.memmap(shared_file, np.int64, "r+", shape=RANKS).view(np.ndarray)
        self._rounds = rounds

    def meet(self) -> None:
        arrivals = self._arrivals
        arrivals[RANK] += 1
        while arrivals.min() < arrivals[RANK]:
            os.sched_yield()

    def time_calls(self, trials: Mapping[str, Trial], operation: str, size: int) -> None:
        """As `c/timer.c`: a turn's time is the slowest rank's median."""
        for _ in range(self._rounds):
            for name, trial in trials.items():
                times = self._time(trial, UNTIMED, min(max(TRAFFIC // size, FEWEST), MOST))
                if not trial.is_right():
                    sys.exit(f"rank {RANK}: the result of {operation} is wrong on {name}")
                _tell(name, operation, size, [statistics.median(times)])

    def time_steps(self, trials: Mapping[str, Trial], operation: str, size: int) -> None:
        """The turns are short, since a step is long. Each step's time is its slowest rank's."""
        for _ in range(3 * self._rounds):
            for name, trial in trials.items():
                _tell(name, operation, size, self._time(trial, 1, 3))

    def _time(self, trial: Trial, untimed: int, timed: int) -> list[float]:
        call, times = trial.call, []
        for _ in range(untimed + timed):
            trial.before()
            self.meet()
            start = time.perf_counter_ns()
            call()
            times.append((time.perf_counter_ns() - start) / 1000)
        return times[untimed:]


def _tell(name: str, operation: str, size: int, microseconds: list[float]) -> None:
    dist.all_reduce(slowest := torch.tensor(microseconds), dist.ReduceOp.MAX)
    if RANK == 0:
        for it in slowest.tolist():
            print(json.dumps([name, operation, size, it]))


def new_group(backend: str) -> dist.ProcessGroup:
    group = dist.new_group(backend=backend)
    assert isinstance(group, dist.ProcessGroup)
    return group


def run(main: Callable[..., None]) -> None:
    """Gives `main` the turns and the rest of the order. The default group is this library's."""
    order: dict[str, Any] = json.loads(sys.argv[2])
    torch.set_num_threads(1)
    store = f"file://{tempfile.gettempdir()}/timer-{os.environ['HCCL_JOB']}"
    dist.init_process_group("hccl", store, rank=RANK, world_size=RANKS)
    main(Turns(sys.argv[1], order.pop("rounds")), **order)
    dist.destroy_process_group()
